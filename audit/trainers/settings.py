"""The settings that the audit's trainers share. All come from the environment."""

import os
import sys
from pathlib import Path


def setting(name: str, *allowed: str) -> str:
    """The first of `allowed` is the default."""
    value = os.environ.get(name, allowed[0])
    if value not in allowed:
        sys.exit(f"{name} must be one of {', '.join(allowed)}")
    return value


RANKS = int(os.environ.get("WORLD_SIZE", "1"))
ACCUM = int(os.environ.get("ACCUM", "1"))
BATCH = 8  # rows of one step, over all ranks and micro-batches
MICRO_BATCH = BATCH // RANKS // ACCUM
ROWS = int(os.environ.get("ROWS", "24"))  # of an epoch; with 12, its last step has half a batch
STEPS = int(os.environ.get("STEPS", "3"))
PRECISION = setting("PRECISION", "fp32", "autocast", "bf16")
IS_RAGGED = setting("LABELS", "even", "ragged") == "ragged"
DROPOUT = float(os.environ.get("DROPOUT", "0"))
# Each step is saved here, and a run that finds a checkpoint goes on from it.
CHECKPOINTS = Path(os.environ["CHECKPOINTS"]) if "CHECKPOINTS" in os.environ else None

if MICRO_BATCH * RANKS * ACCUM != BATCH:
    sys.exit(f"{BATCH} rows cannot be split among {RANKS} ranks and {ACCUM} micro-batches")
