import math

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import autotest
from autotest import constant, nothing, oneof, random, random_dtype, random_or_nothing
from autotest._core.world import world
from autotest._draw.choices import Choices, Kind, Recipe, drawing_from
from autotest._draw.generators import NOTHING, draw_integer, draw_size
from autotest._draw.terms import partial_terms
from autotest._draw.values import draw_values
from autotest._proxy.tensors.arguments import resolved
from autotest.placement import split_class


def values(make, cases=200):
    found = []
    for attempt in range(cases):
        with drawing_from(Choices("seed", Recipe(attempt))):
            found.append(make().value())
    return found


def test_high_is_exclusive():
    assert set(values(lambda: random(-2, 3))) == {-2, -1, 0, 1, 2}
    assert all(0 <= each < 1 and type(each) is float for each in values(lambda: random(0, 1).to(float)))


def test_arithmetic_and_alternatives():
    assert set(values(lambda: random(1, 3) * 8 - 1)) == {7, 15}
    assert set(values(lambda: constant("a") | nothing())) == {"a", NOTHING}
    assert set(values(lambda: random_or_nothing(1, 2))) == {1, NOTHING}
    assert set(values(lambda: oneof(1, 2, possibility=0))) == {2}
    assert set(values(lambda: random_dtype(["float", torch.int8]))) == {
        torch.float32,
        torch.float64,
        torch.int8,
    }
    assert set(values(lambda: random(1, 2).to(int | tuple[int, int]))) == {1, (1, 1)}


def test_a_generator_keeps_its_value_within_a_case_only():
    size = random(0, 10**6)
    assert set(values(lambda: size - size)) == {0}
    assert len(set(values(lambda: size))) > 100


def test_nothing_leaves_an_argument_out():
    def function(a, b=1, c=2): ...

    assert resolved(function, (0, nothing(), constant(5)), {}) == ((0,), {"c": 5})
    with pytest.raises(ValueError, match="by keyword"):
        resolved(torch.sum, (0, nothing(), True), {})


@given(st.integers(-20, 20), st.integers(1, 20))
def test_choices_cover_a_range_from_the_simplest_outwards(low, count):
    drawn = [
        draw_integer(Choices("", Recipe(0, {"n": choice})), low, low + count, "n", Kind.ARGUMENT)
        for choice in range(count)
    ]
    assert sorted(drawn) == list(range(low, low + count))
    assert [abs(each) for each in drawn] == sorted(map(abs, drawn))


DTYPES = st.sampled_from(
    [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.int64]
)


@given(DTYPES, st.floats(-100, 100), st.floats(-100, 100), st.integers(0, 99))
def test_values_lie_in_their_range(dtype, low, high, attempt):
    assume(high - low > 1)
    tensor = draw_values(Choices("", Recipe(attempt)), "x", (4, 5), dtype, low, high).double()
    assert low <= tensor.min() and tensor.max() < high


def test_values_have_ties_zeros_bounds_and_odd_strides():
    drawn = [
        draw_values(Choices("", Recipe(at)), "x", (4, 5), torch.float32, -3, 5, at % 2 == 0)
        for at in range(40)
    ]
    assert {0, -3, math.inf, -math.inf} <= set(torch.stack(drawn).flatten().tolist())
    assert any(each.isnan().any() for each in drawn) and not any(each.isnan().any() for each in drawn[1::2])
    assert any((each == each.max()).sum() > 1 for each in drawn)
    assert {each.is_contiguous() for each in drawn} == {True, False}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: random(3, 3), "low=3, high=3"),
        (lambda: random("a", 3), "low must be a finite number.*'a'"),
        (lambda: random().to(str), "cannot draw"),
        (lambda: oneof(), "at least one"),
        (lambda: random_dtype(["flaot"]), "'flaot'"),
        (lambda: autotest.autotest(n=0), "n=0"),
        (lambda: autotest.autotest(rtol=-1), "rtol=-1"),
        (lambda: autotest.autotest(atoll=1), "unknown option atoll=1; did you mean atol"),
        (lambda: autotest.autotest(target="nope"), "unknown target 'nope'"),
        (lambda: autotest.autotest(20), "by keyword, got 20"),
        (lambda: autotest.sbp.split("0"), "dim must be an integer, got '0'"),
        (lambda: autotest.random_tensor(), "only in the body"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("ranks", [2, 3, 4, 8, 16, 64])
def test_default_sizes_meet_every_kind_of_shard_on_any_number_of_ranks(monkeypatch, ranks):
    monkeypatch.setattr(world, "size", ranks)
    sizes = (draw_size(Choices("seed", Recipe(attempt)), 8, "size") for attempt in range(4))
    assert {split_class(each, ranks) for each in sizes} == {"even", "uneven", "empty"}


@pytest.mark.parametrize(
    ("reduction", "dtype"),
    [("sum", torch.float32), ("sum", torch.bfloat16), ("sum", torch.int64), ("avg", torch.float32)],
)
def test_terms_stay_real_on_64_ranks(reduction, dtype):
    value = (torch.arange(-8, 8) * 1.25).to(dtype)
    terms = torch.stack(partial_terms(value, reduction, 64, np.random.default_rng(0)))
    total = terms.double().sum(0) / (64 if reduction == "avg" else 1)
    assert torch.equal(total, value.double())
    assert (terms != 0).flatten(1).any(1).all() and (terms != value).flatten(1).any(1).all()
