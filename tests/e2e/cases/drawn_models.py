"""`check_model` in `@autotest` bodies."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from autotest import autotest, check_model, nothing, oneof, random, random_bool, random_tensor


class Masked(nn.Module):
    def __init__(self, width, bias=True):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4, bias), nn.Linear(4, width, bias)

    def forward(self, x, mask=None, scale=1.0):
        y = self.down(self.up(x).tanh()) * scale
        return y if mask is None else y * mask[..., None]


def split(model, mesh):
    parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


@autotest(n=4)
def test_right_plan():
    rows, length, width, rate = random(1, 4), random(1, 6), random(1, 5), random(0.1, 0.2)
    mask = random_tensor(2, rows, length, dtype=bool)
    check_model(
        Masked(width.value(), bool(random_bool())),
        split,
        {"x": random_tensor(3, rows, length, width), "mask": mask, "scale": oneof(nothing(), 2.0)},
        optimizer=oneof(nothing(), lambda parameters: torch.optim.SGD(parameters, rate.value())),
        steps=random(1, 3),
    )


@autotest(n=3)
def test_sequence_parallelism():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))
    plan = {
        "0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "1": SequenceParallel(),
        "2": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    check_model(model, lambda model, mesh: parallelize_module(model, mesh, plan), random_tensor(3, dim2=4))


@autotest(n=4)
def test_fault_in_the_last_layer():
    width = random(2, 9).value()
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(random(1, 5)))).requires_grad_(False)

    def plan(model, mesh):
        model[-1].register_forward_hook(lambda _, args, y: y + (len(y) > 1))

    x = random_tensor(2, random(1, 6) * 2, width, low=-1, high=1, requires_grad=False)
    check_model(model, plan, x, data_parallel="dp")


@autotest(n=2)
def test_cases_that_do_not_fit():
    def plan(model, mesh):
        model.weight.register_post_accumulate_grad_hook(lambda w: dist.all_reduce(w.grad.div_(2)))

    x = torch.randn(oneof(3, 2).value(), oneof(3, 4).value())
    check_model(nn.Linear(4, 4, bias=False), plan, x, data_parallel="dp")


@autotest(n=1)
def test_drawing_in_the_plan():
    def plan(model, mesh):
        model.unused = random(1, 9).value()
        split(model, mesh)

    check_model(Masked(2), plan, torch.randn(2, 2))
