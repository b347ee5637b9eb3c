"""Tell rounding from a bug, without a tolerance from the user.

An element may be off by what rounding its own operands can do, in the dtypes of its own step. That is
measured: the reference runs again on the target's own operands, so that earlier steps are out of the
picture, and then in float64 on operands that are perturbed by a rounding. See `docs/rounding.md`.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch

from autotest._oracle.rounding.discontinuities import nudged_answers, other_readings
from autotest._oracle.rounding.overflow import accept_overflow
from autotest._oracle.rounding.perturbation import perturb, perturbed
from autotest._oracle.rounding.precision import Roundings, Widening
from autotest._oracle.rounding.terms import accept_rounded_terms
from autotest._oracle.tensors.assembly import Whole
from autotest._oracle.tensors.closeness import (
    coarsest,
    compact,
    distance,
    identical,
    in_blocks,
    is_half,
    margin,
)
from autotest._oracle.tensors.difference import Difference, Results, Run, Tensors, attempt, still_open
from autotest._program.edges import Key
from autotest._program.replay import is_inexact, widened

_TRIALS, _FEWEST_TRIALS = 32, 6
_LARGE = 1 << 21  # elements in all operands and results, beyond which each trial takes seconds
_TRIALS_IF_LARGE, _ANSWERS_IF_LARGE = 12, 2
_HOPELESS = 64  # times the allowance, which no further trial would make up
_SLIGHTLY = 2**-8  # of a perturbation
_NEARBY = 2**-10  # how far operands move to make a float32 kernel round in other ways


@dataclass(frozen=True)
class StepReference:
    """The reference's side of one step, or of one backward pass, as a function of its operands."""

    run: Run
    custom: bool = False  # it has the user's own code, whose casts, discontinuities and state are unseen
    casts: bool = False  # it runs under autocast
    # From operands and results to the right results that are nearest to the target's, under an op's rule.
    nearest: Callable[[Tensors, Results], Results] | None = None

    def __call__(self, inputs: Tensors, mode: Roundings | Widening | None = None) -> Results:
        with mode or nullcontext():
            results = attempt(self.run, inputs)
        if results and (nearest := self.nearest):
            return attempt(lambda _: nearest(inputs, results), inputs)
        return results


class Unrepeatable(Exception):
    """The reference gives another result each time that it runs."""


def rule_out_rounding(
    reference: StepReference, inputs: Mapping[Hashable, Whole], diffs: dict[Key, Difference]
) -> None:
    """Clear in `diffs` all that rounding explains. Raises `Unrepeatable` before it has cleared anything."""
    if not (diffs := still_open(diffs)):
        return
    values = {key: whole.value for key, whole in inputs.items()}
    own = reference(values)
    diffs = {key: diff for key, diff in diffs.items() if key in own and own[key].shape == diff.wrong.shape}
    own = {key: own[key] for key in diffs}
    if reference.custom and not _same(own, reference(values)):
        raise Unrepeatable
    for key, diff in diffs.items():
        diff.expected = diff.expected if identical(diff.expected, own[key]) else own[key]
        diff.accept(diff.expected)
    del own
    if diffs := still_open(diffs):
        _RoundingCheck(reference, inputs, diffs).settle()


def _same(first: Results, second: Results) -> bool:
    return all(identical(tensor, second.get(key, tensor)) for key, tensor in first.items())


class _RoundingCheck:
    """Tries each of `_REASONS` on the elements of a step that still differ."""

    def __init__(
        self, reference: StepReference, inputs: Mapping[Hashable, Whole], diffs: dict[Key, Difference]
    ) -> None:
        self.reference, self.inputs, self.diffs = reference, inputs, diffs
        tensors = [
            *(whole.value for whole in inputs.values()),
            *(diff.expected for diff in diffs.values()),
        ]
        dtypes = {tensor.dtype.to_real() for tensor in tensors if is_inexact(tensor.dtype)}
        self.mixed = reference.custom or reference.casts or len(dtypes) > 1
        self.large = sum(tensor.numel() for tensor in tensors) > _LARGE
        self.is_automatic = not next(iter(diffs.values())).strictness.given  # no `rtol` or `atol` is given
        self.has_pending_sum = any(whole.terms for whole in inputs.values())
        self.rejects_float64 = False
        self.hasty = self.large  # see `_is_decided`
        self.far_off: list[_Trials] = []
        self.put_off: list[Difference] = []

    def settle(self) -> None:
        self._explain()
        if any(trials.diff.wrong.any() and trials.is_hopeless(self.large) for trials in self.far_off):
            for diff in self.put_off:
                diff.wrong.zero_()
        elif self.put_off:  # what was far off has turned out to be a discontinuity
            self.hasty = False
            self._explain()

    def _explain(self) -> None:
        self._use_floats_for_integers()
        self._find_precisions()
        for reason in _REASONS:
            if not still_open(self.diffs):
                return
            if reason.applies(self):
                reason.accept(self)

    def accept_overflowing_terms(self) -> None:
        accept_overflow(self._run_wide, self.inputs, self.diffs)

    def accept_measured_rounding(self) -> None:
        for precision in dict.fromkeys(diff.precision for diff in self.diffs.values()):
            group = {key: diff for key, diff in still_open(self.diffs).items() if diff.precision is precision}
            if group and is_inexact(precision):
                self._measure(group, precision)

    def accept_other_readings(self) -> None:
        self._accept_any(map(self.reference, other_readings(self.inputs)), nonfinite=True)

    def accept_nudged_answers(self) -> None:
        self._accept_any(nudged_answers(self.reference, self.inputs), nonfinite=False)

    def accept_terms_rounded_apart(self) -> None:
        accept_rounded_terms(self.reference, self.inputs, still_open(self.diffs))

    def _accept_any(self, answers: Iterable[Results], nonfinite: bool) -> None:
        """Clear the elements that match any answer. NaN and infinities are excused only with `nonfinite`."""
        for results in itertools.islice(answers, _ANSWERS_IF_LARGE if self.large else None):
            for key, diff in still_open(self.diffs).items():
                kept = None if nonfinite else diff.wrong & ~diff.actual.value.isfinite()
                diff.accept(results.get(key))
                diff.wrong = diff.wrong if kept is None else diff.wrong | kept
            if not still_open(self.diffs):
                return

    def _use_floats_for_integers(self) -> None:
        """Only floats can be perturbed, so use them for integers that the op converts to floats anyway."""
        if any(is_inexact(whole.value.dtype) for whole in self.inputs.values()):
            return
        precision = coarsest(*(diff.precision for diff in self.diffs.values()))
        dtype = precision.to_real() if is_inexact(precision) else torch.float32
        floats = {key: replace(whole, value=whole.value.to(dtype)) for key, whole in self.inputs.items()}
        again = self.reference({key: whole.value for key, whole in floats.items()})
        if all(key in again and identical(diff.expected, again[key]) for key, diff in self.diffs.items()):
            self.inputs = floats

    def _find_precisions(self) -> None:
        if not self.mixed:
            return
        roundings = Roundings()
        results = replace(self.reference, nearest=None)(
            {key: whole.value for key, whole in self.inputs.items()}, roundings
        )
        for key, diff in self.diffs.items():
            if key in results and is_inexact(diff.precision) and not diff.strictness.given:
                diff.precision = coarsest(diff.precision, roundings.of(results[key]))

    def _run_wide(self, tensors: Tensors) -> Results:
        """A reference that rejects float64, as some kernels do, runs in its own dtypes."""
        results = {} if self.rejects_float64 else self.reference(tensors, Widening() if self.mixed else None)
        if not results:
            results = self.reference(self._narrowed(tensors))
            self.rejects_float64 |= bool(results)
        return {key: results[key] for key in self.diffs if key in results}

    def _narrowed(self, tensors: Tensors) -> Tensors:
        return {key: tensor.to(self.inputs[key].value.dtype) for key, tensor in tensors.items()}

    def _perturbed(self, precision: torch.dtype, trial: int) -> Callable[[float], Tensors]:
        moves = [
            perturb(whole, precision, trial, number) for number, whole in enumerate(self.inputs.values())
        ]
        pairs = list(zip(self.inputs.items(), moves, strict=True))
        return lambda scale: {key: perturbed(whole, move, scale) for (key, whole), move in pairs}

    def _measure(self, diffs: dict[Key, Difference], precision: torch.dtype) -> None:
        """Grow the allowances by what one trial after another shows, until they cover all or never will."""
        trials = {key: _Trials(diff) for key, diff in diffs.items()}
        for trial in range(_TRIALS_IF_LARGE if self.large else _TRIALS):
            # The slightest perturbation also crosses a discontinuity that an operand sits on, as that of
            # `ceil` at 1. So it drops out of the difference between the two runs, and excuses nothing.
            operands = self._perturbed(precision, trial + 1)
            near, far = (self._run_wide(operands(margin(precision) * scale)) for scale in (_SLIGHTLY, 1))
            del operands  # they are as large as the step's own
            for key, measured in trials.items():
                measured.add_sensitivity(near.pop(key, None), far.pop(key, None))
            trials = {key: measured for key, measured in trials.items() if measured.diff.wrong.any()}
            if not trials:
                return
            if trial % 2 and trial >= (_FEWEST_TRIALS - 1 if self.large else 0):
                self._measure_own_error(trials, precision, trial + 1)
            if trial + 1 >= _FEWEST_TRIALS and self._is_decided(trials):
                return

    def _is_decided(self, trials: dict[Key, "_Trials"]) -> bool:
        """One large result that is far off decides the step, and the trials of the others are cut short."""
        hopeless = {key for key, measured in trials.items() if measured.is_hopeless(self.large)}
        if self.hasty and hopeless:
            self.put_off += [measured.diff for key, measured in trials.items() if key not in hopeless]
            self.far_off += [trials[key] for key in hopeless]
            return True
        return len(hopeless) == len(trials)

    def _measure_own_error(self, trials: dict[Key, "_Trials"], precision: torch.dtype, trial: int) -> None:
        """What the roundings inside the step do shows as the reference's own error, on operands nearby."""
        if any(measured.bias is None for measured in trials.values()):
            wide = self._run_wide({key: widened(whole.value) for key, whole in self.inputs.items()})
            for key, measured in trials.items():
                measured.set_bias(wide.get(key))
            if self.has_pending_sum:
                wide = self._run_wide({key: whole.exact() for key, whole in self.inputs.items()})
            for key, measured in trials.items():
                measured.set_precise(wide.pop(key, None))
        rounded = self._narrowed(self._perturbed(precision, trial)(max(margin(precision), _NEARBY)))
        low = self.reference(rounded)
        high = self._run_wide({key: widened(rounded.pop(key)) for key in list(rounded)})
        for key, measured in trials.items():
            measured.add_error(low.get(key), high.get(key))


@dataclass(frozen=True)
class _Reason:
    """One way in which a right result may differ from the reference's."""

    accept: Callable[[_RoundingCheck], None]  # clears the elements that it explains
    applies: Callable[[_RoundingCheck], bool] = lambda check: True


# In the order in which they are tried. Each sees only the elements that those before it have left.
_REASONS = (
    # NaN or an infinity, because the ranks' terms overflow where their sum does not.
    _Reason(_RoundingCheck.accept_overflowing_terms),
    # What perturbing the operands does to the result, and how far the reference's own error varies.
    _Reason(_RoundingCheck.accept_measured_rounding, lambda check: check.is_automatic),
    # A pending sum may round to either side of a discontinuity, as that of `ceil`.
    _Reason(_RoundingCheck.accept_other_readings),
    # So may a value inside the user's code.
    _Reason(
        _RoundingCheck.accept_nudged_answers, lambda check: check.is_automatic and check.reference.custom
    ),
    # Where a step scales a pending sum or adds to it, each term rounds on its own.
    _Reason(
        _RoundingCheck.accept_terms_rounded_apart,
        lambda check: check.is_automatic and check.has_pending_sum and not check.large,
    ),
)


class _Trials:
    """What the trials so far have shown about one result."""

    def __init__(self, diff: Difference) -> None:
        self.diff = diff
        self.answer = diff.expected  # the right answer that is nearest to the target's
        self.sensitivity: torch.Tensor | None = None  # how far perturbing the operands has moved it
        self.error: torch.Tensor | None = None  # how far the reference's own error has varied
        self.bias: torch.Tensor | None = None  # that error on the operands as they are

    def _fit(self, *results: torch.Tensor | None) -> bool:
        return all(result is not None and result.shape == self.answer.shape for result in results)

    def _grown(
        self, old: torch.Tensor | None, gap: Callable[..., torch.Tensor], *of: torch.Tensor | None
    ) -> torch.Tensor:
        def grow(*blocks: torch.Tensor) -> torch.Tensor:
            new = compact(gap(*blocks[:-1]).nan_to_num(nan=0, posinf=0), self.diff.expected.dtype)
            return new if old is None else torch.maximum(blocks[-1], new)

        return in_blocks(grow, *of, old)

    def add_sensitivity(self, near: torch.Tensor | None, far: torch.Tensor | None) -> None:
        if self._fit(near, far):
            self.sensitivity = self._grown(self.sensitivity, distance, near, far)
            self._judge()

    def set_bias(self, wide: torch.Tensor | None) -> None:
        own = self.diff.expected
        narrow = torch.promote_types(own.dtype, torch.float32) if own.itemsize > 1 else torch.float32
        self.bias = in_blocks(lambda a, b: (widened(a) - b).to(narrow), own, wide if self._fit(wide) else own)

    def set_precise(self, precise: torch.Tensor | None) -> None:
        """Whatever lies between the reference's result and the precise one is at least as right."""

        def nearest(actual: torch.Tensor, own: torch.Tensor, wide: torch.Tensor) -> torch.Tensor:
            ends = widened(own), wide.to(widened(own).dtype)
            if not own.is_complex():  # just past the largest number, a sum may as well round down to it
                most = torch.finfo(own.dtype).max
                is_near = ends[1].abs() / most <= 1 + 2 * margin(self.diff.precision)
                ends = ends[0], ends[1].clamp(-most, most).where(is_near, ends[1])
            answer = ends[0].where(distance(actual, ends[0]) <= distance(actual, ends[1]), ends[1])
            if not own.is_complex():
                between = (widened(actual) - ends[0]).sign() * (widened(actual) - ends[1]).sign() < 0
                answer = widened(actual).where(between & ends[0].isfinite() & ends[1].isfinite(), answer)
            # Only `accept_overflow` excuses what is not finite.
            return answer.where(answer.to(own.dtype).isfinite(), ends[0]).to(own.dtype)

        if self._fit(precise) and self.diff.expected.itemsize > 1:
            self.answer = in_blocks(nearest, self.diff.actual.value, self.diff.expected, precise)

    def add_error(self, low: torch.Tensor | None, high: torch.Tensor | None) -> None:
        """Note the reference's own error.

        Only its variation counts, as a dtype's constants give a steady one.
        """
        if self._fit(low, high):
            self.error = self._grown(
                self.error, lambda a, b, c: (widened(a) - b - c).abs(), low, high, self.bias
            )
        self._judge()

    def _judge(self) -> None:
        diff, times = self.diff, 2 if is_half(self.diff.precision) else 16
        diff.measured = self.sensitivity
        if self.error is not None:
            added = (
                self.error * times
                if self.sensitivity is None
                else self.sensitivity.add(self.error, alpha=times)
            )
            diff.measured = added.nan_to_num_()
        diff.accept(self.answer)

    def is_hopeless(self, large: bool) -> bool:
        """Whether no further trial could excuse it. In a large tensor, one such element is enough."""
        wrong = self.diff.wrong
        if not large and wrong.any() and not (wrong & (self.diff.expected != 0)).any():
            return False  # terms that cancel give an exact zero more often than not, which shows no error
        far_off = self.diff.beyond(self.answer, _HOPELESS)
        return not (wrong & ~far_off).any() or (large and bool((wrong & far_off).any()))
