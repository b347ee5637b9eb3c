"""When the target may have NaN or an infinity where the reference has not: if its own terms overflow.

A rank computes its term of a result from its shard, or its term, of an operand. So the reference runs in
float64 on each of those alone. If the answers add up to the whole result, they are the target's terms.
"""

import math
from collections.abc import Hashable, Iterator, Mapping

import torch

from autotest._oracle.tensors.assembly import Whole
from autotest._oracle.tensors.closeness import margin
from autotest._oracle.tensors.difference import Difference, Results, Run
from autotest._program.edges import Key
from autotest._program.replay import is_inexact, widened

_ADDS_UP = 1e-9  # of the terms' size, in float64


def accept_overflow(run_wide: Run, inputs: Mapping[Hashable, Whole], diffs: dict[Key, Difference]) -> None:
    suspects = {key: diff.wrong & ~diff.actual.value.isfinite() for key, diff in diffs.items()}
    if not (suspects := {key: mask for key, mask in suspects.items() if mask.any()}):
        return

    def at_suspects(replaced: Mapping[Hashable, torch.Tensor]) -> Results:
        results = run_wide({name: replaced.get(name, whole.exact()) for name, whole in inputs.items()})
        fitting = (
            key for key, mask in suspects.items() if key in results and results[key].shape == mask.shape
        )
        return {key: widened(results[key][suspects[key]]) for key in fitting}

    precise = at_suspects({})
    for key, total in precise.items():
        _clear(diffs[key], suspects[key], _overflows(diffs[key], suspects[key], [total], 1))
    for name, whole in inputs.items():
        if not is_inexact(whole.value.dtype) or not (whole.terms or whole.layout.count_along("split") > 1):
            continue
        if not any((diffs[key].wrong & mask).any() for key, mask in suspects.items()):
            return
        base, *parts = (at_suspects({name: part}) for part in _parts(whole))
        for key in (key for key in precise if all(key in results for results in (base, *parts))):
            diff, mask, answers = diffs[key], suspects[key], [part[key] for part in parts]
            terms = [base[key], *(answer - base[key] for answer in answers)]
            adds_up = (sum(terms) - precise[key]).abs() <= _ADDS_UP * sum(term.abs() for term in terms)
            adds_up &= precise[key].isfinite()
            # For a mean, the ranks hold terms that are this much larger, and add them before they divide.
            times = max(whole.divisor, diff.actual.divisor)
            _clear(diff, mask, adds_up & _overflows(diff, mask, terms, times))
            if whole.terms:  # divided by zero, terms of both signs become infinities that add up to NaN
                undefined = torch.stack(answers).sum(0).isnan() & precise[key].isinf()
                _clear(diff, mask, undefined & diff.actual.value[mask].isnan())


def _parts(whole: Whole) -> Iterator[torch.Tensor]:
    """Zeros, and then what each rank holds of the operand, with zeros for the rest."""
    yield torch.zeros_like(widened(whole.value))
    numbers = whole.shard_numbers()
    for term in whole.terms or [whole.value]:
        for number in range(whole.layout.count_along("split")):
            yield widened(term.masked_fill(numbers != number, 0)).div_(whole.divisor if whole.terms else 1)


def _overflows(diff: Difference, mask: torch.Tensor, terms: list[torch.Tensor], times: int) -> torch.Tensor:
    """Where some order of adding the finite `terms` gives the target's NaN or infinity."""
    actual = diff.actual.value[mask]
    dtype = min((diff.precision.to_real(), actual.dtype.to_real()), key=lambda each: torch.finfo(each).max)
    scaled = torch.stack(terms) * times

    def is_too_large(sizes: torch.Tensor) -> torch.Tensor:
        # The largest term gets no margin, or a mask's `finfo.min` could pass for an infinity.
        largest = sizes.amax(0)
        rest = (sizes.sum(0) - largest) * (1 + 2 * margin(diff.precision))
        return ~(largest.to(dtype) + rest).to(dtype).isfinite()

    # Code that asks for `finfo(x.dtype).min` gets another number in float64, which the target never had.
    is_other = diff.expected[mask].isfinite() & ~(torch.stack(terms).sum(0).abs() / 2).to(dtype).isfinite()
    finite = torch.stack(terms).isfinite().all(0) & ~is_other
    if actual.is_complex():
        return finite & is_too_large(scaled.abs())
    up, down = (is_too_large((sign * scaled).clamp(min=0)) for sign in (1, -1))
    return finite & ((up | (actual == -math.inf)) & (down | (actual == math.inf)))


def _clear(diff: Difference, mask: torch.Tensor, cleared: torch.Tensor) -> None:
    diff.wrong[mask] &= ~cleared
