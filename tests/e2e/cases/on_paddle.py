"""Everyday tests on Paddle, planted faults with Paddle's tensors, and calls that have no counterpart."""

import paddle
import psutil
import torch as plain

from autotest import Placement, all_placement, autotest, dual, random_tensor, sbp, torch

F = torch.nn.functional
on_paddle = autotest(n=2, target="paddle")


def even():
    return random_tensor(2, 4, 4).to_global(all_placement()[0], sbp.split(0))


def whole(*shape):
    return random_tensor(shape=shape).to_global(all_placement()[0], sbp.broadcast)


def faithful(x):
    assert isinstance(x, paddle.Tensor)
    return paddle.sin(x)


def one_percent(x):
    return paddle.sin(x) * 1.01


def wrong_slope(x):
    return paddle.sin(x) + (x - x.detach())


def writes_to_its_argument(x):
    result = paddle.sin(x.clone())
    with paddle.no_grad():
        x.scale_(2.0)
    return result


def floor_without_graph(x):
    return paddle.floor(x).detach()


def sin_without_graph(x):
    return paddle.sin(x).detach()


def for_torch(x):
    return plain.sin(x)


@autotest(n=2, target="paddle", auto_backward=False)
def test_spellings():
    x, y = even(), even()
    z = (2 * x - y / 3).transpose(0, 1).reshape(2, 8)
    z += 1
    return z[:, 1:3].sum(dim=0, keepdim=True), x.double(), (x > y).long(), x.T, x.sum().item()


@on_paddle
def test_training():
    model = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Tanh())
    for optimizer in (torch.optim.SGD(model.parameters(), 0.1, 0.9), torch.optim.Adam(model.parameters())):
        for _ in range(2):
            optimizer.zero_grad()
            F.mse_loss(model(whole(4, 4)), whole(4, 2)).backward()
            optimizer.step()


@on_paddle
def test_plain_tensors():
    x = random_tensor(2).to_global(Placement("cpu", ranks=[1]))
    return dual(plain.sin, faithful)(x * x)


@autotest(n=1, target="paddle")
def test_random_op():
    return F.dropout(whole(4, 4), 0.5)


@on_paddle
def test_no_gradient_for_zeros():
    return dual(plain.floor, floor_without_graph)(whole(3))


@on_paddle
def test_lost_gradient():
    return dual(plain.sin, sin_without_graph)(whole(3))


@on_paddle
def test_wrong_value():
    return dual(plain.sin, one_percent)(even())


@on_paddle
def test_wrong_gradient():
    x = whole(4, 4).exp()
    return (dual(plain.sin, wrong_slope)(x) * x).tanh()


@on_paddle
def test_changed_argument():
    return dual(plain.sin, writes_to_its_argument)(even())


@on_paddle
def test_no_mapping():
    return torch.special.bessel_j0(even())


@on_paddle
def test_no_argument():
    return F.embedding(torch.tensor([0, 1]), even(), padding_idx=0)


@on_paddle
def test_written_for_torch():
    return dual(for_torch)(even())


@on_paddle
def test_write_through_a_view():
    x = even()
    x[:2].zero_()
    return x


@on_paddle
def test_listens_on_loopback_only():
    x = whole(2) * 2
    worker = psutil.Process()
    for process in (worker, *worker.children()):
        assert {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"} == {
            "127.0.0.1"
        }
    return x
