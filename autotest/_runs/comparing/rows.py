"""The result of comparing one tensor."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, TypeVar

from autotest._runs.comparing.measures import Measure


@dataclass(eq=False)
class Row:
    """One tensor of one step."""

    step: int
    what: "What[Any]"
    name: str
    measure: Measure
    ranks: list[int]  # of the run under test
    floor: float  # the error that is allowed in any case
    _: KW_ONLY
    allowed: float | None = None  # once it has been judged
    note: str = ""

    @property
    def leader_name(self) -> str:
        """`name` is the follower's."""
        return self.name

    @property
    def as_noise(self) -> Measure:
        """What it shows of rounding, if it compares a perturbed run."""
        return self.measure

    @property
    def scatter(self) -> float:
        """The error of a tensor with few elements varies more from one perturbed run to the next."""
        return 1 + 2 / math.sqrt(self.measure.count or 1)

    @property
    def excess(self) -> float:
        allowed, error = self.floor if self.allowed is None else self.allowed, self.measure.error
        return error / allowed if allowed else math.inf if error else 0.0

    @property
    def figures(self) -> str:
        size = self.measure.size or 1.0
        return f"error {self.measure.error / size:.2g}, allowed {(self.allowed or 0) / size:.2g}"

    def in_report(self) -> dict[str, Any]:
        def number(value: float) -> float | str:
            relative = value / (self.measure.size or 1.0)
            return float(f"{relative:.3g}") if math.isfinite(relative) else "inf"

        status = "right" if self.excess <= 1 else "not compared" if self.note else "wrong"
        entry = {"name": self.name, "what": self.what, "step": self.step, "status": status}
        allowed = number(self.floor if self.allowed is None else self.allowed)
        return entry | {"error": number(self.measure.error), "allowed": allowed, "note": self.note}


R = TypeVar("R", bound=Row)


class What(str, Generic[R]):
    """What some rows are about, in the words of the report, with their class."""
