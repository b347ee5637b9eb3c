"""Tests that leave something uncompared, targets that decline or fail, and the sound twin of each."""

import contextlib

import torch as plain
import torch.distributed as dist
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.experimental import register_sharding

from autotest import all_placement, autotest, dual, globaltest, random_tensor, sbp, torch


def tensor(layout=None, **options):
    return random_tensor(shape=(4,), **options).to_global(all_placement()[0], layout or sbp.split(0))


def double(x):
    return x * 2


class ForwardOnly(plain.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


# Backward


@autotest(n=2, auto_backward=True)
def test_gradient_compared():
    return tensor().sin()


@autotest(n=2, auto_backward=True)
def test_own_backward():
    tensor().sin().sum().backward()


@autotest(n=2, auto_backward=True)
def test_backward_inside_a_dual_call():
    dual(lambda x: x.sin().sum().backward())(tensor())


@autotest(n=2, auto_backward=False)
def test_forward_only():
    return tensor().sin()


@autotest(n=2)
def test_inputs_need_no_gradient():
    return tensor(requires_grad=False).sin()


@autotest(n=2)
def test_drawn_tensor():
    return tensor()


@autotest(n=2)
def test_detached_on_the_way():
    x = tensor()
    return x.sin().detach() * x.cos()


@autotest(n=2)
def test_reference_backward_raises():
    y = tensor().exp()
    y += 1
    return y


@autotest(n=2)
def test_returns_nothing():
    tensor().sin()


@autotest(n=2)
def test_returns_a_number():
    return tensor().sin().numel()


@autotest(n=2)
def test_returns_detached():
    return tensor().sin().detach()


@autotest(n=2)
def test_backward_declined():
    return dual(double, ForwardOnly.apply)(tensor())


@autotest(n=2, auto_backward=True)
def test_required_and_declined():
    return dual(double, ForwardOnly.apply)(tensor())


@autotest(n=1, auto_backward=True)
def test_required_and_nothing_returned():
    tensor().sin()


@autotest(n=1, auto_backward=True)
def test_required_and_reference_raises():
    y = tensor().exp()
    y += 1
    return y


@autotest(n=1, auto_backward=True)
def helper_with_gradient():
    return tensor().sin()


@autotest(n=1, auto_backward=True)
def helper_without_gradient():
    return dual(double, ForwardOnly.apply)(tensor())


@globaltest
def test_required_of_each_helper():
    helper_with_gradient()
    helper_without_gradient()


# Errors of the reference that the body catches


@autotest(n=1)
def test_caught():
    x = tensor()
    try:
        return x.view(7)
    except RuntimeError:
        return x


@autotest(n=1)
def test_caught_after_making_arguments():
    x = tensor()
    try:
        return x.flip(0) @ torch.ones(7)
    except RuntimeError:
        return x


@globaltest
def test_caught_in_a_global_test():
    with contextlib.suppress(RuntimeError):
        tensor().view(7)


@autotest(n=1)
def test_caught_beside_a_compared_call():
    y = tensor().sin()
    try:
        return y.view(7)
    except RuntimeError:
        return y


# Refusals, and errors that read like one


def against(target, name=None, x=None, reference=double):
    @autotest(n=1, auto_backward=False, target=name)
    def test():
        return dual(reference, target)(tensor(**(x or {})))

    return test


def raising(error, cause=None):
    def target(x):
        raise error from cause

    return target


def gathered(x):
    return x.redistribute(placements=[Replicate()])


def reduce_shorts(x):
    dist.all_reduce(x.to_local().to(plain.int16))


@plain.library.custom_op("gaps::without_rule", mutates_args=())
def without_rule(x: plain.Tensor) -> plain.Tensor:
    return x * 2


@plain.library.custom_op("gaps::casting_in_its_rule", mutates_args=())
def casting_in_its_rule(x: plain.Tensor) -> plain.Tensor:
    return x * 2


without_rule.register_fake(plain.empty_like)
casting_in_its_rule.register_fake(plain.empty_like)
register_sharding(plain.ops.gaps.casting_in_its_rule.default)(lambda x: plain.arange(2).softmax(0))
INTEGERS = {"dtype": int}

test_declined_by_the_user = against(raising(NotImplementedError("only for matrices")))
test_declined_for_want_of_a_rule = against(without_rule)
test_declined_by_a_rule = against(lambda x: x.unbind(0))
test_declined_by_gloo = against(gathered, x={"dtype": plain.int16}, reference=plain.clone)
test_declined_by_the_device = against(lambda x: x.softmax(0), "torch", INTEGERS)
test_error_of_another_dtype = against(lambda x: x.long().softmax(0))
test_error_of_another_dtype_on_a_device = against(lambda x: x.long().softmax(0), "torch")
test_error_of_a_kernel_that_the_reference_did_not_need = against(lambda x: x.softmax(0), x=INTEGERS)
test_error_of_another_backend = against(lambda x: x.to_sparse().cumsum(0), "torch")
test_error_of_a_kernel_under_a_rule = against(casting_in_its_rule)
test_error_of_gloo_for_another_dtype = against(reduce_shorts)
test_error_with_the_words_of_a_refusal = against(raising(RuntimeError("the cache requires redistribution")))
test_error_with_the_words_in_a_key = against(lambda x: {}["Invalid scalar type"], x={"dtype": plain.int16})
test_error_with_a_refusal_as_its_cause = against(raising(ValueError("bad plan"), NotImplementedError()))
