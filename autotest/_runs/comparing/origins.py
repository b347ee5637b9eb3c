"""Find the module at which a wrong output or a wrong gradient arises."""

import itertools

from autotest._recording.script.events import Layer
from autotest._runs.comparing import differences as kinds
from autotest._runs.comparing import symptoms
from autotest._runs.comparing.activations import OutputGradientRow, OutputRow
from autotest._runs.comparing.inference import CallRow
from autotest._runs.comparing.samples import precision_of
from autotest._runs.comparing.scales import Scales
from autotest._runs.comparing.sides import Sides
from autotest._runs.comparing.weights import WeightRow
from autotest._runs.sightings import Sighting, Stage, sighting

ARRANGED = "it may only be arranged in another way, since what follows from it is right"


def _is_within(name: str, outer: str) -> bool:
    return not outer or name == outer or name.startswith(f"{outer}.")


def first_wrong_output(rows: list[OutputRow]) -> OutputRow | None:
    """The first whose surrounding modules are wrong too. Others are terms or slices that come right later."""
    right = [row.module for row in rows if row.excess <= 1]
    outermost = {row.module for row in rows if row.excess > 1}
    right = [module for module in right if module not in outermost]
    origin = None
    for row in (row for row in rows if row.excess > 1):
        if any(_is_within(row.module, module) for module in right):
            row.note = ARRANGED
        else:
            origin = origin or row
    return origin


def _about_module(actual: Layer, expected: Layer) -> str:
    if actual.is_training != expected.is_training:
        mode = "training" if actual.is_training else "evaluation"
        return f"the module is in {mode} mode, and the reference's is not"
    if "BatchNorm" in actual.kind:
        return "batch normalization goes by the samples of one call, and SyncBatchNorm by those of all ranks"
    return ""


def output_sighting(sides: Sides, row: OutputRow | CallRow, when: str, *more: str) -> Sighting:
    lines = [f"{when}, the output of {row.name} is the first to diverge: {row.figures}"]
    if factor := symptoms.factor_of([row]):
        lines.append(symptoms.factor_text(factor, sides))
    if isinstance(row, OutputRow):
        layers, expected = [output.layer for output in row.actual], row.expected[0].layer
        lines.append(
            _about_module(max(layers, key=lambda own: own.is_training != expected.is_training), expected)
        )
    if precision_of(sides.test) != precision_of(sides.reference):
        lines.append(
            f"it computes in {precision_of(sides.test)}, and the reference in {precision_of(sides.reference)}"
        )
    return sighting(sides.number, Stage.OUTPUT, "value", row.module, row.ranks, *lines, *more, factor=factor)


def first_gradient(scales: Scales, number: int) -> OutputGradientRow | None:
    scales.wrong(number, kinds.FIRST_GRADIENT, is_shown=False)
    return next(iter(scales.rows(number, kinds.FIRST_GRADIENT)), None)


def gradient_origin(scales: Scales, number: int, wrong: list[WeightRow]) -> tuple[str | None, str]:
    """The module whose backward is to blame, if one is, and a sentence about where the fault begins."""
    first = first_gradient(scales, number)
    if first is None:
        return None, ""
    if first.excess > 1:
        per_row = first.weighting.per_row
        is_weighted = first.expected[0].seen.shape[-1] > 1 and per_row.error <= (first.allowed or 0)
        how = (
            "weights its tokens or samples otherwise, as a mean of means does"
            if is_weighted
            else "is another function of it, or has other labels"
        )
        return None, f"the output of {first.name} is right, but the loss {how}"
    if symptoms.is_weighted_unequally(first):
        return None, symptoms.weighting_text(first)
    if len(wrong) == len(scales.rows(number, kinds.GRADIENT)) and symptoms.factor_of(wrong):
        return (
            None,
            "all gradients have that factor, so it comes from the loss, their reduction or their scaling",
        )
    scales.wrong(number, kinds.OUTPUT_GRADIENT)
    rows, names = scales.rows(number, kinds.OUTPUT_GRADIENT), [row.name for row in wrong]
    owners = {name.rpartition(".")[0] for name in names}
    # A term is right if a sum is still to come, but not for a module whose own weights then go wrong.
    terms = [row for row in rows if row.weighting.is_sum and row.module in owners]
    bad = [row for row in rows if row.excess > 1 or row in terms]
    real = [row for row in bad if any(_is_within(name, row.module) for name in names)]
    if not real:
        scales.excuse(bad, ARRANGED)
        return None, "the gradients of all modules' outputs are right, apart from the scale of the loss"
    last_right = max((at for at, row in enumerate(rows[: rows.index(real[0])]) if row not in bad), default=0)
    origin = next(row for row in rows[last_right:] if row in bad)
    if not origin.expected[0].layer.depth or origin.module == first.module:
        return (
            None,
            f"the loss weights the outputs {first.name} and {origin.name} in another ratio",
        )
    module = _giver(origin, rows[last_right])
    text = (
        f"it arises in the backward of {module or 'the model'}, which hands a wrong gradient to the "
        f"output of {origin.name}"
    )
    return module or None, text


def _giver(wrong: OutputRow, last_right: OutputRow) -> str:
    """The module that got this output and whose own gradient was right, or else the one around both."""
    output = wrong.expected[0]
    takers = [
        layer.name
        for layer in output.call.layers
        if any(value.number == output.number for value in layer.inputs)
    ]
    names = [last_right.module, wrong.module]
    if around := [name for name in takers if _is_within(names[0], name)]:
        return max(around, key=len)
    pairs = zip(*(name.split(".") for name in names), strict=False)
    return ".".join(one for one, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
