"""Hermitian and positive definite inputs."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from autotest import random, random_tensor
from autotest._draw.choices import Choices, Recipe, drawing_from
from autotest._draw.terms import partial_terms
from autotest._oracle.evidence.trace import Trace
from autotest._oracle.tensors.closeness import Strictness
from autotest._proxy.tensors.running import running


def draw(*args, attempt=0, fixed=(), **options):
    choices = Choices("matrices", Recipe(attempt, dict(fixed)))
    recorder = SimpleNamespace(strictness=Strictness(), trace=Trace())
    case = SimpleNamespace(
        choices=choices, recorder=recorder, include_complex=False, new_tensor=lambda tensor, _: tensor
    )
    with drawing_from(choices), running(case):
        return random_tensor(*args, **options).detach(), choices.made


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    ("structure", "bounds", "low", "high"),
    [
        ("hermitian", {}, -2, 2),
        ("positive_definite", {}, 0.25, 2),
        ("positive_definite", {"low": 100, "high": 300}, 100, 300),
    ],
)
def test_they_have_their_structure(dtype, structure, bounds, low, high):
    repeated = set()
    for attempt in range(30):
        matrix, _ = draw(
            attempt=attempt, fixed={"tensor0.magnitude": 0}, dtype=dtype, structure=structure, **bounds
        )
        assert matrix.dtype == dtype and torch.equal(matrix, matrix.mH)
        values = torch.linalg.eigvalsh(matrix.to(torch.complex128))
        assert low <= values.min() and values.max() < high
        gaps = values.diff() / (high - low)
        if dtype is not torch.bfloat16:
            assert ((gaps < 1e-5) | (gaps > 0.06)).all()
            repeated.add(bool((gaps < 1e-5).any()))
            terms = partial_terms(matrix, "avg", 3, np.random.default_rng(attempt))
            parts = torch.view_as_real if dtype.is_complex else torch.clone
            assert torch.equal(parts(functools.reduce(torch.add, terms)) / 3, parts(matrix))
            assert not torch.equal(terms[0], terms[1])
    assert dtype is torch.bfloat16 or repeated == {False, True}


def test_a_size_that_is_left_out_follows_the_other():
    assert draw(3, 2, None, 5, structure="hermitian")[0].shape == (2, 5, 5)
    assert draw(2, random(3, 4), structure="hermitian")[0].shape == (3, 3)
    assert draw(shape=(2, 0, 0), structure="positive_definite")[0].shape == (2, 0, 0)


def test_the_simplest_choices_give_the_smallest_matrix():
    _, made = draw(structure="positive_definite")
    assert draw(structure="positive_definite", fixed=dict.fromkeys(made, 0))[0].shape == (1, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"structure": "symmetric"}, "must be 'hermitian' or 'positive_definite'"),
        ({"ndim": 1}, "at least 2 dimensions"),
        ({"shape": (2, 3)}, "last two sizes are 2 and 3"),
        ({"ndim": 2, "dim0": 4, "dim1": 3}, "last two sizes are 4 and 3"),
        ({"dtype": int}, "got dtype=torch.int64"),
        ({"nonfinite": True}, "got nonfinite=True"),
        ({"structure": "positive_definite", "low": -1}, "bound the eigenvalues"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        draw(**{"structure": "hermitian", **options})
