"""How much disk the tensors of a run will take."""

import math
import shutil
from collections.abc import Callable
from pathlib import Path

import torch

from autotest._runs.launching.logs import Logs

_FOR_A_STEP = 4  # tensors of each trainable weight's size: itself, its gradient, and Adam's two moments


class NoRoom(Exception):
    """The message says how much is needed, and where."""


def _size_text(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{math.ceil(size / 1e6)} MB"


class Room:
    """`followers` is the number of later runs, each of which adds its gradients."""

    def __init__(self, folder: Path, steps: int, followers: int, say: Callable[[str], None]) -> None:
        self._folder, self._steps, self._followers, self._say = folder, steps, followers, say
        self._is_told = False

    def look(self, logs: Logs) -> None:
        """Says it once the weights are known. Only a comparison is stopped by a lack of it."""
        begun = (log for log in logs.processes if 1 in log.steps and log.steps[1].start)
        if self._is_told or (log := next(begun, None)) is None:
            return
        self._is_told, needed = True, 0
        for held in log.steps[1].start.values():
            count, width = (
                math.prod(held.piece.shape),
                getattr(torch, held.weight.dtype).itemsize if held.weight else 0,
            )
            per_step = (
                max(width, 4) * (_FOR_A_STEP + self._followers)
                if held.piece.is_trainable and held.has_optimizer
                else 0
            )
            needed += count * (width + per_step * self._steps)
        free = shutil.disk_usage(self._folder).free
        text = (
            f"the tensors of {self._steps} step(s) need about {_size_text(needed)} in {self._folder.parent}, "
            f"which has {_size_text(free)} free"
        )
        if needed > free and self._followers:
            raise NoRoom(f"{text}. Give fewer --steps, or an --out with more room")
        self._say(text)
