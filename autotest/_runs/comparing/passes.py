"""Judge one step's forward and backward pass."""

import math
from collections.abc import Iterator

from autotest._runs.comparing import activations, symptoms
from autotest._runs.comparing import differences as kinds
from autotest._runs.comparing.activations import OutputGradientRow, OutputRow
from autotest._runs.comparing.gradients import OTHER_CLIPPING, Gradients
from autotest._runs.comparing.measures import is_half
from autotest._runs.comparing.origins import (
    ARRANGED,
    first_gradient,
    first_wrong_output,
    gradient_origin,
    output_sighting,
)
from autotest._runs.comparing.refusals import refuse_fixed_divisor, refuse_if_unaligned, refuse_other_labels
from autotest._runs.comparing.rows import R, What
from autotest._runs.comparing.scales import Scales
from autotest._runs.comparing.weights import WeightRow, rescalings
from autotest._runs.sightings import Sighting, Stage, also, named, sighting


class PassJudge:
    """The weights' gradients decide. Outputs and losses have many right forms, so they mostly tell where."""

    def __init__(self, scales: Scales, number: int) -> None:
        self._scales, self._number, self._sides = scales, number, scales.sides(number)
        self._when = f"in step {number}"
        owns = [*self._sides.test.ranks.values(), *self._sides.reference.ranks.values()]
        pieces = [held.piece for own in owns for held in own.start.values()]
        wrapped = {rank for piece in pieces for rank in piece.data_ranks}
        self._shares_samples = any(
            set(call.talks_with) - wrapped for own in owns for call in own.calls
        ) or any(piece.mesh_ranks for piece in pieces)

    def _wrong(self, what: What[R], is_shown: bool = True) -> list[R]:
        return self._scales.wrong(self._number, what, is_shown)

    def sightings(self) -> Iterator[Sighting]:
        """After a known one it goes on with the gradients that differ in another way."""
        scales, number = self._scales, self._number
        judge = Gradients(scales, number)
        gradients, remark = judge.wrong()
        is_plain = not (self._shares_samples or scales.differences.is_padded(number))
        outputs = self._wrong(kinds.MODEL_OUTPUT) if gradients or is_plain else []
        outputs = [row for row in outputs if gradients or _has_sample_rows(row)]
        is_unscaled = judge.are_final()
        loss = self._wrong(kinds.LOSS) if gradients or (is_unscaled and not self._shares_samples) else []
        weighting = (
            self._unequal_weighting()
            if is_unscaled and is_half(self._sides.precision) and not self._shares_samples
            else None
        )
        if not (gradients or outputs or loss or weighting):
            scales.excuse(
                [row for row in scales.shown.get((number, kinds.MODEL_OUTPUT), ()) if row.excess > 1],
                ARRANGED,
            )
            return
        # Only runs that are lined up give gradients that differ by one factor and in nothing else.
        is_scaled = len(gradients) == len(scales.rows(number, kinds.GRADIENT)) and symptoms.factor_of(
            gradients
        )
        if is_scaled and not is_plain:
            scales.excuse(outputs, ARRANGED)
            outputs = []
        if not is_scaled and (found := refuse_if_unaligned(scales, self._sides, is_forward=bool(outputs))):
            yield found
        elif outputs:
            scales.shown.pop((number, kinds.MODEL_OUTPUT), None)
            self._wrong(kinds.OUTPUT)
            origin = first_wrong_output(scales.rows(number, kinds.OUTPUT)) or outputs[0]
            effect = (
                f"because of that, the gradients of {len(gradients)} weight(s) are wrong" if gradients else ""
            )
            yield output_sighting(self._sides, origin, self._when, effect)
        elif gradients or weighting:
            yield from self._gradient_sightings(
                gradients or scales.rows(number, kinds.GRADIENT), remark, loss, bool(gradients)
            )
        else:
            refuse_other_labels(self._scales, self._number)
            head = (
                f"{self._when}, the loss differs, although the outputs and the gradients do not: "
                f"{loss[0].figures}"
            )
            yield sighting(number, Stage.OUTPUT, "value", None, loss[0].ranks, head, self._loss_text(loss))

    def _unequal_weighting(self) -> OutputGradientRow | None:
        """In half precision, that shows in the loss's own gradient long before it does in the weights'."""
        rows = self._scales.rows(self._number, kinds.FIRST_GRADIENT)
        if not rows or not symptoms.is_weighted_unequally(rows[0]):
            return None
        self._scales.widen()
        first = first_gradient(self._scales, self._number)
        return first if first and first.excess <= 1 and symptoms.is_weighted_unequally(first) else None

    def _loss_text(self, loss: list[kinds.LossRow]) -> str:
        for row in loss or self._scales.rows(self._number, kinds.LOSS):
            actual, expected = row.means
            if loss or not math.isclose(actual, expected, rel_tol=0.01):
                return (
                    f"the loss, as the mean over the ranks, is {actual:.6g}, and the reference's is "
                    f"{expected:.6g}"
                )
        return ""

    def _gradient_sightings(
        self, wrong: list[WeightRow], remark: str, loss: list[kinds.LossRow], is_wrong: bool
    ) -> Iterator[Sighting]:
        sides = self._sides
        refuse_other_labels(self._scales, self._number)
        module, origin = gradient_origin(self._scales, self._number, wrong)
        while wrong:
            row = wrong[-1]
            # Any single number is a multiple of another, so the largest of the first few decides.
            largest = max(wrong[-3:], key=lambda other: other.measure.count) if row.measure.count < 4 else row
            factor = symptoms.factor_of([largest, row]) if is_wrong else None
            alike = [other for other in wrong if not factor or symptoms.factor_of([largest, other])]
            factor = factor and (symptoms.factor_of(alike) or factor)
            refuse_fixed_divisor(self._scales, sides, factor)
            head = f"{self._when}, the {row.what} of {named(row.name)} is the first to diverge: {row.figures}"
            head = (
                head
                if row.excess > 1
                else f"{self._when}, the gradients differ, beginning with that of {named(row.name)}"
            )
            how = symptoms.factor_text(factor, sides) if factor else self._how(row)
            keys = [other.name for other in reversed(alike)]
            ranks = row.ranks or sides.test.ranks
            origin = "" if remark == OTHER_CLIPPING else origin
            lines = (head, how, origin, remark or self._moment(alike), also(keys), self._loss_text(loss))
            yield sighting(
                self._number, Stage.GRADIENT, "gradient", module or row.name, ranks, *lines, factor=factor
            )
            wrong, module, origin = [other for other in wrong if other not in alike], None, ""

    def _how(self, row: WeightRow) -> str:
        measure = row.measure
        if not math.isfinite(measure.dd):
            return "it is not finite in only one of the runs"
        if not measure.ee:
            return "the reference has no gradient for it, or one of zeros"
        if measure.swapped().size < 1e-6 * measure.size:
            return "it is zero or missing, where the reference's is not"
        return symptoms.missing_reduction(self._sides, row)

    def _moment(self, wrong: list[WeightRow]) -> str:
        known = [row for row in wrong if all(rescalings(self._sides, row, kinds.BACKWARD_NORM))]
        if len(known) < len(wrong):
            return ""
        early = {row.name for row in self._wrong(kinds.AFTER_BACKWARD, is_shown=False)}
        is_later = wrong[-1].excess > 1 and early.isdisjoint(row.name for row in wrong)
        return (
            "it was right after backward, so what the script does to it before the step differs"
            if is_later
            else ""
        )


def _has_sample_rows(row: OutputRow) -> bool:
    """Whether it has a row for each sample, unlike a statistic of the batch or a table of similarities."""

    def fits(output: activations.Output) -> bool:
        lengths = {
            value.seen.shape[0] for value in output.call.layers[-1].inputs if value.seen and value.seen.shape
        }
        return output.seen.shape[0] in lengths and output.seen.shape[0] not in output.seen.shape[-1:]

    return all(map(fits, [*row.actual, *row.expected]))
