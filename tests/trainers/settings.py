"""The settings that these scripts share. Each comes from the environment."""

import os


def setting(name, default):
    return type(default)(os.environ.get(name, default))


RANK, WORLD = setting("RANK", 0), setting("WORLD_SIZE", 1)
BUG, SEED, STEPS = setting("BUG", ""), setting("SEED", 0), setting("STEPS", 3)
PRECISION = setting("PRECISION", "float32")
