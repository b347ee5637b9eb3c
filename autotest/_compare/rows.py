"""The table of layers: one row for each tensor of the plain model."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from autotest._compare.symptoms import Symptom, symptom_to_json
from autotest._compare.thresholds import Expected, error_between
from autotest._oracle.tensors.closeness import identical, is_half
from autotest._program.replay import dtype_name
from autotest._recording.format import Phase, Pieces, Status, TensorId

LEFT_OUT = "layouts leaves it out"
_NOT_COMPARED = (Status.SUSPECT, Status.UNSEEN, Status.BLANK)
_REPLICATED_STATE = (Phase.PARAMETER, Phase.WRITTEN, Phase.BUFFER, Phase.LATE_BUFFER)


def distinct(replicas: Iterable[torch.Tensor]) -> Iterable[torch.Tensor]:
    """Replicas that are the same come as one object, which has to be measured only once."""
    return {id(replica): replica for replica in replicas}.values()


@dataclass(eq=False)
class Row:
    """One tensor in the table of layers. Errors are 2-norms, relative to the reference's."""

    tensor: TensorId
    phase: Phase
    step: int
    ranks: list[int]
    status: Status = Status.UNCOMPARED
    note: str = ""
    symptom: Symptom | None = None
    kind: str = "value"  # of its finding
    error: float | None = None
    allowed: float | None = None
    layout: str = ""
    excess: float = 0.0
    missing: int = 0  # elements of a weight that no rank holds
    is_split: bool = False  # some rank holds only a part of this weight, or nothing
    terms: int = 1  # how many parts of the batch it is the sum of
    is_finite: bool = True  # some element of the reference is
    shows_something: bool = True  # some element of the reference is finite and not zero
    decoding_step: int | None = None  # these two are those of its `Node`
    writer: str | None = None
    # The whole tensor as the parallel model has it. It is dropped once the row's stage has been compared.
    assembled: torch.Tensor | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def what(self) -> str:
        what = self.phase.value + self.tensor.path
        return f"{what} of call {self.tensor.call + 1}" if self.tensor.call else what

    @property
    def explanation(self) -> str:
        return "\n".join(filter(None, [self.note, str(self.symptom or "")]))

    def fail(self, kind: str, note: str) -> "Row":
        self.status, self.kind, self.note, self.symptom = Status.WRONG, kind, note, None
        return self

    def measure(self, replicas: Sequence[torch.Tensor], expected: Expected, layout: object) -> None:
        errors = [error_between(replica, expected.value) for replica in distinct(replicas)]
        self.excess = max(map(expected.excess_of, errors))
        self.error, self.allowed = max(map(expected.relative, errors)), expected.relative(expected.allowed)
        self.layout, self.shows_something = str(layout), bool(expected.size.peak)
        self.is_finite = (
            self.shows_something or not expected.value.numel() or bool(expected.value.isfinite().any())
        )

    def condemn(
        self, replicas: Sequence[torch.Tensor], expected: Expected, holders: Callable[[int], set[int]]
    ) -> None:
        """It is wrong, on the ranks that `holders` gives for each wrong replica."""
        everyone = len(self.ranks)
        wrong = [holders(number) for number, replica in enumerate(replicas) if expected.excess(replica) > 1]
        self.status, self.ranks = Status.WRONG, sorted(set().union(*wrong)) or self.ranks
        is_apart = not all(identical(replica, replicas[0]) for replica in replicas)
        if (
            is_apart
            and self.kind == "value"
            and (self.phase in _REPLICATED_STATE or len(self.ranks) < everyone)
        ):
            self.kind = "replica"

    def check_dtype(self, pieces: Pieces, expected: Expected) -> None:
        odd = {
            rank: piece.dtype
            for rank, own in pieces.items()
            for piece in own
            if not expected.admits(piece.dtype)
        }
        if odd:
            self.ranks, dtype = sorted(odd), odd[min(odd)]
            self.fail(
                "dtype", f"expected dtype {dtype_name(expected.noise.dtype)}, actual {dtype_name(dtype)}"
            )
            if self.step and is_half(dtype) and not expected.noise.other_dtypes:
                self.note += f"; for mixed precision, pass compute_dtype={dtype}"

    def in_report(self, title: str) -> dict[str, Any]:
        def number(value: float | None) -> float | str | None:
            if value is None:
                return None
            return float(f"{value:.3g}") if math.isfinite(value) else "inf"

        entry: dict[str, Any] = {
            "name": self.name or title,
            "what": self.what,
            "step": self.step,
            "status": (Status.UNCOMPARED if self.status in _NOT_COMPARED else self.status).value,
            "layout": self.layout,
            "note": self.explanation,
            "error": number(self.error),
            "allowed": number(self.allowed),
        }
        if self.decoding_step is not None:
            entry |= {"decoding_step": self.decoding_step, "written_by": self.writer}
        return entry | {"symptom": symptom_to_json(self.symptom)} if self.symptom else entry


class LayerTable:
    """Each tensor's worst row over all steps. One that shows nothing gives way to any other."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, str], Row] = {}

    def enter(self, rows: Iterable[Row]) -> None:
        for row in rows:
            kept = self._rows.get((row.name, row.what))
            if kept is None or kept.status == Status.BLANK or _is_worse(row, kept):
                self._rows[row.name, row.what] = row

    def in_report(self, title: str) -> list[dict[str, Any]]:
        return [row.in_report(title) for row in self._rows.values()]


def _is_worse(row: Row, kept: Row) -> bool:
    if row.status in (Status.RIGHT, Status.PENDING):
        return kept.status == Status.RIGHT and row.excess > kept.excess
    return row.status != Status.BLANK
