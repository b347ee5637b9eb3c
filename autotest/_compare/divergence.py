"""The first tensor that diverges, as a finding with its message."""

from collections.abc import Sequence
from dataclasses import dataclass

from autotest._compare.optimizers import SCHEDULER
from autotest._compare.pairing import StepPair
from autotest._compare.rows import Row
from autotest._compare.symptoms import MeanOfMeans, Symptom
from autotest._recording.format import INPUTS, Phase, Status

BEFORE_STEP = "before_step"
_NAMED = 6


@dataclass(frozen=True)
class Divergence:
    """Where two runs part, and how."""

    op: str  # a module or a weight, by its name in the plain model
    kind: str
    message: str
    ranks: list[int]
    step: int
    symptom: Symptom | None = None


def _op(pair: StepPair, row: Row) -> str:
    if row.phase == Phase.ACTIVATION_GRADIENT and isinstance(row.symptom, MeanOfMeans):
        return Phase.LOSS.value
    if row.phase == Phase.ACTIVATION_GRADIENT and row.tensor.path.startswith("output"):
        caller = pair.expected.flow.node(row.tensor).caller
        return Phase.LOSS.value if caller is None else caller or pair.reference.title
    return row.writer or row.name or pair.reference.title


def _when(row: Row) -> str:
    if row.decoding_step is None:
        return f"in step {row.step}" if row.step else "as parallelize left it"
    when = f"in decoding step {row.decoding_step}" if row.decoding_step else "in the prefill"
    return f"{when} of batch {row.step}" if row.step > 1 else when


def _subject(pair: StepPair, row: Row) -> str:
    name, path = row.name or pair.reference.title, row.what.removeprefix(row.phase.value)
    if row.writer:
        return f"what {row.writer} has written to the {row.phase.value}{row.tensor.path} of {name}"
    if row.decoding_step is not None and row.phase == Phase.DRAW and not row.name:
        return f"the draw of {row.tensor.path}"
    if row.phase == Phase.ACTIVATION_GRADIENT and path.startswith("output"):
        giver = "the loss" if _op(pair, row) == Phase.LOSS.value else f"the backward of {_op(pair, row)}"
        return f"the gradient that {giver} hands to the {path} of {name}"
    if row.phase == Phase.ACTIVATION_GRADIENT and not path.startswith(INPUTS):
        return f"the gradient that the backward of {name} hands to its {path}"
    return {
        Phase.LOSS: "the loss",
        Phase.GRADIENT: f"the gradient of {name}",
        Phase.EARLY_GRADIENT: f"ahead of before_step, the gradient of {name}",
        Phase.PARAMETER: f"the parameter {name}",
        Phase.WRITTEN: f"after backward, the parameter {name}",
        Phase.BUFFER: f"the buffer {name}",
        Phase.LATE_BUFFER: f"after the optimizer's step, the buffer {name}",
        Phase.ATTRIBUTE: f"the attribute {name}{path}",
        Phase.OPTIMIZER: "the scheduler"
        if name == SCHEDULER
        else f"what the optimizer has as {path} for {name}",
    }.get(row.phase, f"the {row.what} of {name}")


def _figures(row: Row) -> str:
    if row.error is None or row.excess <= 1:
        return ""
    return f": error {row.error:.2g}, allowed {row.allowed:.2g}, read as [{row.layout}]"


def divergence(
    pair: StepPair, origin: Row, wrong: Row, cause: Row | None = None, *, is_first: bool = True
) -> Divergence:
    """`wrong` follows from `origin`, or is the same row. `cause` is a setting or a state that explains it."""
    origin.status = Status.WRONG
    how = "is the first to diverge" if is_first else "diverges too"
    lines = [f"{_when(origin)}, {_subject(pair, origin)} {how}{_figures(origin)}"]
    if untied := pair.reference.names_of(origin.name) - pair.run.names_of(origin.name) - {origin.name}:
        lines.append(f"the plain model ties it to {', '.join(sorted(untied))}, and the parallel one does not")
    lines.append(origin.explanation)
    if origin is not wrong:
        lines.append(f"because of that, {_subject(pair, wrong)} is wrong{_figures(wrong)}")
        if wrong.symptom and not isinstance(origin.symptom, MeanOfMeans):
            lines.append(str(wrong.symptom))
    if cause is not None:
        lines += [f"{_subject(pair, cause)} differs too{_figures(cause)}", cause.explanation]
    message = "\n".join(dict.fromkeys(line for text in lines for line in text.splitlines()))
    return Divergence(_op(pair, origin), origin.kind, message, origin.ranks, origin.step, origin.symptom)


def not_compared(rows: Sequence[Row], why: str) -> Divergence:
    """For the gradients of weights that could not be found."""
    first, *others = rows
    lines = [f"the gradient of {first.name} could not be compared: {why}"]
    if others:
        more = f" and {len(others) - _NAMED} more" if len(others) > _NAMED else ""
        lines.append(f"nor could those of {', '.join(row.name for row in others[:_NAMED])}{more}")
    lines.append(f"to leave it unchecked, pass layouts={{{first.name!r}: None}}")
    return Divergence(first.name, "gradient", "\n".join(lines), first.ranks, first.step)
