"""Planted faults, each with a sound twin. The targets use DTensor as a sharding rule's author would."""

import os

import pytest
import torch as plain
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from autotest import all_placement, autotest, dual, globaltest, raises, random, random_tensor, sbp, torch

F = torch.nn.functional


def like(x, local, shape=None, placements=None):
    shape = x.shape if shape is None else plain.Size(shape)
    stride = plain.empty(shape).stride()
    return DTensor.from_local(
        local.contiguous(), x.device_mesh, placements or x.placements, shape=shape, stride=stride
    )


def settled(x):
    """With no reduction pending, so that an elementwise function may run on the shard."""
    return x.redistribute(placements=[Replicate() if each.is_partial() else each for each in x.placements])


def whole(x):
    return x.redistribute(placements=[Replicate()] * x.device_mesh.ndim)


def is_last(x):
    return dist.get_rank() == x.device_mesh.mesh.max()


def is_split(x):
    return any(each.is_shard() for each in x.placements)


def double(x):
    return x * 2


def sound(x):
    x = settled(x)
    return like(x, x.to_local() * 2)


def one_percent(x):
    return x * 2.02


def last_rank(x):
    x = settled(x)
    return like(x, x.to_local() * 2 + (is_last(x) and not any(each.is_replicate() for each in x.placements)))


def uneven_only(x):
    uneven = any(
        p.is_shard() and x.shape[p.dim] % x.device_mesh.size(at) for at, p in enumerate(x.placements)
    )
    return x * 2 + 1 if uneven else x * 2


def declared_shape(x):
    x = whole(x)
    return like(x, x.to_local() * 2, (1, *x.shape))


def local_shape(x):
    x = whole(x)
    return like(x, (x.to_local() * 2)[None])


def wrong_dtype(x):
    return (x * 2).double()


def drifting_replica(x):
    x = whole(x)
    return like(x, x.to_local() * 2 + is_last(x) * 1e-6)


def changes_its_input(x):
    result = x * 2
    x.detach().to_local().add_(1)
    return result


def raising(x):
    raise RuntimeError("planted on every rank")


def declining(x):
    if is_split(x):
        raise NotImplementedError("no rule for split tensors")
    return x * 2


def detaching(x):
    return (x * 2).detach()


class Scaled(plain.autograd.Function):
    @staticmethod
    def forward(ctx, x, rule):
        ctx.rule = rule
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return ctx.rule(gradient), None


def wrong_gradient(x):
    return Scaled.apply(x, lambda gradient: gradient * 2.02)


def right_for_ones(x):
    return Scaled.apply(x, lambda gradient: plain.full_like(gradient, 2))


def right_gradient(x):
    return Scaled.apply(x, lambda gradient: gradient * 2)


def raising_backward(x):
    return Scaled.apply(x, raising)


TARGETS = [
    *(sound, one_percent, last_rank, uneven_only, declared_shape, local_shape, wrong_dtype, drifting_replica),
    *(changes_its_input, raising, declining, detaching, wrong_gradient, right_for_ones, right_gradient),
]


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.__name__)
@autotest(n=13)
def test_double(target):
    return dual(double, target)(random_tensor(random(1, 3)))


@pytest.mark.parametrize("target", [sound, one_percent], ids=lambda target: target.__name__)
@autotest(n=6)
def test_cancelled(target):
    y = dual(double, target)(random_tensor(2).sin())
    return (y - y).cos()


@pytest.mark.parametrize(
    "target", [right_gradient, wrong_gradient, raising_backward], ids=lambda f: f.__name__
)
@autotest(n=6)
def test_gradient_in_a_chain(target):
    x = random_tensor(2).tanh()
    return (x.cos() * dual(double, target)(x) + x.sin()).exp()


@autotest(n=6)
def test_tiny_values():
    return dual(double, one_percent)(random_tensor(2, low=1e-12, high=2e-12))


@autotest(n=6, rtol=0.02)
def test_within_the_given_tolerance():
    return dual(double, one_percent)(random_tensor(2, low=1, high=2))


def one_rounding_off(x):
    return (whole(x) * 2) * (1 + 2**-23)


@autotest(n=6, rtol=0, atol=0)
def test_beyond_the_given_tolerance():
    return dual(double, one_rounding_off)(random_tensor(2, low=1, high=2))


@autotest(n=6)
def test_rounding_alone():
    return dual(double, one_rounding_off)(random_tensor(2, low=1, high=2))


@autotest(n=6, check_dtype=False)
def test_dtype_unchecked():
    return dual(double, wrong_dtype)(random_tensor(2))


class Counting(plain.nn.Module):
    step = 1

    def __init__(self, size):
        super().__init__()
        self.weight = plain.nn.Parameter(plain.randn(size))
        self.register_buffer("calls", plain.zeros(()))

    def forward(self, x):
        self.calls = self.calls + self.step
        return x * self.weight


class Miscounting(Counting):
    step = 2


class Stubborn(Counting):
    def forward(self, x):
        self.calls += 1
        return x * self.weight.detach()


@pytest.mark.parametrize("target", [Counting, Miscounting, Stubborn], ids=lambda kind: kind.__name__)
@autotest(n=4)
def test_module(target):
    size = random(1, 6)
    return dual(Counting, target)(size)(random_tensor(1, size))


def sound_draw(p, distort=plain.clone):
    """Every rank draws for the whole tensor from the same seed, and keeps its part.

    It needs no collective, which would be most of the time of thousands of draws.
    """
    p = settled(p)
    uniform = distribute_tensor(plain.rand(p.shape), p.device_mesh, p.placements, src_data_rank=None)
    return like(p, (uniform.to_local() < distort(p.to_local())).to(p.dtype))


def biased(p):
    return sound_draw(p, lambda chances: chances**1.4)


def flipped(p):
    return 1 - sound_draw(p)


def beyond_support(p):
    return sound_draw(p) * 2


def inexact_ends(p):
    return sound_draw(p, lambda chances: chances.clamp(0.05, 0.95))


def same_shards(p):
    p = settled(p)
    return like(p, plain.bernoulli(p.to_local()))


def own_seed_for_each_rank(p):
    plain.manual_seed(plain.initial_seed() + dist.get_rank())
    return same_shards(whole(p))


def ignores_the_seed(p):
    seed = [int.from_bytes(os.urandom(4), "big")]
    dist.broadcast_object_list(seed)
    plain.manual_seed(seed[0])
    return sound_draw(p)


DRAWS = [
    sound_draw,
    biased,
    flipped,
    beyond_support,
    inexact_ends,
    same_shards,
    own_seed_for_each_rank,
    ignores_the_seed,
]


@pytest.mark.parametrize("target", DRAWS, ids=lambda target: target.__name__)
@autotest(n=5)
def test_bernoulli(target):
    p = random_tensor(2, random(2, 9), 6, low=-0.1, high=1.1, requires_grad=False).clamp(0, 1)
    return dual(torch.bernoulli, target)(p) * random_tensor(1, 6)


def noise(x):
    return x + plain.randn_like(x)


def sound_noise(x):
    return x + plain.randn(x.shape)


def narrow_noise(x):
    return x + 0.8 * plain.randn(x.shape)


@pytest.mark.parametrize("target", [sound_noise, narrow_noise], ids=lambda target: target.__name__)
@autotest(n=4)
def test_own_random_op(target):
    return dual(noise, target)(random_tensor(2, 6, 4))


def either_sign(actual, expected, x):
    assert plain.equal(actual.abs(), expected.abs()), f"expected {expected} up to its sign, actual {actual}"


def negated(x):
    return whole(x) * -2


@pytest.mark.parametrize("target", [negated, one_percent], ids=lambda target: target.__name__)
@autotest(n=4, auto_backward=False)
def test_own_comparison(target):
    return dual(double, target, compare=either_sign)(random_tensor(1))


def refusing(x):
    raise ValueError("never right")


@pytest.mark.parametrize("target", [refusing, sound, raising], ids=lambda target: target.__name__)
@autotest(n=4)
def test_must_raise(target):
    with raises(ValueError, match="never"):
        dual(refusing, target)(random_tensor(1))


class Noisy(plain.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = plain.nn.BatchNorm1d(3)

    def forward(self, x):
        return self.norm(F.dropout(x, 0.2))


class NoisyAndSteep(Noisy):
    def forward(self, x):
        return wrong_gradient(super().forward(x) / 2)


@pytest.mark.parametrize("target", [Noisy, NoisyAndSteep], ids=lambda kind: kind.__name__)
@autotest(n=2)
def test_random_module(target):
    return dual(Noisy, target)()(random_tensor(2, 8, 3).to_global(sbp=sbp.broadcast))


def train(x):
    double(x).sum().backward()


def train_wrongly(x):
    wrong_gradient(x).sum().backward()


@pytest.mark.parametrize("target", [train, train_wrongly], ids=lambda target: target.__name__)
@autotest(n=3)
def test_backward_within_a_call(target):
    dual(train, target)(random_tensor(1))


class Box:
    def __init__(self, held):
        self.held = held


def boxed(x):
    return Box(x * 2)


def boxed_wrongly(x):
    return Box(x * 3)


@pytest.mark.parametrize("target", [boxed, boxed_wrongly], ids=lambda target: target.__name__)
@autotest(n=3)
def test_result_in_an_object(target):
    return dual(boxed, target)(random_tensor(1))


def same(x):
    return x * 1


def off_by_one(x):
    return x + 1


@autotest(n=3)
def test_two_faults():
    return dual(double, wrong_gradient)(dual(same, off_by_one)(random_tensor(1)))


class Counter:
    def __init__(self, factor):
        self.factor, self.calls = factor, 0

    def __call__(self, x):
        self.calls += 1
        return x * self.calls * self.factor


@autotest(n=3)
def test_reference_with_state():
    return dual(Counter(1), Counter(1.5))(random_tensor(1, low=0.5))


@globaltest
def test_assertion_after_a_subset():
    for placement in all_placement():
        assert random_tensor(1).to_global(placement, sbp.broadcast).sbp
    assert dist.get_rank() != 0


@autotest(n=1)
def test_fault_after_an_error_on_a_subset():
    """Rank 0 is outside the placement, and so runs on past the error."""
    x, y = (random_tensor(1, 4).to_global(all_placement()[-1], sbp.broadcast) for _ in range(2))
    return dual(double, raising)(x), dual(same, one_percent)(y)


@globaltest
def test_body_cut_short():
    assert dual(double, declining)(random_tensor(1).to_global(sbp=sbp.split(0)) * 1).target is not None


@autotest(n=2)
def test_constant_that_differs():
    return random_tensor(1) + torch.full([1], dist.get_rank())
