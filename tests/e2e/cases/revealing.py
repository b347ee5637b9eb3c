"""Faults that only some values or a close look reveal, each a target named `*_wrong` beside a sound one."""

import math

import pytest
import torch as plain
from call_tools import EVERYONE, doubled, each, once, rows
from torch.distributed.tensor import DTensor

from autotest import autotest, dual, random_tensor, sbp, torch

F = plain.nn.functional


def given(values, layout=sbp.broadcast, **options):
    return torch.tensor(values, requires_grad=True, **options).to_global(EVERYONE, layout)


# Large and tiny values.


def softplus(x):
    return F.softplus(x)


def softplus_stable(x):
    return plain.logaddexp(x, plain.zeros_like(x))


def overflow_wrong(x):
    return x.exp().log1p()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@each(softplus_stable, overflow_wrong)
@autotest(n=10)
def test_large_values(target, dtype):
    dual(softplus, target)(random_tensor(shape=(4, 4), dtype=dtype))


def unit(x):
    return x / x.abs().clamp(min=1e-12)


def floor_wrong(x):
    return x / x.abs().clamp(min=1e-4)


@each(unit, floor_wrong)
@autotest(n=10)
def test_tiny_values(target):
    dual(unit, target)(random_tensor(shape=(4, 4)))


def squares(x):
    return (x * x.abs()).sum(0)


def lost_column_wrong(x):
    return squares(x).where(x.abs().amax(0) < 100, 0)


@each(squares, lost_column_wrong)
@autotest(n=10)
def test_a_reference_that_overflows(target):
    return dual(squares, target)(
        random_tensor(shape=(4, 4), dtype=torch.float16).to_global(EVERYONE, sbp.split(0))
    )


def causal(x):
    return x.masked_fill(plain.ones(4, 4, dtype=plain.bool).triu(1), -math.inf).softmax(-1)


def without_the_maximum_wrong(x):
    weights = x.exp() * plain.ones(4, 4).tril()
    return weights / weights.sum(-1, keepdim=True)


@each(causal, without_the_maximum_wrong)
@autotest(n=10)
def test_a_mask_is_no_overflow(target):
    dual(causal, target)(random_tensor(shape=(4, 4)).to_global(EVERYONE, sbp.split(0)))


def by_exp(x):
    return x / (1 + (-x).exp())


def steep_side_wrong(x):
    return x.where(x > 20, x * x.exp() / (1 + x.exp()))


@each(by_exp, steep_side_wrong)
@autotest(n=10)
def test_nan_for_a_slope(target):
    return dual(silu, target)(random_tensor(shape=(4, 4)))


@once
def test_nan_for_a_slope_in_a_named_range_wrong():
    return dual(silu, by_exp)(random_tensor(shape=(4, 4), low=-300, high=-200))


# A formula that cancels.


def gelu(x):
    return F.gelu(x)


def by_erf(x):
    return x * 0.5 * (1 + plain.erf(x / 2**0.5))


def by_erf_on_shards(x):
    return DTensor.from_local(by_erf(x.to_local()), x.device_mesh, x.placements)


def offset_wrong(x):
    return by_erf(x) - 1e-6 * (x < -4)


def tail_on_a_rank_wrong(x):
    local = by_erf(x.to_local())
    local = local - 1e-6 * (local.abs() < 1e-4) * x.device_mesh.get_coordinate()[0]
    return DTensor.from_local(local, x.device_mesh, x.placements)


def tail_slope_wrong(x):
    return by_erf(x) + 2e-6 * (x - x.detach()) * (x < -4)


TAIL = [-6 + step / 8 for step in range(16)] + [1.0, 3.0]


@each(by_erf, by_erf_on_shards, offset_wrong, tail_on_a_rank_wrong, tail_slope_wrong)
@once
def test_another_formula(target):
    return dual(gelu, target)(given(TAIL[::-1], sbp.split(0)) * 1)


def silu(x):
    return F.silu(x)


def by_tanh(x):
    return x * plain.full(x.shape, 0.5) * (1 + (x / 2).tanh())


def cast_wrong(x):
    return silu(x).where(x > -8, silu(x).bfloat16().float())


@each(by_tanh, cast_wrong)
@once
def test_another_formula_for_a_precise_reference(target):
    return dual(silu, target)(given([-9.0, -11.5, -13.0, -20.0], sbp.split(0)))


class ByTanh(plain.nn.Module):
    def forward(self, x):
        return by_tanh(x)


class Offset_wrong(plain.nn.Module):
    def forward(self, x):
        return by_tanh(x) + 3e-6


@each(ByTanh, Offset_wrong)
@once
def test_another_formula_in_a_module(target):
    return dual(plain.nn.SiLU(), target())(given([-9.0, -11.5, -13.0, -20.0], sbp.split(0)))


def log1p(x):
    return x.log1p()


def all_digits_lost_wrong(x):
    return (1 + x).log()


@each(log1p, all_digits_lost_wrong)
@once
def test_a_formula_that_loses_the_largest_result(target):
    return dual(log1p, target)(given([1e-6, 3e-7]))


# A backward pass that writes to its incoming gradient.


class Doubling(plain.autograd.Function):
    @staticmethod
    def forward(ctx, x, backward):
        ctx.backward = backward
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return ctx.backward(gradient), None


def on_a_copy(x):
    return Doubling.apply(x, lambda gradient: gradient.clone().mul_(2))


def in_place_wrong(x):
    return Doubling.apply(x, lambda gradient: gradient.mul_(2))


def on_the_shard_wrong(x):
    local = Doubling.apply(x.to_local(), lambda gradient: gradient.data.mul_(2))
    return DTensor.from_local(local, x.device_mesh, x.placements)


@each(on_a_copy, in_place_wrong)
@once
def test_incoming_gradient_of_the_last_step(target):
    return dual(doubled, target)(rows())


@each(on_a_copy, in_place_wrong, on_the_shard_wrong)
@once
def test_incoming_gradient_of_an_earlier_step(target):
    return (dual(doubled, target)(rows()) + 1) * rows()


# A gradient in another dtype than its leaf's.


class Scaling(plain.autograd.Function):
    @staticmethod
    def forward(ctx, weight, dtype):
        ctx.dtype = dtype
        return weight.float() * 1.1

    @staticmethod
    def backward(ctx, gradient):
        return (gradient * 1.1).to(ctx.dtype).float(), None


def scaled(weight):
    return Scaling.apply(weight, plain.float32)


def through_bfloat16_wrong(weight):
    return Scaling.apply(weight, plain.bfloat16)


def constant():
    return given([1.0, 2.0, 3.0, 4.0], sbp.split(0), dtype=torch.bfloat16)


def drawn():
    return rows(dtype=torch.bfloat16)


@pytest.mark.parametrize("leaf", [constant, drawn])
@pytest.mark.parametrize("steps", [1, 2])
@each(scaled, through_bfloat16_wrong)
@once
def test_grad_dtype(target, leaf, steps):
    weight = leaf()
    weight.grad_dtype = torch.float32
    result = dual(scaled, target)(weight)
    return result if steps == 1 else result * rows()


@each(scaled, through_bfloat16_wrong)
@once
def test_grad_dtype_of_a_plain_parameter(target):
    weight = plain.nn.Parameter(plain.ones(4, dtype=plain.bfloat16))
    weight.grad_dtype = plain.float32
    return dual(scaled, target)(weight)


@each(scaled, through_bfloat16_wrong)
@once
def test_grad_dtype_before_the_layout(target):
    weight = random_tensor(shape=(4,), dtype=torch.bfloat16)
    weight.grad_dtype = torch.float32
    return dual(scaled, target)(weight.to_global(EVERYONE, sbp.split(0)))


# A factorisation that fails.

FAILING, FINE = [[0.0, -1.0], [-2.0, 1.0]], [[2.0, 0.5], [0.5, 1.0]]


@pytest.mark.parametrize("matrices", [FAILING, [FAILING, FINE]], ids=["one", "batch"])
@once
def test_failed_cholesky(matrices):
    return torch.linalg.cholesky_ex(given(matrices))


@pytest.mark.parametrize("shape", [(2,), (2, 2), (2, 2, 3), (2, 3)], ids=str)
@once
def test_failed_solve(shape):
    singular = given([[[1.0, 2.0], [2.0, 4.0]], FINE])
    right = random_tensor(shape=shape).to_global(EVERYONE, sbp.broadcast)
    return (
        torch.linalg.solve_ex(singular, right),
        torch.linalg.inv_ex(singular),
        torch.linalg.lu_factor_ex(singular),
    )
