"""On rank 0: turn the rows of one phase into a finding, if there is one, and keep the table of layers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from autotest._models import blame
from autotest._models.following import DRAW, unseen_text
from autotest._models.layouts import Layouts
from autotest._models.names import in_any_layer
from autotest._models.observations import (
    ACTIVATION_GRADIENT,
    BUFFER,
    EARLY_GRADIENT,
    GRADIENT,
    INPUTS,
    LOSS,
    PARAMETER,
)
from autotest._models.plain import Plain
from autotest._models.rows import PENDING, RIGHT, SUSPECT, UNCOMPARED, UNSEEN, WRONG, Row
from autotest._models.watching import Flow
from autotest._proxy.running import UsageError

_NAMED = 6


@dataclass(frozen=True)
class Verdict:
    """A finding, as it goes to all ranks."""

    op: str
    kind: str
    message: str
    ranks: list[int]
    others: list["Verdict"] = field(default_factory=list)  # further faults, which do not follow from this one


class Verdicts:
    """Each method takes the rows of one phase, in the order of the phases."""

    def __init__(self, plain: Plain, layouts: Layouts, title: str, untied: Callable[[str], set[str]]) -> None:
        """`untied` gives the names that a tensor is tied to in the plain model only."""
        self._plain, self._layouts, self._title, self._untied = plain, layouts, title, untied
        self._table: dict[tuple[str, str], Row] = {}  # each tensor's worst, over the steps
        self._outputs: Sequence[Row] = ()
        self._forward = Flow()
        self._lost: dict[str, str] = {}  # why a parameter was not found
        self.compared: dict[str, int] = {}  # for each weight, the elements whose gradient was

    def table(self) -> list[dict[str, Any]]:
        return [row.in_report(self._title) for row in self._table.values()]

    def _enter(self, rows: Sequence[Row]) -> None:
        for row in rows:
            kept = self._table.get((row.name, row.what))
            if (
                kept is None
                or row.status not in (RIGHT, PENDING)
                or (kept.status == RIGHT and row.excess > kept.excess)
            ):
                self._table[row.name, row.what] = row

    def weights(self, rows: Sequence[Row]) -> Verdict | None:
        self._enter(rows)
        self._lost |= {row.name: row.note for row in rows if not row.step and row.status == UNCOMPARED}
        return self._verdict(wrong, wrong) if (wrong := blame.first_certain(rows)) else None

    def outputs(self, rows: Sequence[Row]) -> Verdict | None:
        self._outputs, self._forward = rows, self._plain.last.watcher.flow
        return self.loss(rows)

    def loss(self, rows: Sequence[Row]) -> Verdict | None:
        self._enter(rows)
        if (wrong := blame.first_certain(rows)) is None:
            return None
        if wrong.status == UNSEEN:
            raise UsageError(unseen_text(self._plain.template.model, wrong.name, wrong.note))
        is_own = wrong.blames_loss or wrong.phase == DRAW
        return self._verdict(
            wrong if is_own else blame.origin_in_forward(self._outputs, wrong, self._forward), wrong
        )

    def gradients(self, activations: list[Row], early: Sequence[Row], rows: Sequence[Row]) -> Verdict | None:
        """The gradients of the weights and the model's inputs decide. The others place the fault."""
        run, template = self._plain.last, self._plain.template
        flow, inputs = run.watcher.flow, [row for row in activations if row.spot.path.startswith(INPUTS)]
        activations = [row for row in activations if row not in inputs]
        wrong = blame.first_wrong_weight(rows, early) or blame.first_certain(inputs)

        def time_of(row: Row) -> float:
            return flow.time_of(row.spot) if row.spot.path else run.times.get(row.name, float("inf"))

        origin = wrong and blame.origin_in_backward(activations, wrong, time_of(wrong), flow)
        if wrong and blame.ends_in_doubt(self._outputs):
            origin = blame.origin_in_forward(self._outputs, wrong, self._forward)
        others = list(_further(activations, rows, time_of, flow)) if wrong and origin is wrong else []
        for row in activations:
            if origin is None or time_of(row) < time_of(origin):
                row.note += "\nit did no harm to the gradients of the weights" * (
                    row.status != RIGHT and not wrong
                )
                row.status = {PENDING: RIGHT, WRONG: SUSPECT}.get(row.status, row.status)
        self._enter(
            sorted([*activations, *(each for each in early if each is wrong), *rows, *inputs], key=time_of)
        )
        for row in rows:
            if row.name in template.trainable and row.status != UNCOMPARED:
                self.compared[template.first_name[row.name]] = (
                    template.tensors[row.name].numel() - row.missing
                )
        if not (origin and wrong):
            return self._not_compared(rows)
        return replace(self._verdict(origin, wrong), others=[self._verdict(*each) for each in others])

    def _not_compared(self, rows: Sequence[Row]) -> Verdict | None:
        left = [row for row in rows if row.missing or row.status == UNCOMPARED]
        if not (left := [row for row in left if not self._layouts.leaves_out(row.name)]):
            return None
        first, *others = left
        lines = [
            f"the gradient of {first.name} could not be compared: {self._lost.get(first.name, first.note)}"
        ]
        more = f" and {len(others) - _NAMED} more" * (len(others) > _NAMED)
        lines += [f"nor could those of {', '.join(row.name for row in others[:_NAMED])}{more}"] * bool(others)
        lines += [f"to leave it unchecked, pass layouts={{{first.name!r}: None}}"]
        return Verdict(first.name, "gradient", "\n".join(lines), first.ranks)

    def _verdict(self, origin: Row, wrong: Row) -> Verdict:
        origin.status = WRONG
        self._enter([origin])
        when = f"in step {origin.step}" if origin.step else "as parallelize left it"
        lines = [f"{when}, {self._subject(origin)} is the first to diverge{_figures(origin)}"]
        if untied := self._untied(origin.name):
            lines.append(
                f"the plain model ties it to {', '.join(sorted(untied))}, and the parallel one does not"
            )
        lines.append(origin.note)
        if origin is not wrong:
            lines.append(f"because of that, {self._subject(wrong)} is wrong{_figures(wrong)}")
            lines += (
                wrong.note.splitlines()[1:] if wrong.note != origin.note and not origin.blames_loss else []
            )
        return Verdict(self._op(origin), origin.kind, "\n".join(dict.fromkeys(lines)), origin.ranks)

    def _op(self, row: Row) -> str:
        if row.phase == ACTIVATION_GRADIENT and (row.blames_loss or row.spot.path.startswith("output")):
            user = None if row.blames_loss else self._plain.last.watcher.flow.users.get(row.spot)
            return LOSS if user is None else user or self._title
        return row.name or self._title

    def _subject(self, row: Row) -> str:
        name, part = row.name or self._title, row.what.removeprefix(row.phase)
        if row.phase == ACTIVATION_GRADIENT and part.startswith("output"):
            user = "the loss" if self._op(row) == LOSS else f"the backward of {self._op(row)}"
            return f"the gradient that {user} hands to the {part} of {name}"
        if row.phase == ACTIVATION_GRADIENT and not part.startswith(INPUTS):
            return f"the gradient that the backward of {name} hands to its {part}"
        return {
            LOSS: "the loss",
            GRADIENT: f"the gradient of {name}",
            EARLY_GRADIENT: f"ahead of before_step, the gradient of {name}",
            PARAMETER: f"the parameter {name}",
            BUFFER: f"the buffer {name}",
        }.get(row.phase, f"the {row.what} of {name}")


def _further(
    activations: Sequence[Row], rows: Sequence[Row], time_of: Callable[[Row], float], flow: Flow
) -> Iterator[tuple[Row, Row]]:
    """The origin and the row of each other kind of wrong weight. A wrong backward spoils all after it."""
    kinds: dict[str, Row] = {}
    for row in rows:
        if row.status == WRONG:
            kinds.setdefault(in_any_layer(row.name), row)
    for row in list(kinds.values())[1:]:
        yield (origin := blame.origin_in_backward(activations, row, time_of(row), flow)), row
        if origin is not row:
            return


def _figures(row: Row) -> str:
    if row.error is None or row.excess <= 1:
        return ""
    return f": error {row.error:.2g}, allowed {row.allowed:.2g}, read as [{row.layout}]"
