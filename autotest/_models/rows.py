"""The table of layers: one row for each tensor of the plain model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from autotest._models.errors import Expected, error_between
from autotest._models.observations import BUFFER, PARAMETER, Spot
from autotest._oracle.closeness import identical, is_half
from autotest._program.replay import dtype_name

RIGHT, WRONG, UNCOMPARED = "right", "wrong", "not compared"
PENDING = "pending"  # right, if a sum, a factor or a change of order is still to come
SUSPECT = "suspect"  # it matches in no way that was tried, and may be wrong or only arranged in another way
UNSEEN = "unseen"  # a random draw that the plain side could not follow


@dataclass(eq=False)
class Row:
    """One tensor in the table of layers. Errors are 2-norms, relative to the reference's."""

    spot: Spot
    phase: str
    step: int
    ranks: list[int]
    status: str = UNCOMPARED
    note: str = ""
    kind: str = "value"  # of its finding
    error: float | None = None
    allowed: float | None = None
    layout: str = ""
    excess: float = 0.0
    lacks_reduction: bool = False  # the ranks' tensors add up to the right one
    blames_loss: bool = False
    missing: int = 0  # elements of a weight that no rank holds
    accepted: torch.Tensor | None = field(default=None, repr=False)  # for the plain side to go on from

    @property
    def name(self) -> str:
        return self.spot.name

    @property
    def what(self) -> str:
        return self.phase + self.spot.path + f" of call {self.spot.call + 1}" * (self.spot.call > 0)

    def measure(self, replicas: Sequence[torch.Tensor], expected: Expected, layout: object) -> None:
        errors = [error_between(each, expected.value) for each in replicas]
        self.excess = max(map(expected.excess_of, errors))
        self.error, self.allowed = max(map(expected.relative, errors)), expected.relative(expected.allowed)
        self.layout = str(layout)

    def condemn(
        self, replicas: Sequence[torch.Tensor], expected: Expected, holders: Callable[[int], set[int]]
    ) -> None:
        """It is wrong, on the ranks that `holders` gives for each wrong replica."""
        everyone = len(self.ranks)
        wrong = [holders(number) for number, each in enumerate(replicas) if expected.excess(each) > 1]
        self.status, self.ranks = WRONG, sorted(set().union(*wrong)) or self.ranks
        is_apart = not all(identical(each, replicas[0]) for each in replicas)
        if (
            is_apart
            and self.kind == "value"
            and (self.phase in (PARAMETER, BUFFER) or len(self.ranks) < everyone)
        ):
            self.kind = "replica"

    def check_dtype(self, pieces: dict[int, list[torch.Tensor]], expected: Expected) -> None:
        odd = {
            rank: each.dtype
            for rank, own in pieces.items()
            for each in own
            if not expected.admits(each.dtype)
        }
        if odd:
            self.status, self.kind, self.ranks = WRONG, "dtype", sorted(odd)
            self.note = f"expected dtype {dtype_name(expected.dtype)}, actual {dtype_name(odd[min(odd)])}"
            if self.step and is_half(odd[min(odd)]) and not expected.other_dtypes:
                self.note += f"; for mixed precision, pass compute_dtype={odd[min(odd)]}"

    def in_report(self, title: str) -> dict[str, Any]:
        def number(value: float | None) -> float | str | None:
            return value if value is None else float(f"{value:.3g}") if math.isfinite(value) else "inf"

        return {
            "name": self.name or title,
            "what": self.what,
            "step": self.step,
            "status": UNCOMPARED if self.status in (SUSPECT, UNSEEN) else self.status,
            "layout": self.layout,
            "note": self.note,
            "error": number(self.error),
            "allowed": number(self.allowed),
        }
