"""What a caller passes: arrays of any library, their stand-ins under `jit`, and numbers."""
