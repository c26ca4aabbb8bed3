"""Checks Raddle and its peers on one GPU, then times them in the same run: `python -m bench`."""
