"""Calls that change the containers, objects and modules that they are given."""

import collections
import types

import numpy as np
import pytest
import torch as plain
from call_tools import LAST, Record, Slotted, each, once, rounded, rows, steep

from autotest import autotest, dual, random, sbp, torch


def momentum(g, state):
    state["m"] = 0.9 * state["m"] + g
    state["step"] += 1
    state["norms"].append(g.detach().abs().sum().item() if type(g) is plain.Tensor else total(g))
    state.pop("fresh", None)


def total(x):
    return x.detach().abs().full_tensor().sum().item()


def momentum_rounded(g, state):
    momentum(rounded(g), state)


def tensor_wrong(g, state):
    momentum(g, state)
    state["m"] = state["m"] * 1.001


def number_wrong(g, state):
    momentum(g, state)
    state["step"] += 1


def appended_wrong(g, state):
    momentum(g, state)
    state["norms"].append(0.0)


def untouched_wrong(g, state):
    momentum(g, state)
    state["lr"] *= 0.999


def string_wrong(g, state):
    momentum(g, state)
    state["mode"] = "eval"


def added_wrong(g, state):
    momentum(g, state)
    state["more"] = 1


def replaced_wrong(g, state):
    momentum(g, state)
    state["v"] = state["v"] * 2


def replaced_alike(g, state):
    momentum(g, state)
    state["v"] = state["v"] * 1


def gradient_wrong(g, state):
    momentum(g, state)
    state["m"] = steep(state["m"])


STATES = [momentum_rounded, replaced_alike, tensor_wrong, number_wrong, appended_wrong, untouched_wrong]


@each(*STATES, string_wrong, added_wrong, replaced_wrong, gradient_wrong)
@once
def test_dict(target):
    norms = []
    state = {"m": rows(), "v": rows(), "step": 0, "lr": 0.1, "mode": "train", "norms": norms, "fresh": True}
    before, g = state["m"], rows()
    dual(momentum, target)(g, state)
    assert state["step"] == 1 and "fresh" not in state and state["norms"] is norms and len(norms) == 1
    assert plain.equal(state["m"].reference, 0.9 * before.reference + g.reference)
    return state["m"].sin()


@each(replaced_alike, replaced_wrong)
@once
def test_dict_on_other_ranks(target):
    state = {"m": rows(LAST), "v": rows(LAST), "step": 0, "norms": []}
    dual(momentum, target)(rows(LAST), state=state)


class Plain:
    def __init__(self, mean):
        self.mean, self.count, self.lock = mean, 0, None


def namespace(mean):
    return types.SimpleNamespace(mean=mean, count=0)


def update(x, holder):
    holder.mean, holder.count = (holder.mean + x) / 2, holder.count + 1


def update_rounded(x, holder):
    update(rounded(x), holder)


def update_wrong(x, holder):
    update(x * 1.001, holder)


@pytest.mark.parametrize("kind", [Record, Plain, Slotted, namespace], ids=lambda kind: kind.__name__)
@each(update_rounded, update_wrong)
@once
def test_object(kind, target):
    holder = kind(rows())
    dual(update, target)(rows(), holder)
    dual(update)(rows(), holder)
    assert holder.count == 2
    return holder


def collect(x, window, counts, seen, array):
    window.append(x * 2)
    counts["calls"] += 1
    seen.add("x")
    array += 1


def window_wrong(x, *rest):
    collect(x + 1, *rest)


def counts_wrong(x, window, counts, *rest):
    collect(x, window, counts, *rest)
    counts["calls"] += 1


def set_wrong(x, window, counts, seen, array):
    collect(x, window, counts, set(), array)


def array_wrong(x, window, counts, seen, array):
    collect(x, window, counts, seen, array.copy())


@each(collect, window_wrong, counts_wrong, set_wrong, array_wrong)
@once
def test_other_containers(target):
    window, counts = collections.deque([rows()], maxlen=1), collections.defaultdict(int)
    seen, array = set(), np.zeros(2)
    dual(collect, target)(rows(), window, counts, seen, array)
    assert (len(window), counts, seen, array.tolist()) == (1, {"calls": 1}, {"x"}, [1, 1])
    return window


def through(x, first, second):
    assert first is second and first[0] is first
    first.append(x * 2)
    return second


def through_wrong(x, first, second):
    return through(x * 2, first, second)


@each(through, through_wrong)
@once
def test_identity_and_cycles(target):
    cycle = []
    cycle.append(cycle)
    assert dual(through, target)(rows(), cycle, cycle) is cycle and cycle[0] is cycle
    return cycle


def by_tensor(p, state):
    for table, key in zip(state, (p, id(p)), strict=True):
        table[key] = table.get(key, 0) + p.detach()


def by_tensor_rounded(p, state):
    for table, key in zip(state, (p, id(p)), strict=True):
        table[key] = table.get(key, 0) + rounded(p.detach())


@once
def test_tensors_and_ids_as_keys():
    p, state = rows(), ({}, {})
    for _ in range(2):
        dual(by_tensor, by_tensor_rounded)(p, state)
    assert len(state[1]) == 1 and plain.equal(state[0][p].reference, 2 * p.reference)


FIXTURE = {"calls": 0}


@autotest(n=2)
def test_each_case_starts_alike():
    dual(lambda x, state: state.update(calls=state["calls"] + 1))(rows(), FIXTURE)
    assert FIXTURE == {"calls": 1}


class Mode:
    pass


FAST = Mode()


@once
def test_constants_generators_and_draws_within_arguments():
    def call(x, mode, options, rng):
        assert mode is FAST and type(options["by"]) is int
        options["calls"] = 1
        return torch.nn.functional.dropout(x, 0.5) * options["by"] * rng.random()

    options, rng = {"by": random(1, 4)}, np.random.default_rng(0)
    dual(call)(rows().to_global(sbp=sbp.broadcast), FAST, options, rng)
    assert options["calls"] == 1 and rng.random() == np.random.default_rng(0).random(2)[1]


class Caching(plain.nn.Module):
    scale = 2

    def __init__(self):
        super().__init__()
        self.history, self.calls = [], 0

    def forward(self, x):
        self.calls += 1
        self.history.append(x * self.scale)
        return sum(self.history[:-1], x)


class Caching_wrong(Caching):
    scale = 3


@each(Caching, Caching_wrong)
@once
def test_module_attributes(target):
    module = dual(Caching, target)()
    module(rows())
    assert module.calls == len(module.history) == 1
    return module.history[0].exp(), dual(Caching)()(rows()) if target is Caching_wrong else module(rows())
