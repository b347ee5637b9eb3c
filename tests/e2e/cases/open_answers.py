"""Kernels that choose another right answer than torch, and twins that are wrong.

With MENDED set, the wrong ones are right too, so their scripts must pass.
"""

import os

import pytest
import torch as plain
from torch.distributed.tensor import DTensor, Replicate

from autotest import autotest, dual, random_tensor, sbp, torch

F = plain.nn.functional


def gathering(kernel):
    """The kernel on whole tensors, with replicated results."""

    def call(*args, **kwargs):
        mesh = args[0].device_mesh
        whole = [Replicate()] * mesh.ndim
        args = [x.redistribute(placements=whole).to_local() if isinstance(x, DTensor) else x for x in args]
        result = kernel(*args, **kwargs)
        if isinstance(result, tuple):
            return tuple(DTensor.from_local(each, mesh, whole) for each in result)
        return DTensor.from_local(result, mesh, whole)

    return call


def broken():
    return "MENDED" not in os.environ


def steep(x):
    return x + (x - x.detach()) * 0.1 * broken()


def turned(a):
    w, v = plain.linalg.eigh(a)
    return w, v * (0.6 + 0.8j if v.is_complex() else -1)


def last_of_ties(x):
    values, indices = x.flip(0).sort(dim=0, stable=True)
    return values, len(x) - 1 - indices


def first_write(x, dim, index, source):
    return x.index_copy(dim, index.flip(0), source.flip(0))


other_eigh = gathering(turned)
swapped_eigh = gathering(lambda a: (turned(a)[0], turned(a)[1].roll(int(broken()), -1)))
steep_eigh = gathering(lambda a: turned(steep(a)))
other_eigvals = gathering(lambda a: plain.linalg.eigvals(a).flip(-1))
steep_eigvals = gathering(lambda a: plain.linalg.eigvals(steep(a)).flip(-1))
other_sort = gathering(lambda x, dim: last_of_ties(x))
other_msort = gathering(lambda x: last_of_ties(x)[0])
steep_msort = gathering(lambda x: last_of_ties(steep(x))[0])
other_copy = gathering(first_write)
adding_copy = gathering(lambda x, *rest: (plain.index_add if broken() else first_write)(x * 0, *rest))
repeating = gathering(lambda x, count: plain.multinomial(x, count, broken()))


def kernels(names):
    return pytest.mark.parametrize("kernel", names.split())


def tied(*shape):
    return random_tensor(shape=shape, low=0, high=3, dtype=int).float().requires_grad_()


@kernels("other_eigh swapped_eigh steep_eigh")
@autotest(n=2, auto_backward=True)
def test_eigh(kernel):
    return dual(torch.linalg.eigh, globals()[kernel])(random_tensor(3, 2, 3, 3, dtype=complex))


@kernels("other_eigh steep_eigh")
@autotest(n=2, auto_backward=True)
def test_own_loss(kernel):
    w, v = dual(torch.linalg.eigh, globals()[kernel])(random_tensor(2, 3, 3))
    return (v * w) @ v.mH


@autotest(n=2, auto_backward=True)
def test_repeated_eigenvalues():
    column = random_tensor(2, 4, 1)
    return dual(torch.linalg.eigh, other_eigh)(column @ column.T)


def wrapped_eigh(a):
    values, vectors = plain.linalg.eigh(2 * a, UPLO="U")
    return {"vectors": vectors, "halves": values / 2}


def wrapping(kernel):
    def call(a):
        values, vectors = kernel(2 * a)
        return {"vectors": vectors, "halves": values / 2}

    return call


other_wrapper, swapped_wrapper, steep_wrapper = map(wrapping, (other_eigh, swapped_eigh, steep_eigh))


def hermitian():
    return random_tensor(2, 3, dtype=complex, structure="hermitian").to_global(sbp=sbp.split(0))


@kernels("other_wrapper swapped_wrapper steep_wrapper")
@autotest(n=5, auto_backward=True)
def test_wrapped(kernel):
    return dual(wrapped_eigh, globals()[kernel])(hermitian())


def solves(actual, expected, a):
    values, vectors = actual
    assert (a @ vectors - vectors * expected[0]).abs().max() < 1e-4, "expected A V = V diag(w)"
    plain.testing.assert_close(values, expected[0])


@kernels("other_eigh swapped_eigh")
@autotest(n=2, auto_backward=True)
def test_own_rule(kernel):
    return dual(torch.linalg.eigh, globals()[kernel], compare=solves)(hermitian())


@kernels("other_eigvals steep_eigvals")
@autotest(n=2, auto_backward=True)
def test_eigvals(kernel):
    return dual(torch.linalg.eigvals, globals()[kernel])(random_tensor(2, 3, 3))


@kernels("other_sort")
@autotest(n=2, auto_backward=True)
def test_sort(kernel):
    return dual(torch.sort, globals()[kernel])(tied(5), 0)


@kernels("other_msort steep_msort")
@autotest(n=2, auto_backward=True)
def test_msort(kernel):
    return dual(torch.msort, globals()[kernel])(tied(5))


@kernels("other_copy adding_copy")
@autotest(n=2, auto_backward=True)
def test_duplicates(kernel):
    source = random_tensor(1, 3, low=1, high=2)
    return dual(torch.index_copy, globals()[kernel])(torch.zeros(2), 0, torch.tensor([0, 0, 1]), source)


@autotest(n=1)
def test_multinomial():
    return dual(torch.multinomial, repeating)(torch.ones(4), 4)


other_rrelu = gathering(lambda x, training: F.rrelu(x.flip(0), training=training).flip(0))
steep_rrelu = gathering(lambda x, training: F.rrelu(steep(x), training=training))


@kernels("other_rrelu steep_rrelu")
@autotest(n=2, auto_backward=True)
def test_rrelu(kernel):
    return dual(F.rrelu, globals()[kernel])(random_tensor(1, 4), training=True)


@autotest(n=2)
def test_undefined_part():
    def cholesky_ex(a):
        factor, info = gathering(plain.linalg.cholesky_ex)(a)
        rubbish = factor.to_local() + plain.distributed.get_rank() + 1
        return DTensor.from_local(rubbish, a.device_mesh), info

    return dual(torch.linalg.cholesky_ex, cholesky_ex)(-torch.eye(2))
