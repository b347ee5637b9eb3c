"""Tell rounding from a bug, without a tolerance from the user.

The reference runs again on the target's own inputs, so that earlier steps are out of the picture. It
also runs in float64 on slightly shaken inputs, which measures for each element how much one rounding
of the inputs moves it and how much the reference itself errs. `docs/rounding.md` has the method.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass

import torch

from autotest._oracle.assembly import Whole
from autotest._oracle.closeness import (
    Strictness,
    distance,
    epsilon,
    identical,
    is_half,
    plain_allowance,
    size_of,
)
from autotest._oracle.jumps import OtherOrders, has_few_digits, nudge
from autotest._program.replay import is_inexact, widened

Tensors = dict[Hashable, torch.Tensor]
Run = Callable[[Tensors], dict[str, torch.Tensor]]

_TRIALS = 16
_MIXES = 32


@dataclass
class Doubt:
    """A result that is not cleared yet."""

    actual: Whole
    expected: torch.Tensor
    precision: torch.dtype  # the dtype that it was rounded to
    allowance: torch.Tensor
    wrong: torch.Tensor

    @classmethod
    def of(
        cls, actual: Whole, expected: torch.Tensor, precision: torch.dtype, strictness: Strictness
    ) -> "Doubt":
        allowance = plain_allowance(expected, precision, strictness, actual.size_of_terms)
        return cls(actual, expected, precision, allowance, distance(actual.value, expected) > allowance)

    def accept(self, candidate: torch.Tensor | None, allowance: torch.Tensor | None = None) -> None:
        """Clear the elements that lie within the allowance of another right answer."""
        if candidate is not None and candidate.shape == self.wrong.shape:
            self.wrong &= distance(self.actual.value, candidate) > (
                self.allowance if allowance is None else allowance
            )


def attempt(run: Run, inputs: Tensors) -> dict[str, torch.Tensor]:
    """The reference's results. It may reject inputs that were shaken or widened, and then clears nothing."""
    try:
        with torch.random.fork_rng(devices=[]):
            return run(inputs)
    except Exception:
        return {}


def rule_out_rounding(
    run: Run,
    inputs: Mapping[Hashable, Whole],
    doubts: dict[str, Doubt],
    strictness: Strictness,
    *,
    chain: bool,
    custom: bool,
) -> bool:
    """Clear in `doubts` all that rounding explains. In a `chain`, each step rounds in its own dtype.

    Returns False, having done nothing, if the reference gives another result each time that it runs.
    """

    def settled() -> bool:
        return not any(doubt.wrong.any() for doubt in doubts.values())

    values = {key: whole.value for key, whole in inputs.items()}
    own = attempt(run, values)
    if custom:
        again = attempt(run, values)
        if any(key in own and not identical(own[key], again.get(key, own[key])) for key in doubts):
            return False
    for key, doubt in doubts.items():
        if key in own and own[key].shape == doubt.wrong.shape:
            doubt.expected = own[key]
            doubt.allowance = plain_allowance(
                own[key], doubt.precision, strictness, doubt.actual.size_of_terms
            )
            doubt.accept(own[key])
    for doubt in doubts.values():
        if doubt.actual.terms or any(whole.terms for whole in inputs.values()):
            # Divided by zero, terms of both signs are infinities that add up to NaN, under any linear rule.
            doubt.wrong &= ~(doubt.expected.isinf() & doubt.actual.value.isnan())
    if not settled() and not strictness.given:
        for _ in _widen_allowances(run, _promoted(run, inputs, own, doubts), doubts, own, chain, custom):
            if settled():
                break
    for results in () if settled() else _other_answers(run, inputs, custom and not strictness.given):
        for key, doubt in doubts.items():
            doubt.accept(results.get(key))
        if settled():
            break
    return True


def _promoted(
    run: Run, inputs: Mapping[Hashable, Whole], own: dict[str, torch.Tensor], doubts: dict[str, Doubt]
) -> Mapping[Hashable, Whole]:
    """Integers as floats, which can be shaken, if that is what the op makes of them anyway."""
    if any(is_inexact(whole.value.dtype) for whole in inputs.values()):
        return inputs
    floats = {key: Whole(whole.value.float(), whole.layout) for key, whole in inputs.items()}
    again = attempt(run, {key: whole.value for key, whole in floats.items()})
    same = all(key in own and key in again and identical(own[key], again[key]) for key in doubts)
    return floats if same else inputs


def _other_answers(
    run: Run, inputs: Mapping[Hashable, Whole], may_jump: bool
) -> Iterator[dict[str, torch.Tensor]]:
    for variant in other_readings(inputs, nudged=may_jump):
        yield attempt(run, variant)
    other_orders, values = OtherOrders(), {key: whole.value for key, whole in inputs.items()}
    for _ in range(_MIXES // 2 if may_jump else 0):
        with other_orders:
            results = attempt(run, values)
        yield results


def other_readings(inputs: Mapping[Hashable, Whole], nudged: bool = False) -> Iterator[Tensors]:
    """Other values that the inputs stand for.

    A pending sum stands for every value that its terms can round to, element by element. The user's own
    code may round and then take `ceil` or `argmax` within one step, so its inexact inputs are `nudged`.
    """
    unsure = {key for key, whole in inputs.items() if distance(whole.roundings, whole.value).any()}
    generator = torch.Generator().manual_seed(0)
    for trial in range(_MIXES if unsure or nudged else 0):
        variant = {}
        for key, whole in inputs.items():
            value = whole.value
            if key in unsure:
                picks = torch.randint(len(whole.roundings), (1, *value.shape), generator=generator)
                value = whole.roundings.gather(0, picks)[0]
            if nudged and value.is_floating_point() and (trial % 2 or not unsure):
                value = torch.where(has_few_digits(value), value, nudge(value, generator))
            variant[key] = value
        yield variant


def _widen_allowances(
    run: Run,
    inputs: Mapping[Hashable, Whole],
    doubts: dict[str, Doubt],
    own: dict[str, torch.Tensor],
    chain: bool,
    custom: bool,
) -> Iterator[None]:
    """Grow each allowance by what one trial after another shows, pausing after each."""
    inexact = {key: doubt for key, doubt in doubts.items() if is_inexact(doubt.precision) and key in own}
    if not inexact:
        return
    eps = max(epsilon(doubt.precision) for doubt in inexact.values())
    wide = {key: widened(whole.value) for key, whole in inputs.items()}
    precise = attempt(run, wide)
    has_wide_run = bool(precise)

    def run_wide(tensors: Tensors) -> dict[str, torch.Tensor]:
        """Code with float32 constants of its own rejects float64, and is shaken in its own precision."""
        return attempt(run, tensors if has_wide_run else narrowed(tensors))

    def narrowed(tensors: Tensors) -> Tensors:
        return {key: tensor.to(inputs[key].value.dtype) for key, tensor in tensors.items()}

    precise = precise or own
    inexact = {
        key: doubt for key, doubt in inexact.items() if precise.get(key, own[key]).shape == doubt.wrong.shape
    }
    sway = {key: torch.zeros_like(doubt.allowance) for key, doubt in inexact.items()}
    error = {key: _gap(own, precise, key, sway[key]) for key in inexact}
    for trial in range(_TRIALS):
        noise = {key: _noise(inputs[key], number, trial, eps, chain) for number, key in enumerate(inputs)}
        shaken = {key: wide[key] + noise[key] for key in wide}
        far, near = run_wide(shaken), run_wide({key: wide[key] + noise[key] / 16 for key in wide})
        rounded = narrowed(shaken)
        low, high = attempt(run, rounded), run_wide({key: widened(each) for key, each in rounded.items()})
        for key, doubt in inexact.items():
            moved, less = _gap(far, precise, key, sway[key]), _gap(near, precise, key, sway[key])
            # A jump, as of `ceil` at a whole number, does not shrink with the shaking, and excuses nothing.
            sway[key] = torch.maximum(sway[key], moved.masked_fill(less > moved / 2, 0))
            erred = _gap(low, high, key, sway[key])
            if custom:  # nor does a jump that only the wider run makes, after a sum inside the step
                smooth = 4 * (sway[key] + eps * size_of(doubt.expected))
                erred = erred.masked_fill(_gap(high, precise, key, sway[key]) > smooth, 0)
            error[key] = torch.maximum(error[key], erred)
            _apply(doubt, precise.get(key, own[key]), sway[key], error[key])
        yield
        hopeless = (
            distance(doubt.actual.value, doubt.expected) > 64 * doubt.allowance for doubt in inexact.values()
        )
        if trial >= 5 and all(
            (mask == doubt.wrong).all() for mask, doubt in zip(hopeless, inexact.values(), strict=True)
        ):
            return


def _gap(
    first: dict[str, torch.Tensor], second: dict[str, torch.Tensor], key: str, like: torch.Tensor
) -> torch.Tensor:
    if key in first and key in second and first[key].shape == second[key].shape == like.shape:
        return distance(first[key], second[key]).nan_to_num(posinf=0)
    return torch.zeros_like(like)


def _apply(doubt: Doubt, precise: torch.Tensor, sway: torch.Tensor, error: torch.Tensor) -> None:
    """Half precision computes in float32 and rounds a few times, so it needs a smaller margin."""
    eps, terms = epsilon(doubt.precision), doubt.actual.size_of_terms
    size = size_of(precise) if terms is None else torch.maximum(size_of(precise), terms)
    margin, error_margin = (1.5, 4) if is_half(doubt.precision) else (32, 32)
    doubt.allowance = torch.maximum(doubt.allowance, margin * (sway + eps * size) + error_margin * error)
    doubt.accept(doubt.expected)
    doubt.accept(precise)
    # Where the terms of a sum are near the end of the range, the order decides whether it overflows.
    doubt.wrong &= doubt.actual.value.isfinite() | (size + sway / eps < torch.finfo(doubt.precision).max / 4)


def _noise(whole: Whole, number: int, trial: int, eps: float, chain: bool) -> torch.Tensor | int:
    """About one rounding of each element of the input with this number.

    It is a function of the element's value, so that ties stay ties and a maximum still equals its
    element. Odd trials add what is particular to ranks: each shard and each partial term errs on its own.
    """
    if not is_inexact(whole.value.dtype):
        return 0
    value = widened(whole.value)
    own_eps = max(eps, epsilon(whole.value.dtype))
    parts = torch.view_as_real(value) if value.is_complex() else value.unsqueeze(-1)
    parts = parts.nan_to_num(nan=0, posinf=0, neginf=0)
    fraction, exponent = torch.frexp(parts)
    noise = parts * _signs(fraction * 7919.3 + exponent, trial) * (own_eps if chain else eps)
    if trial % 2:
        if whole.layout.count_along("split") > 1:
            noise += parts * _signs(whole.shard_numbers().unsqueeze(-1) + 0.37 + number / 7, trial) * eps / 2
        place = torch.arange(parts.numel(), dtype=torch.float64).view(parts.shape) + fraction * 131.7
        if whole.ties_may_part:
            noise += parts * _signs(place + 0.83 + number / 7, trial) * eps / 2
        if whole.size_of_terms is not None:
            noise += whole.size_of_terms.unsqueeze(-1) * _signs(place + 0.61 + number / 7, trial) * own_eps
    return torch.view_as_complex(noise.contiguous()) if value.is_complex() else noise.squeeze(-1)


def _signs(source: torch.Tensor, trial: int) -> torch.Tensor:
    """Numbers of either sign and a size from 1/2 to 1, which look random but depend only on the arguments."""
    mixed = torch.sin(source.double() * (12.9898 + trial * math.e) + trial).mul(43758.5453).frac()
    return torch.copysign(0.5 + mixed.abs() / 2, mixed)
