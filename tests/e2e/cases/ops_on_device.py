"""Op tests and `check_model` on the stand-in accelerator, each sound and with a planted kernel."""

import pytest
import stand_in
import torch as plain
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from autotest import autotest, check_model, dual, globaltest, random_tensor, sbp, torch


@pytest.fixture(params=["sound", "wrong"])
def kernels(request):
    with stand_in.planted(
        wrong="sin,gelu_backward,mm" if request.param == "wrong" else "", missing="float64"
    ):
        yield


def matrix(**options):
    return random_tensor(2, 4, 4, low=1, high=2, **options)


@autotest(n=2)
def test_value(kernels):
    return matrix().sin()


@autotest(n=2)
def test_gradient(kernels):
    return torch.nn.functional.gelu(matrix().to_global(sbp=sbp.split(0)))


def under_its_own_autocast(x, y):
    with plain.autocast("standin", plain.bfloat16):
        return (x @ y).exp()


def under_the_autocast_of_its_tensor(x, y):
    with plain.autocast(x.device.type):
        return (x @ y).exp(), x @ y


def without_the_bodys_autocast(x, y):
    with plain.autocast("standin", enabled=False):
        return x @ y


@autotest(n=1)
def test_autocast_in_a_dual_function(kernels):
    x, y = (matrix().to_global(sbp=sbp.broadcast) / 4 for _ in range(2))
    with torch.autocast("standin", plain.bfloat16):
        exact = dual(without_the_bodys_autocast)(x, y)
    return exact, dual(under_its_own_autocast)(x, y), dual(under_the_autocast_of_its_tensor)(x, y)


@autotest(n=1)
def test_a_move_to_the_device():
    x = matrix().standin()
    assert not x.is_standin  # the reference answers
    return torch.nn.Linear(4, 4).standin()(x)


@autotest(n=1, target="torch")
def test_sizes_stay_on_the_cpu():
    return torch.tensor_split(matrix(), torch.tensor([1, 3]))


@autotest(n=1, target="torch")
def test_a_packed_sequence():
    packed = plain._VF._pack_padded_sequence(matrix()[..., None], torch.tensor([4, 3, 1, 1]), True)
    return packed[0]


@autotest(n=2, auto_backward=False)
def test_a_random_op_with_a_generator():
    x = matrix(requires_grad=False).to_global(sbp=sbp.split(0))
    return x.uniform_(generator=plain.Generator().manual_seed(1))


@autotest(n=1, target="torch")
def test_a_conjugate_view():
    return matrix(dtype=plain.complex64).conj().to_global().imag


@pytest.fixture
def gaps():
    def declining(words):
        def kernel(_):
            raise RuntimeError(words)

        return kernel

    library = plain.library.Library("aten", "IMPL", "PrivateUse1")
    library.impl("tan", declining("tan: this dtype is unsupported on standin"))
    library.impl("sinh", declining("sinh: overlapping memory is not supported"))
    with stand_in.planted(missing="cos,float64"):
        yield
    library._destroy()


@pytest.mark.parametrize("target", ["torch", "dtensor"])
@pytest.mark.parametrize(
    ("op", "dtype"), [("cos", "float32"), ("tan", "float32"), ("sinh", "float32"), ("exp", "float64")]
)
@globaltest
def test_a_gap(gaps, target, op, dtype):
    @autotest(n=1, target=target, auto_backward=False)
    def call():
        return getattr(torch, op)(matrix(dtype=getattr(plain, dtype)).to_global(sbp=sbp.split(0)))

    call()


def mlp():
    return plain.nn.Sequential(plain.nn.Linear(8, 8), plain.nn.GELU(), plain.nn.Linear(8, 8))


@globaltest
def test_a_tensor_parallel_model(kernels):
    def plan(model, mesh):
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})

    check_model(mlp(), plan, (plain.randn(4, 8),), optimizer=plain.optim.AdamW, steps=2)


@globaltest
def test_tied_weights_under_fsdp(kernels):
    model = mlp()
    model[2].weight = model[0].weight
    model.append(plain.nn.Dropout(0.25))  # whose mask comes from the device's fused kernel
    inputs = (plain.randn(4, 8),)
    check_model(
        model, lambda copy, mesh: fully_shard(copy, mesh=mesh), inputs, mesh={"dp": 2}, data_parallel="dp"
    )


class Casting(plain.nn.Linear):
    def forward(self, x):
        with plain.autocast("standin", plain.bfloat16):
            return super().forward(x)


@globaltest
def test_a_model_on_the_device_with_its_own_autocast():
    def plan(model, mesh):
        return plain.nn.parallel.DistributedDataParallel(model)

    model, inputs = Casting(8, 8).standin(), (plain.randn(4, 8).standin(),)
    check_model(model, plan, inputs, mesh={"dp": 2}, data_parallel="dp")
