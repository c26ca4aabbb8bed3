"""What a caller passes: arrays of any library, their stand-ins under `jit`, views, and numbers."""
