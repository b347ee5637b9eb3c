"""Calls that return objects, closures and iterators, and objects that keep a state."""

import collections
import functools
import itertools
import queue
import threading
import types

import pytest
import torch as plain
from call_tools import EVERYONE, LAST, Record, Slotted, each, once, rounded, rows, steep

from autotest import dual, torch


class Result:
    def __init__(self, x):
        self.inner = Slotted(x * 2)
        self.norm, self.name, self.tags = 2.0, "sum", {"a"}
        self.table = collections.UserDict(loss=x.sum())
        self.frozen = types.MappingProxyType({"k": 1})
        self.later = functools.partial(plain.add, x * 3)
        self.me, self.lock, self.token, self.text = self, threading.Lock(), id(x), repr(object())
        self.mesh = getattr(x, "device_mesh", None)


class Other:
    pass


def result(x):
    return Result(x)


def result_rounded(x):
    made = Result(rounded(x))
    made._cache = 1
    return made


def spoiled(name, change):
    def target(x):
        change(made := Result(x))
        return made

    target.__name__ = target.__qualname__ = f"{name}_wrong"
    globals()[target.__name__] = target
    return target


RESULTS = [
    spoiled("norm", lambda made: setattr(made, "norm", 3.0)),
    spoiled("slot", lambda made: setattr(made.inner, "mean", made.inner.mean + 1)),
    spoiled("slope", lambda made: setattr(made.inner, "mean", steep(made.inner.mean))),
    spoiled("name", lambda made: setattr(made, "name", "mean")),
    spoiled("tags", lambda made: made.tags.add("b")),
    spoiled("table", lambda made: made.table.update(loss=made.table["loss"] * 2)),
    spoiled("frozen", lambda made: setattr(made, "frozen", types.MappingProxyType({"k": 2}))),
    spoiled("partial", lambda made: setattr(made, "later", functools.partial(plain.add, made.inner.mean))),
    spoiled("missing", lambda made: delattr(made, "norm")),
    spoiled("extra", lambda made: setattr(made, "more", 1)),
    spoiled("type", lambda made: setattr(made, "__class__", Other)),
]


@each(result_rounded, *RESULTS)
@once
def test_result(target):
    made = dual(result, target)(rows())
    return made.inner.mean if target is result_rounded else made


def same_size(actual, expected, x):
    assert abs(actual.norm) == expected.norm, f"expected {expected.norm}, actual {actual.norm}"


@each(result, norm_wrong)  # noqa: F821
@once
def test_own_comparison(target):
    dual(result, target, compare=same_size)(rows())


def closure(x):
    y = x * 2
    return lambda: y


def closure_wrong(x):
    y = x * 3
    return lambda: y


@each(closure, closure_wrong)
@once
def test_closure(target):
    dual(closure, target)(rows())


@once
def test_deep_chain():
    def chain(x):
        node = x * 2
        for _ in range(1500):
            node = Record(node, None)
        return node

    return dual(chain)(rows())


@once
def test_other_code_is_reported():
    dual(lambda x: lambda: 2.0, lambda x: lambda: 3.0)(rows())


@once
def test_opaque_result_is_refused():
    dual(lambda x: queue.Queue())(rows())


class Average:
    def __init__(self, start):
        self.value, self.count, self._sum = start.detach().clone(), 0, start * 1

    def add(self, x):
        self.value += x.detach()
        self.count += 1
        self._sum = self._sum + x

    def total(self):
        return self._sum * 1


class OtherAverage:
    """The same to its users, with other private state."""

    def __init__(self, start):
        self.value, self.count, self._sum, self.mesh = start.detach() * 1, 0, [start], start.device_mesh

    def add(self, x):
        self.value, self.count = self.value + x.detach(), self.count + 1
        self._sum.append(x)

    def total(self):
        return sum(self._sum[1:], self._sum[0])


class Count_wrong(OtherAverage):
    def add(self, x):
        super().add(x)
        self.count += 1


class Private_wrong(Average):
    def add(self, x):
        super().add(x)
        self._sum = self._sum + 1


class Slope_wrong(OtherAverage):
    def total(self):
        return self._sum[1] + steep(self._sum[0])


@pytest.mark.parametrize("placement", [EVERYONE, LAST], ids=["all", "last"])
@each(OtherAverage, Count_wrong, Private_wrong, Slope_wrong)
@once
def test_state(target, placement):
    average = dual(Average, target)(rows(placement))
    average.add(rows(placement))
    return average.total() if target in (OtherAverage, Slope_wrong) else None


# Iterators.


def lazy(x):
    return {
        "map": map(plain.sin, [x]),
        "rest": [zip("ab", (x * k for k in (1, 2)), strict=True), {1: x * 5}.values()],
    }


def lazy_wrong(x):
    return lazy(x) | {"map": map(plain.cos, [x])}


def shorter_wrong(x):
    return lazy(x) | {"map": iter([])}


@each(lazy, lazy_wrong, shorter_wrong)
@once
def test_iterators(target):
    made = dual(lazy, target)(rows())
    assert next(made["rest"][0])[0] == "a"
    return made


def endless(x):
    return itertools.count(1)


def endless_wrong(x):
    return itertools.count(1, 2)


@each(endless, endless_wrong)
@once
def test_endless(target):
    numbers = dual(endless, target)(rows())
    assert list(itertools.islice(numbers, 1030))[-1] == 1030
    return numbers


def weighted(tensors, weights):
    return sum(x * next(weights) for x in tensors)


def weighted_wrong(tensors, weights):
    result = weighted(tensors, weights)
    next(weights)
    return result


@each(weighted, weighted_wrong)
@once
def test_iterators_as_arguments(target):
    weights = itertools.count(1) if target is weighted else iter([1, 2, 3])
    result = dual(weighted, target)(map(torch.sin, [rows(), rows()]), weights)
    assert next(weights) == 3
    return result
