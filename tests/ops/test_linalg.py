"""Decompositions. Their vectors are open up to signs or phases, so the rules judge them by residuals.

A gradient exists only for a loss that no sign or phase changes. Return the vectors as they are, and
backward starts from the squared sizes of their elements; or return a loss of your own.
"""

import pytest

from autotest import autotest, oneof, random, random_bool, random_tensor, torch


def matrices(rows, columns, **options):
    """One matrix, or a batch of them."""
    return random_tensor(shape=oneof((rows, columns), (random(1, 5), rows, columns)), **options)


@pytest.mark.parametrize("triangle", ["L", "U"])
@autotest(n=6, include_complex=True)
def test_eigh(triangle):
    """The other triangle holds other numbers, which must not matter."""
    n = random(1, 5)
    return torch.linalg.eigh(matrices(n, n), UPLO=triangle)


@autotest(n=10, include_complex=True)
def test_eigh_with_a_loss():
    """Some of these matrices have repeated eigenvalues."""
    values, vectors = torch.linalg.eigh(random_tensor(3, structure="hermitian"))
    return vectors * values.exp().unsqueeze(-2) @ vectors.mH


@autotest(n=8, include_complex=True)
def test_eig():
    n = random(1, 5)
    return torch.linalg.eig(matrices(n, n))


@autotest(n=8, include_complex=True)
def test_svd():
    return torch.linalg.svd(matrices(random(1, 5), random(1, 5)), full_matrices=False)


@autotest(n=8, include_complex=True)
def test_qr():
    return torch.linalg.qr(matrices(random(1, 5), random(1, 5)))


@autotest(n=8, include_complex=True)
def test_cholesky():
    return torch.linalg.cholesky(
        random_tensor(random(2, 4), structure="positive_definite"), upper=random_bool()
    )
