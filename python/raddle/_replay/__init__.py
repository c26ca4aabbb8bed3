"""Repeats earlier calls without building their graphs again, one by one or under `jit`."""
