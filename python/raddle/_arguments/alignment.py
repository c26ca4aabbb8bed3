"""The alignment on which a call's speed depends, and so its program and its shortcut's key."""

ROW_ALIGNMENT = 16
"""A GPU's copy engine takes only rows that start at a multiple of this many bytes."""
