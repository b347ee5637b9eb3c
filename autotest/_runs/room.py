"""How much disk the tensors of a run will take."""

import math
import shutil
from collections.abc import Callable
from pathlib import Path

import torch

from autotest._recording.script.events import Held
from autotest._runs.launching.logs import Logs

_FOR_A_STEP = 4  # tensors of each trainable weight's size: itself, its gradient, and Adam's two moments


class NoRoom(Exception):
    """The message says how much is needed, and where."""


def _size_text(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{math.ceil(size / 1e6)} MB"


def _width(held: Held) -> int:
    return getattr(torch, held.weight.dtype).itemsize if held.weight else 0


class Room:
    """`followers` is the number of later runs, each of which adds its gradients.

    Only they need room for sure.
    """

    def __init__(
        self, folder: Path, steps: int, followers: int, say: Callable[[str], None], is_asked: bool = True
    ) -> None:
        """Without `is_asked`, `steps` is only a default, and the script may well take fewer."""
        self._folder, self._steps, self._followers, self._say = folder, steps, followers, say
        self._is_asked = is_asked
        self._for_a_step: int | None = None

    def look(self, logs: Logs) -> None:
        """Says how much it takes once the weights are known. Raises `NoRoom` before the disk is full."""
        begun = (log.steps[1].start for log in logs.processes if 1 in log.steps and log.steps[1].start)
        if self._for_a_step is None and (start := next(begun, None)):
            sizes = [(held, math.prod(held.piece.shape)) for held in start.values()]
            trained = sum(
                count * max(_width(held), 4)
                for held, count in sizes
                if held.piece.is_trainable and held.has_optimizer
            )
            self._for_a_step = trained * (_FOR_A_STEP + self._followers)
            at_start = sum(count * _width(held) for held, count in sizes)
            needed = at_start + self._for_a_step * self._steps
            self._check(needed if self._is_asked else at_start + self._for_a_step, needed)
            self._say(self._text(needed))
        elif self._for_a_step:
            self._check(self._for_a_step, self._for_a_step * self._steps)

    def _text(self, needed: int) -> str:
        return (
            f"the tensors of {self._steps} step(s) need about {_size_text(needed)} in {self._folder.parent}, "
            f"which has {_size_text(shutil.disk_usage(self._folder).free)} free"
        )

    def _check(self, least: int, needed: int) -> None:
        if self._followers and least > shutil.disk_usage(self._folder).free:
            raise NoRoom(f"{self._text(needed)}. Give fewer --steps, or an --out with more room")
