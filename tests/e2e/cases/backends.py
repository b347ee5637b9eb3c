"""Compile backends with planted faults, and faithful ones."""

import operator
import os
import time

import torch as plain
import torch.distributed as dist
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from autotest import autotest, dual, oneof, random, random_tensor, sbp, torch

aten = plain.ops.aten


def swapping(old, new, only_with=None):
    def compiler(graph, examples):
        ops = [node.target for node in graph.graph.nodes]
        for node in graph.graph.nodes:
            if node.target == old and only_with in (None, *ops):
                node.target = new
        graph.recompile()
        return make_boxed_func(graph)

    return compiler


def through(forward=None, backward=None):
    unchanged = swapping(None, None)
    return aot_autograd(fw_compiler=forward or unchanged, bw_compiler=backward or unchanged)


def faithful(graph, examples):
    return through()(graph, examples)


def wrong_forward(graph, examples):
    return through(swapping(aten.exp.default, aten.exp2.default))(graph, examples)


def wrong_backward(graph, examples):
    return through(backward=swapping(aten.cos.default, aten.sin.default))(graph, examples)


def wrong_fusion(graph, examples):
    return through(swapping(aten.exp.default, aten.exp2.default, only_with=aten.sin.default))(graph, examples)


def wrong_dropout(graph, examples):
    for node in graph.graph.nodes:
        if node.target is plain.nn.functional.dropout:
            node.target = more_dropout
    graph.recompile()
    return graph


def more_dropout(x, *args, **kwargs):
    return plain.nn.functional.dropout(x, 0.75)


def keeps_float32(graph, examples):
    """As a fused kernel does."""

    def run(*inputs):
        results = graph(*(each.float() for each in inputs))
        return [each.bfloat16() if each.is_floating_point() else each for each in results]

    return run


def sort_from_the_end(x):
    values, flipped = x.flip(-1).sort()
    return values, x.shape[-1] - 1 - flipped


def other_ties(graph, examples):
    for node in graph.graph.nodes:
        if node.target == "sort":
            node.op, node.target = "call_function", sort_from_the_end
    graph.recompile()
    return graph


def raising(graph, examples):
    raise RuntimeError("no kernel today")


def declining(graph, examples):
    raise NotImplementedError("not yet")


def crashing(graph, examples):
    if dist.get_rank() == 1:
        os._exit(3)
    return graph


def slow(graph, examples):
    time.sleep(5 * dist.get_rank())
    return graph


def chain():
    x = random_tensor(2, random(1, 6), 3)
    return (x.sin() * 2).exp()


def breaks(x):
    plain._dynamo.graph_break()
    return x + 1


@autotest(n=3, check_graph=True)
def test_aot_eager():
    x = random_tensor(2, random(1, 6), 3)
    y = torch.nn.Linear(3, 2)(x.mul_(2)).to_global().relu()
    return y.sum(1), y.shape[0], x.to_global(sbp=sbp.broadcast)[0, 0].item()


@autotest(n=1, check_graph=faithful)
def test_faithful():
    return chain()


@autotest(n=1, check_graph=wrong_forward)
def test_wrong_forward():
    return chain()


@autotest(n=1, check_graph=wrong_backward)
def test_wrong_backward():
    return chain()


@autotest(n=1, check_graph=wrong_fusion, target="torch", auto_backward=False)
def test_wrong_fusion():
    return chain()


@autotest(n=1, check_graph=wrong_dropout, target="torch")
def test_wrong_dropout():
    return torch.nn.functional.dropout(random_tensor(1, 8, low=1), 0.5)


@autotest(n=1, check_graph=faithful, target="torch")
def test_dropout():
    return torch.nn.functional.dropout(random_tensor(1, 8).exp(), 0.5) * 2


@autotest(n=2, check_graph=keeps_float32, target="torch")
def test_float32_intermediates():
    x, y = (random_tensor(2, 16, 16, dtype=torch.bfloat16) for _ in range(2))
    z = x * y * 37
    return z.floor(), z > 3, (x + 100) - 100, x + 100 > 100


@autotest(n=1, check_graph=other_ties, target="torch")
def test_other_ties():
    x = random_tensor(2, 4, 6)
    values, indices = (x + (x.round() - x).detach()).sort()
    return values * 2, operator.add(indices, 1)


@autotest(n=1, check_graph=raising, target="torch")
def test_raising():
    return random_tensor(1).exp()


@autotest(n=1, check_graph=crashing, target="torch")
def test_crashing():
    return random_tensor(1).exp()


@autotest(n=1, check_graph=declining, target="torch")
def test_declining():
    return chain()


@autotest(n=1, check_graph=True, target="torch")
def test_graph_break():
    return dual(breaks)(random_tensor(1))


@autotest(n=1, check_graph=True, target="torch")
def test_writes():
    x = random_tensor(2, 3, 3)
    y = x * 2
    y[0, 1:] = 5
    with torch.no_grad():
        z = y + 1
    return torch.cat([y, z], dim=0), torch.empty_like(x)


def with_an_unused_result():
    x = random_tensor(2, 4, 3)
    used, _ = x.sin(), x.cos()
    return used


@autotest(n=1, check_graph=True)
def test_unused_result():
    return with_an_unused_result()


@autotest(n=1, check_graph=True, target="torch")
def test_unused_result_of_plain_torch():
    return with_an_unused_result()


@autotest(n=1, check_graph=True, auto_backward=False)
def test_unused_result_without_backward():
    return with_an_unused_result()


@autotest(n=1, check_graph=wrong_backward)
def test_unused_result_and_a_wrong_backward():
    return with_an_unused_result()


def noting_layouts(graph, examples):
    if dist.get_rank() == 0:
        with open("layouts.txt", "a") as file:
            print(examples[0].placements, file=file)
    return graph


@autotest(n=30, check_graph=noting_layouts, auto_backward=False)
def test_layouts_of_one_class():
    return random_tensor(3, 2, 2, 2).to_global(sbp=sbp.split(oneof(0, 0, 0, 0, 1, 2))).sin()


@autotest(n=1, check_graph=slow, target="torch")
def test_slow():
    return chain()


@autotest(n=1, target="torch")
def test_left_to_the_run():
    return chain()


@autotest(n=1, check_graph=False, target="torch")
def test_never():
    return chain()
