"""Judge one step's forward and backward pass, and find the module at which a difference arises."""

import itertools
import math
import statistics
from collections.abc import Iterator

from autotest._runs.comparing import activations, symptoms
from autotest._runs.comparing import differences as kinds
from autotest._runs.comparing.matching import looks_fused
from autotest._runs.comparing.measures import Measure, Row, is_half
from autotest._runs.comparing.samples import precision_of
from autotest._runs.comparing.scales import CannotLineUp, DrawsDiffer, Scales
from autotest._runs.comparing.sides import Sides
from autotest._runs.comparing.weights import norm_error, rescalings
from autotest._runs.sightings import Sighting, Stage, also, named, sighting, some

_ARRANGED = "it may only be arranged in another way, since what follows from it is right"


def _is_within(name: str, outer: str) -> bool:
    return not outer or name == outer or name.startswith(f"{outer}.")


def first_wrong_output(rows: list[Row]) -> Row | None:
    """The first whose surrounding modules are wrong too. Others are terms or slices that come right later."""
    right = [row.extra["module"] for row in rows if row.excess <= 1]
    outermost = {row.extra["module"] for row in rows if row.excess > 1}
    right = [module for module in right if module not in outermost]
    origin = None
    for row in (row for row in rows if row.excess > 1):
        if any(_is_within(row.extra["module"], module) for module in right):
            row.note = _ARRANGED
        else:
            origin = origin or row
    return origin


def output_sighting(sides: Sides, row: Row, when: str, *more: str) -> Sighting:
    actual, expected = ([one.layer for one in row.extra.get(side, ())][:1] for side in ("actual", "expected"))
    lines = [f"{when}, the output of {row.name} is the first to diverge: {row.figures}"]
    if factor := symptoms.factor_of([row]):
        lines.append(symptoms.factor_text(factor, sides))
    if actual and actual[0].is_training != expected[0].is_training:
        lines.append(
            f"the module is in {'training' if actual[0].is_training else 'evaluation'} mode, and "
            "the reference's is not"
        )
    elif actual and "BatchNorm" in actual[0].kind:
        lines.append(
            "batch normalization goes by the samples that one call has; across ranks, SyncBatchNorm uses all"
        )
    if precision_of(sides.test) != precision_of(sides.reference):
        lines.append(
            f"it computes in {precision_of(sides.test)}, and the reference in {precision_of(sides.reference)}"
        )
    return sighting(
        sides.number, Stage.OUTPUT, "value", row.extra["module"], row.ranks, *lines, *more, factor=factor
    )


def refuse_if_unaligned(scales: Scales, sides: Sides, is_forward: bool) -> Sighting | None:
    """A difference that lining up may have caused blames no weight. Draws that must match are the finding."""
    circumstances, number = scales.circumstances, sides.number
    if why := circumstances.unmatched_draws.get(number):
        if not circumstances.must_draw_alike:
            raise DrawsDiffer(f"in step {number}, {why}")
        is_resumed = number >= (sides.pairing.leader.resumes_at or math.inf)
        advice = (
            "the resume has lost the state of the random number generators"
            if is_resumed
            else "the script must seed them as it did when it was recorded"
        )
        return sighting(
            number, Stage.OUTPUT, "random", None, sides.test.ranks, f"in step {number}, {why}", advice
        )
    if circumstances.has_unseen_data:
        raise CannotLineUp(
            f"the runs differ in step {number}, but their samples may too: their loaders or "
            "generators gave others, "
            "and what the models got cannot be seen inside a compiled function"
        )
    matchers = sides.pairing.matchers
    if unmatched := [
        key for matcher in matchers for key, piece in matcher.unmatched.items() if not piece.is_buffer
    ]:
        raise CannotLineUp(
            f"the runs differ in step {number}, but {some(unmatched)} could not be found in the other run"
        )
    guesses = [
        key
        for matcher in matchers
        for key, source in matcher.sources.items()
        if source.is_guess and looks_fused(key)
    ]
    if guesses and is_forward and number == 1:
        raise CannotLineUp(
            "the outputs differ, but the runs start from other weights, so it is not known how the "
            f"slices of {some(guesses)} "
            "are fused. Let both runs make the whole weight from one seed"
        )
    return None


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

    def _wrong(self, what: str, is_shown: bool = True) -> list[Row]:
        return self._scales.wrong(self._number, what, is_shown)

    def sightings(self) -> Iterator[Sighting]:
        """After a known one it goes on with the gradients that differ in another way."""
        scales, number = self._scales, self._number
        gradients, remark = self._wrong_gradients()
        is_plain = not (self._shares_samples or scales.differences.is_padded(number))
        outputs = self._wrong(kinds.MODEL_OUTPUT) if gradients or is_plain else []
        outputs = [row for row in outputs if gradients or _has_sample_rows(row)]
        is_unscaled = self._is_unscaled()
        loss = self._wrong(kinds.LOSS) if gradients or (is_unscaled and not self._shares_samples) else []
        weighting = (
            self._unequal_weighting()
            if is_unscaled and is_half(self._sides.precision) and not self._shares_samples
            else None
        )
        if not (gradients or outputs or loss or weighting):
            scales.excuse(
                [row for row in scales.shown.get((number, kinds.MODEL_OUTPUT), ()) if row.excess > 1],
                _ARRANGED,
            )
            return
        if (
            outputs
            and not is_plain
            and symptoms.factor_of(gradients)
            and len(gradients) == len(scales.rows(number, kinds.GRADIENT))
        ):
            scales.excuse(outputs, _ARRANGED)
            outputs = []
        if found := refuse_if_unaligned(scales, self._sides, is_forward=bool(outputs)):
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
            self._refuse_other_labels()
            head = (
                f"{self._when}, the loss differs, although the outputs and the gradients do not: "
                f"{loss[0].figures}"
            )
            yield sighting(number, Stage.OUTPUT, "value", None, loss[0].ranks, head, self._loss_text(loss))

    def _ratios(self, moment: str) -> list[tuple[float | None, float | None]]:
        rows = self._scales.rows(self._number, kinds.GRADIENT)
        return [rescalings(self._sides, row, moment) for row in rows if row.measure.ee]

    def _is_unscaled(self) -> bool:
        """Whether both runs' gradients were final after backward, apart from clipping."""
        pairs = zip(self._ratios(kinds.BACKWARD_NORM), self._ratios(kinds.UNCLIPPED_NORM), strict=True)
        moments = [entry for backward, unclipped in pairs for entry in zip(backward, unclipped, strict=True)]
        return bool(moments) and all(
            early and math.isclose(early, late or 1, rel_tol=1e-4) for early, late in moments
        )

    def _both(self, what: str, scale: str, is_shown: bool = True) -> list[Row]:
        """The wrong rows; or all of them, if only their common scale is wrong."""
        wrong = self._wrong(what, is_shown)
        if self._wrong(scale, is_shown) and len(wrong) < len(rows := self._scales.rows(self._number, what)):
            return rows if symptoms.factor_of(rows) else wrong or rows
        return wrong

    def _wrong_gradients(self) -> tuple[list[Row], str]:
        """Clipping hides a wrong scale, and spreads one wrong gradient to all. So those before it come first.

        A division by a whole number after a norm that was only logged is no clipping.
        """
        self._undo_rounded_norm()
        at_step, ratios = self._both(kinds.GRADIENT, kinds.SCALE), self._ratios(kinds.UNCLIPPED_NORM)
        clipped = [
            (one, two) for one, two in ratios if (one and not _is_whole(one)) or (two and not _is_whole(two))
        ]
        if not clipped or (
            not at_step and not any(one and two and not _is_whole(two) for one, two in clipped)
        ):
            return at_step, ""
        is_seen_in_both = any(one and two for one, two in clipped)
        early = self._both(kinds.UNCLIPPED, kinds.UNCLIPPED_SCALE, is_shown=is_seen_in_both)
        if not early:
            return (
                at_step,
                "the gradients were right before clipping, so the clipping differs, as by a norm "
                "of one rank's part alone"
                if at_step
                else "",
            )
        if is_seen_in_both or len(early) < len(at_step) or symptoms.factor_of(early):
            return early, "" if at_step else "clipping hides that from the optimizer in this step"
        return at_step, ""

    def _undo_rounded_norm(self) -> None:
        """A norm over whole gradients rounds otherwise than one over shards, and clipping passes that on to
        all.
        """
        ratios = [
            one / two for one, two in self._ratios(kinds.UNCLIPPED_NORM) if one and two and not _is_whole(two)
        ]
        ratio, rows = statistics.median(ratios or [1.0]), self._scales.rows(self._number, kinds.GRADIENT)
        if self._sides.floor / 4 < abs(ratio - 1) < 0.02 and abs(ratio - 1) <= 2 * norm_error(
            self._sides, rows
        ):
            self._scales.rows(self._number, kinds.UNCLIPPED)  # which are made from these as they are now
            for row in rows:
                row.measure = row.measure.times(ratio)

    def _first_gradient(self) -> Row | None:
        self._wrong(kinds.FIRST_GRADIENT, is_shown=False)
        return next(iter(self._scales.rows(self._number, kinds.FIRST_GRADIENT)), None)

    def _unequal_weighting(self) -> Row | None:
        """In half precision, that shows in the loss's own gradient long before it does in the weights'."""
        rows = self._scales.rows(self._number, kinds.FIRST_GRADIENT)
        if not rows or not symptoms.is_weighted_unequally(rows[0]):
            return None
        self._scales.widen()
        first = self._first_gradient()
        return first if first and first.excess <= 1 and symptoms.is_weighted_unequally(first) else None

    def _refuse_other_labels(self) -> None:
        """Replacing a model's arguments leaves the labels that only the loss gets as they were."""
        if self._scales.circumstances.forces_arguments:
            first = self._first_gradient()
            if first is None or first.excess > 1 or self._scales.circumstances.has_own_divisor:
                raise CannotLineUp(
                    f"{self._when} the two runs' models got the same inputs and gave the same "
                    "outputs, but their losses "
                    "seem to have other labels, which come from no DataLoader and no generator of "
                    "torch. Give a "
                    "--reference that reads the same samples"
                )

    def _loss_text(self, loss: list[Row]) -> str:
        for row in loss or self._scales.rows(self._number, kinds.LOSS):
            actual, expected = row.extra["values"]
            if loss or not math.isclose(actual, expected, rel_tol=0.01):
                return (
                    f"the loss, as the mean over the ranks, is {actual:.6g}, and the reference's is "
                    f"{expected:.6g}"
                )
        return ""

    def _gradient_sightings(
        self, wrong: list[Row], remark: str, loss: list[Row], is_wrong: bool
    ) -> Iterator[Sighting]:
        sides, circumstances = self._sides, self._scales.circumstances
        self._refuse_other_labels()
        module, origin = self._origin(wrong)
        while wrong:
            row = wrong[-1]
            # Any single number is a multiple of another, so the largest of the first few decides.
            largest = max(wrong[-3:], key=lambda other: other.measure.count) if row.measure.count < 4 else row
            factor = symptoms.factor_of([largest, row]) if is_wrong else None
            alike = [other for other in wrong if not factor or symptoms.factor_of([largest, other])]
            factor = factor and (symptoms.factor_of(alike) or factor)
            if (
                factor
                and circumstances.growth != 1
                and math.isclose(
                    factor ** (-1 if sides.test_leads else 1), circumstances.growth, rel_tol=0.02
                )
                and circumstances.has_fixed_divisor()
            ):
                raise CannotLineUp(
                    f"the batch of one run had to be made {circumstances.growth:g} times as large, "
                    "and the script does not divide its "
                    "loss by the size that a batch really has. Give a --reference with that batch size"
                )
            head = f"{self._when}, the {row.what} of {named(row.name)} is the first to diverge: {row.figures}"
            head = (
                head
                if row.excess > 1
                else f"{self._when}, the gradients differ, beginning with that of {named(row.name)}"
            )
            how = symptoms.factor_text(factor, sides) if factor else self._how(row)
            keys = [other.name for other in reversed(alike)]
            ranks = row.ranks or sides.test.ranks
            lines = (head, how, origin, remark or self._moment(alike), also(keys), self._loss_text(loss))
            yield sighting(
                self._number, Stage.GRADIENT, "gradient", module or row.name, ranks, *lines, factor=factor
            )
            wrong, module, origin = [other for other in wrong if other not in alike], None, ""

    def _how(self, row: Row) -> str:
        measure = row.measure
        if not math.isfinite(measure.dd):
            return "it is not finite in only one of the runs"
        if not measure.ee:
            return "the reference has no gradient for it, or one of zeros"
        if measure.swapped().size < 1e-6 * measure.size:
            return "it is zero or missing, where the reference's is not"
        return symptoms.missing_reduction(self._sides, row)

    def _moment(self, wrong: list[Row]) -> str:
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

    def _origin(self, wrong: list[Row]) -> tuple[str | None, str]:
        """The module whose backward is to blame, if one is, and a sentence about where the fault begins."""
        first = self._first_gradient()
        if first is None:
            return None, ""
        if first.excess > 1:
            per_row: Measure = first.extra["weighting"].per_row
            is_weighted = first.extra["expected"][0].seen.shape[-1] > 1 and per_row.error <= (
                first.allowed or 0
            )
            how = (
                "weights its tokens or samples otherwise, as a mean of means does"
                if is_weighted
                else "is another function of it, or has other labels"
            )
            return None, f"the output of {first.name} is right, but the loss {how}"
        if symptoms.is_weighted_unequally(first):
            return None, symptoms.weighting_text(first)
        if len(wrong) == len(self._scales.rows(self._number, kinds.GRADIENT)) and symptoms.factor_of(wrong):
            return None, "all gradients have that factor, so it comes from the loss or from their reduction"
        self._wrong(kinds.OUTPUT_GRADIENT)
        rows, names = self._scales.rows(self._number, kinds.OUTPUT_GRADIENT), [row.name for row in wrong]
        owners = {name.rpartition(".")[0] for name in names}
        # A term is right if a sum is still to come, but not for a module whose own weights then go wrong.
        terms = [row for row in rows if row.extra["weighting"].is_sum and row.extra["module"] in owners]
        bad = [row for row in rows if row.excess > 1 or row in terms]
        real = [row for row in bad if any(_is_within(name, row.extra["module"]) for name in names)]
        if not real:
            self._scales.excuse(bad, _ARRANGED)
            return None, "the gradients of all modules' outputs are right, apart from the scale of the loss"
        last_right = max(
            (at for at, row in enumerate(rows[: rows.index(real[0])]) if row not in bad), default=0
        )
        origin = next(row for row in rows[last_right:] if row in bad)
        module = _giver(origin, rows[last_right])
        text = (
            f"it arises in the backward of {module or 'the model'}, which hands a wrong gradient to the "
            f"output of {origin.name}"
        )
        return module or None, text


def _giver(wrong: Row, last_right: Row) -> str:
    """The module that got this output and whose own gradient was right, or else the one around both."""
    output: activations.Output = wrong.extra["expected"][0]
    takers = [
        layer.name
        for layer in output.call.layers
        if any(value.number == output.number for value in layer.inputs)
    ]
    names = [last_right.extra["module"], wrong.extra["module"]]
    if around := [name for name in takers if _is_within(names[0], name)]:
        return max(around, key=len)
    pairs = zip(*(name.split(".") for name in names), strict=False)
    return ".".join(one for one, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _is_whole(ratio: float) -> bool:
    return round(ratio) >= 1 and abs(ratio / round(ratio) - 1) < 2e-5


def _has_sample_rows(row: Row) -> bool:
    """Whether it has a row for each sample, unlike a statistic of the batch or a table of similarities."""

    def fits(output: activations.Output) -> bool:
        lengths = {
            value.seen.shape[0] for value in output.call.layers[-1].inputs if value.seen and value.seen.shape
        }
        return output.seen.shape[0] in lengths and output.seen.shape[0] not in output.seen.shape[-1:]

    return all(map(fits, [*row.extra["actual"], *row.extra["expected"]]))
