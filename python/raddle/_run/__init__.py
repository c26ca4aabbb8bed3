"""Compiled modules, and what a call of one needs: memory, a stream and a word for faults."""
