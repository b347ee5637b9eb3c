"""Each difference that the allowance excuses, and beside it a target named `*_wrong` that it does not."""

import math

import pytest
import torch as plain
from call_tools import EVERYONE, each, once, rounded

from autotest import autotest, dual, random, random_tensor, sbp, torch


def drawn(*shape, layout=sbp.split(0), **options):  # noqa: B008
    return random_tensor(shape=shape, **options).to_global(EVERYONE, layout)


def given(values, layout=sbp.broadcast, **options):
    return torch.tensor(values, **options).to_global(EVERYONE, layout)


# Neighbours give an element nothing.


def masked(x):
    hidden = plain.ones(8, 8, dtype=plain.bool).triu(1)
    hidden[:, 0] = True
    return x.masked_fill(hidden, plain.finfo(x.dtype).min)


def masked_rounded(x):
    return masked(rounded(x))


def masked_wrong(x):
    return masked(x * 1.0001)


@each(masked_rounded, masked_wrong)
@once
def test_beside_a_mask(target):
    return dual(masked, target)(drawn(8, 8, low=0.5))


def weighted(x):
    return (x * plain.tensor([[1e20], [1.0]])).sum(1)


def weighted_rounded(x):
    return weighted(rounded(x))


def weighted_wrong(x):
    return weighted(x) * plain.tensor([1, 1.0001])


@each(weighted_rounded, weighted_wrong)
@once
def test_beside_a_huge_row(target):
    return dual(weighted, target)(drawn(2, 6, low=0.5, layout=sbp.split(1)))


# Cancellation gives it its operands' size, and no more.


def total(x):
    return x.sum()


def total_wrong(x):
    return x.sum() + 100


@each(total, total_wrong)
@once
def test_cancellation(target):
    return dual(total, target)(given([1e6, 0.01, -1e6, 0.02], sbp.split(0)))


# A pending sum rounds term by term for as long as it stays pending.


def pending(totals, offset):
    offsets = [offset * (1 + at / 64) for at in range(len(totals))]
    terms = [offsets, [total - each for total, each in zip(totals, offsets, strict=True)]]
    return given(terms, sbp.split(0), requires_grad=True).sum(0)


def direction(x):
    return (x * 0.1 - 0.1).sign()


def direction_wrong(x):
    return (x * 0.1 - 0.102).sign()


@each(direction, direction_wrong)
@once
def test_jump_after_scaled_terms(target):
    result = dual(direction, target)(pending([1] * 15 + [1 + 1 / 64], 100).detach())
    assert result.target.full_tensor().tolist() != result.tolist()


def is_any(x):
    return (x * 2 != 0).any()


def any_term_wrong(x):
    return is_any(x) | bool(x.to_local().any())


@each(is_any, any_term_wrong)
@once
def test_terms_that_scale_exactly(target):
    dual(is_any, target)(pending([0], 1).detach())


def centred(x):
    return (x * 0.1 - x.abs() * 0.1).exp()


def centred_wrong(x):
    return centred(x) * 1.1


@each(centred, centred_wrong)
@once
def test_terms_that_no_longer_cancel(target):
    return dual(centred, target)(pending([100_000 + at for at in range(16)], 300_000))


# NaN and infinity.


def nan_wrong(x):
    return x.sum() * math.nan


def infinity_wrong(x):
    return x.sum() + math.inf


@each(total, nan_wrong, infinity_wrong)
@once
def test_large_terms_that_do_not_overflow(target):
    return dual(total, target)(given([9000, 9000, -9000, 9000], sbp.split(0), dtype=torch.float16))


@once
def test_terms_that_overflow_both_ways():
    result = given([60000] * 2 + [-60000] * 2, sbp.split(0), dtype=torch.float16).sum()
    assert result.reference == 0 and not result.target.to_local().isfinite()


def other_sign_wrong(x):
    return x.sum() * -1


@each(total, other_sign_wrong)
@once
def test_terms_that_overflow_one_way(target):
    dual(total, target)(given([40000, 40000, -20000, -20000], sbp.split(0), dtype=torch.float16))


def with_mask(x):
    return x + plain.tensor([0, 0, 1, 1], dtype=x.dtype) * plain.finfo(x.dtype).min


def infinite_mask_wrong(x):
    return x + plain.tensor([0, 0, -math.inf, -math.inf], dtype=x.dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@each(with_mask, infinite_mask_wrong)
@once
def test_the_lowest_number_is_no_overflow(target, dtype):
    dual(with_mask, target)(drawn(4, dtype=dtype))


# A cast counts for its own step alone.


def doubled(x):
    return x * 2


def doubled_rounded(x):
    return rounded(x) * 2


def slope_wrong(x):
    return x * 2 + (x - x.detach()) * 0.002


@pytest.mark.parametrize("where", ["before", "after"])
@each(doubled_rounded, slope_wrong)
@once
def test_gradient_beside_a_cast(target, where):
    x = drawn(4, 8, dtype=torch.float32 if where == "after" else torch.bfloat16)
    return dual(doubled, target)(x.float()).bfloat16()


CASTS = {
    "none in float32": lambda y: y.float(),
    "none in float64": lambda y: y.double(),
    "to the other's dtype": lambda y: y.type_as(drawn(4, dtype=torch.float64, requires_grad=False)),
}


@pytest.mark.parametrize("cast", CASTS)
@each(doubled_rounded, slope_wrong)
@once
def test_gradient_before_a_cast_that_may_do_nothing(target, cast):
    return CASTS[cast](dual(doubled, target)(drawn(4, 8))).sigmoid()


def alias(x):
    return x.detach()


def alias_wrong(x):
    return x.detach() * 1.5


@each(alias, alias_wrong)
@once
def test_view_beside_a_gradient(target):
    y = drawn(4, 8).softmax(-1)
    return y * dual(alias, target)(y)


def both(x):
    return x * 3, (x * 3).bfloat16()


def both_rounded(x):
    return both(rounded(x))


def both_wrong(x):
    return x * 3.003, (x * 3).bfloat16()


@each(both_rounded, both_wrong)
@once
def test_result_beside_a_cast(target):
    return dual(both, target)(drawn(4, 8, low=0.5))


# Half precision.


def softmax(x):
    return x.softmax(-1)


def softmax_wrong(x):
    y = x.softmax(-1)
    return y + (y - y.detach()) * 0.25


@each(softmax, softmax_wrong)
@autotest(n=25)
def test_attention_in_bfloat16(target):
    length = random(2, 8)
    q, k, v = (random_tensor(shape=(2, length, 8), dtype=torch.bfloat16) for _ in range(3))
    future = torch.ones(length, length, dtype=torch.bool).triu(1)
    return dual(softmax, target)((q @ k.transpose(1, 2) / 8**0.5).masked_fill(future, -math.inf)) @ v


# Objects that keep a state cannot be called again, and are weighed all the same.


class Balance:
    def __init__(self):
        self.sum = 0

    def add(self, x):
        self.sum = self.sum + x.sum()
        return self.sum * 1


class Balance_wrong(Balance):
    def add(self, x):
        return super().add(x) + 100


@each(Balance, Balance_wrong)
@once
def test_cancellation_in_a_state(target):
    balance = dual(Balance, target)()
    for _ in range(2):
        balance.add(given([1e6, 0.01, -1e6, 0.02], sbp.split(0)))
