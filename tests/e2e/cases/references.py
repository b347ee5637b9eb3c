"""NumPy as the reference, and complex inputs. With MENDED set, the user's own kernels are right."""

import operator
import os

import faulty_kernels  # noqa: F401
import pytest
import torch as plain
from torch.distributed.tensor import DTensor

from autotest import autotest, dual, random_tensor, sbp, torch


def whole(*shape, **options):
    return random_tensor(shape=shape, **options).to_global(sbp=sbp.broadcast)


SPELLINGS = {
    "function": lambda: torch.erf(random_tensor(1, 3, low=0.5)),  # the fault leaves zero as it is
    "in_place": lambda: whole(3, low=0.5).erf_(),
    "operator": lambda: operator.ixor(whole(8, dtype=int), whole(8, dtype=int)),
    "complex": lambda: whole(3, dtype=complex).tan(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@autotest(n=1)
def test_against_torch(spelling):
    SPELLINGS[spelling]()


@pytest.mark.parametrize("spelling", SPELLINGS)
@autotest(n=1, reference="numpy")
def test_against_numpy(spelling):
    SPELLINGS[spelling]()


def close(actual, expected, x):
    plain.testing.assert_close(actual, expected, msg="expected other numbers")


@autotest(n=1, reference="numpy")
def test_own_compare():
    dual(torch.erf, compare=close)(whole(3, low=0.5))


@autotest(n=6, reference="numpy", include_complex=True)
def test_sound():
    x = whole(4, 3)
    return ((x.exp() @ x.mT).sum(0, True) / 3).abs().softmax(1)


def locally(kernel):
    def call(x):
        return DTensor.from_local(
            kernel(x.to_local()), x.device_mesh, x.placements, shape=x.shape, stride=x.stride()
        )

    return call


class Square(plain.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        [x] = ctx.saved_tensors
        return 2 * gradient * (x.conj() if "MENDED" in os.environ else x)


right = locally(lambda x: x * x)
reads_memory = locally(lambda x: (x.conj() if x.is_conj() and "MENDED" not in os.environ else x).square())
forgets_conjugate = locally(Square.apply)


@pytest.mark.parametrize("kernel", ["right", "reads_memory", "forgets_conjugate"])
@autotest(n=20, include_complex=True)
def test_complex(kernel):
    x = random_tensor(1, 3, requires_grad=kernel != "reads_memory")
    return dual(torch.square, globals()[kernel])(x.to_global(sbp=sbp.split(0)))


@pytest.mark.parametrize("kernel", ["reads_memory", "forgets_conjugate"])
@autotest(n=3)
def test_real(kernel):
    return dual(torch.square, globals()[kernel])(random_tensor(1, 3).to_global(sbp=sbp.split(0)))
