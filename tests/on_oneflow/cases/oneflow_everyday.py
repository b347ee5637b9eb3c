"""Everyday tests on OneFlow, planted faults with OneFlow's tensors, and calls that have no counterpart."""

import torch as plain

from autotest import Placement, all_placement, autotest, dual, random, random_tensor, sbp, torch

F = torch.nn.functional
on_oneflow = autotest(n=2, target="oneflow")


def laid_out(kind, *shape):
    return random_tensor(shape=shape).to_global(all_placement()[0], kind)


def even():
    return laid_out(sbp.split(0), 4, 4)


def whole(*shape):
    return laid_out(sbp.broadcast, *shape)


def faithful(x):
    import oneflow

    assert x.is_global
    return oneflow.sin(x)


def one_percent(x):
    return x.sin() * 1.01


def wrong_slope(x):
    return x.sin() + (x - x.detach())


def sin_without_graph(x):
    return x.sin().detach()


def on_each_term(x):
    """Right if all ranks but one held zeros."""
    return x.to_local().sin().to_global(x.placement, x.sbp)


def off_on_rank_1(x):
    result = x.sin()
    result.to_local().add_(plain.distributed.get_rank())
    return result


def for_torch(x):
    return plain.sin(x)


@autotest(n=2, target="oneflow", auto_backward=False)
def test_spellings():
    x, y = even(), even()
    z = (2 * x - y / 3).transpose(0, 1).reshape(2, 8)
    z += 1
    return z[:, 1:3].sum(dim=0, keepdim=True), x.double(), (x > y).long(), x.T, x.sum().item()


@autotest(n=26, target="oneflow")
def test_drawn_layouts():
    rows, inner = random(1, 7), random(1, 7)
    return (random_tensor(2, rows, inner) * random_tensor(2, rows, inner)).tanh()


@on_oneflow
def test_training():
    model = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Tanh())
    for optimizer in (torch.optim.SGD(model.parameters(), 0.1, 0.9), torch.optim.Adam(model.parameters())):
        for _ in range(2):
            optimizer.zero_grad()
            F.mse_loss(model(even()), whole(4, 2)).backward()
            optimizer.step()


@on_oneflow
def test_one_rank():
    x = random_tensor(2).to_global(Placement("cpu", ranks=[1]))
    return dual(plain.sin, faithful)(x * x)


@on_oneflow
def test_balanced_shards():
    x = laid_out(sbp.split(0), 4, 2).exp()
    assert len(x.target.to_local()) == len(plain.arange(4).tensor_split(len(x.placement.ranks))[rank()])
    return x


def rank():
    return plain.distributed.get_rank()


@on_oneflow
def test_lost_gradient():
    return dual(plain.sin, sin_without_graph)(whole(3))


@on_oneflow
def test_wrong_value():
    return dual(plain.sin, one_percent)(even())


@on_oneflow
def test_wrong_gradient():
    x = whole(4, 4).exp()
    return (dual(plain.sin, wrong_slope)(x) * x).tanh()


@autotest(n=2, target="oneflow", auto_backward=False)
def test_terms_taken_for_values():
    return dual(plain.sin, on_each_term)(laid_out(sbp.partial_sum, 4))


@autotest(n=2, target="oneflow", auto_backward=False)
def test_wrong_replica():
    return dual(plain.sin, off_on_rank_1)(whole(4).detach())


@on_oneflow
def test_no_mapping():
    return torch.special.bessel_j0(even())


@on_oneflow
def test_written_for_torch():
    return dual(for_torch)(even())


@on_oneflow
def test_no_such_partial():
    return laid_out(sbp.partial_max, 4).sin()


@on_oneflow
def test_empty_shard():
    return laid_out(sbp.split(0), 1, 4).sin()


@on_oneflow
def test_no_kernel():
    return random_tensor(1, 4, dtype=torch.float16).sin()
