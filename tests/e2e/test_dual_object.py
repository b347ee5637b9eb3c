"""The dual object, used as tests use it. Layouts are named here, so that DTensor's own bugs stay out."""

import collections
import copy
import dataclasses
import operator
import unittest

import pytest
import torch as plain
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from autotest import (
    Placement,
    all_placement,
    all_sbp,
    autotest,
    choice_tensor,
    constant,
    dual,
    globaltest,
    nothing,
    oneof,
    raises,
    random,
    random_bool,
    random_device,
    random_placement,
    random_sbp,
    random_tensor,
    sbp,
    torch,
)

F = torch.nn.functional
EVERYONE = all_placement()[0]
few = autotest(n=3)


def rows(*shape, **options):
    return random_tensor(shape=shape, **options).to_global(EVERYONE, sbp.split(0))


def agree(x):
    assert isinstance(x.target, DTensor)
    plain.testing.assert_close(x.target.full_tensor(), x.reference, equal_nan=True)


ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge", "eq", "ne"]


@pytest.mark.parametrize("name", ARITHMETIC)
@few
def test_operator(name):
    function = getattr(operator, name)
    x, y = (rows(5, 3, low=0.5, requires_grad=name != "floordiv") for _ in range(2))
    results = function(x, y), function(x, random(1, 3)), function(2, y), function(plain.ones(3), y)
    for each in results:
        agree(each)
    return results


@pytest.mark.parametrize("name", ["and_", "or_", "xor", "iand", "ior", "ixor"])
@few
def test_integer_operator(name):
    agree(getattr(operator, name)(rows(5, dtype=int, low=0), rows(5, dtype=int, low=0, high=4)))


@few
def test_unary_operators_and_matmul():
    x = rows(4, 4)
    return -x, +x, abs(x), ~(x > 0), x @ x.T, x.mT


@few
def test_in_place_forms_return_the_same_object():
    x = before = rows(4, 3)
    x += 1
    x *= rows(4, 3)
    assert x is before
    assert x.relu_() is before
    agree(x)
    return x


@few
def test_out():
    out = rows(4, 3, requires_grad=False)
    assert torch.add(rows(4, 3, requires_grad=False), 1, out=out) is out
    agree(out)


@autotest(n=3, auto_backward=False)
def test_indexing_and_item_assignment():
    x = rows(4, 5)
    x[:, random(0, 5)] = rows(4)
    x[:, 1:3] = rows(4, 2)
    agree(x)
    return x[:, ::2], x[..., None], x[:, : random(1, 5)], [row * 2 for row in x]


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Output:
    total: plain.Tensor
    parts: dict


def nested(pair, scale):
    return Output(pair.left + pair.right[0], {"scaled": [pair.left * scale["by"]], "count": 2})


@few
def test_nested_containers():
    result = dual(nested)(Pair(rows(4), [rows(4)]), scale={"by": random(1.0, 2.0)})
    agree(result.parts["scaled"][0])
    values, indices = largest = rows(4, 3).max(dim=1)
    assert largest.values is values and largest.indices is indices
    return result, largest


@few
def test_python_values_are_the_references():
    x = rows(4, 3).to_global(sbp=sbp.broadcast)
    assert x.sum().item() == x.reference.sum().item() == float(x.sum().detach())
    assert (x.shape, x.dim(), len(x), x.dtype, x.numel()) == ((4, 3), 2, 4, plain.float32, 12)
    assert x.tolist() == x.numpy().tolist() == x.reference.tolist()
    assert bool((x == x).all())
    assert isinstance(x, torch.Tensor) and torch.is_tensor(x)
    assert f"{x[0, 0]:.3f}" == f"{x.reference[0, 0]:.3f}"


@few
def test_context_managers():
    x = rows(4, 3)
    with torch.no_grad():
        y = x * 2
    assert not y.reference.requires_grad and not y.target.requires_grad
    with torch.autocast("cpu", torch.bfloat16):
        z = x @ torch.ones(3, 2)
    assert z.reference.dtype == z.target.dtype == torch.bfloat16
    with torch.inference_mode():
        agree(rows(4).exp())
    return z


@few
def test_backward_by_hand():
    x, w = rows(4, 3), torch.ones(3, requires_grad=True)
    (x * w).square().sum().backward()
    plain.testing.assert_close(x.grad.reference, 2 * x.reference.detach())
    agree(x.grad)
    agree(w.grad)
    (first,) = torch.autograd.grad(x.sin().sum(), x, create_graph=True)
    return first


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam], ids=["SGD", "Adam"])
@few
def test_training(optimizer):
    model = torch.nn.Sequential(torch.nn.Linear(3, random(4, 5)), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    model.train(random_bool()).to(random_device())
    stepper = optimizer(model.parameters(), lr=random(0.01, 0.1))
    start = model[0].weight.reference.clone()
    for _ in range(2):
        stepper.zero_grad()
        model(rows(4, 3)).square().sum().backward()
        stepper.step()
    assert not plain.equal(start, model.reference[0].weight)
    assert type(model.target[0]) is plain.nn.Linear and isinstance(model.target[0].weight, DTensor)
    assert isinstance(stepper.target.param_groups[0]["params"][0], DTensor)
    agree(model[0].weight)


@few
def test_module_layouts_and_dtypes():
    model = torch.nn.Linear(4, 6).double().to_global(EVERYONE, sbp.split(1))
    assert (model.weight.sbp, model.bias.sbp) == ((sbp.split(1),), (sbp.broadcast,))
    model.weight = torch.nn.Parameter(model.weight.to_global(sbp=sbp.split(0)))
    twin = copy.deepcopy(model)
    twin.load_state_dict(model.state_dict())
    x = random_tensor(2, 3, 4, dtype=torch.float64).to_global(EVERYONE, sbp.broadcast)
    return model(x), twin(x)


class Block(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.linear = torch.nn.Linear(size, size)
        self.scale = torch.nn.Parameter(torch.ones(size))

    def forward(self, x):
        return F.gelu(self.linear(x)) * self.scale + torch.arange(x.shape[-1])


@pytest.fixture(scope="module")
def block():
    plain.manual_seed(0)
    return Block(3)


@few
def test_own_modules(block):
    assert block.scale.tolist() == [1, 1, 1] and block.scale.grad is None  # whatever earlier cases did
    stepper = torch.optim.SGD(block.parameters(), lr=1)
    block(rows(4, 3)).sum().backward()
    stepper.step()
    return Block(3)(rows(4, 3)), dual(Block)(3)(rows(4, 3)), dual(block)(rows(4, 3))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


@few
def test_autograd_functions():
    results = Square.apply(rows(4)), dual(Square).apply(rows(4)), dual(Square.apply)(rows(4))
    assert all(each.target.grad_fn is not None for each in results)
    return results


@plain.library.custom_op("autotest_tests::triple", mutates_args=())
def triple(x: plain.Tensor) -> plain.Tensor:
    return x * 3


@few
def test_custom_op():
    on_shards = dual(triple, lambda x: DTensor.from_local(triple(x.to_local()), x.device_mesh, x.placements))
    agree(on_shards(rows(8, requires_grad=False)))


class Average:
    def __init__(self, start):
        self.value = start.clone()

    def update(self, x):
        self.value = (self.value + x) / 2
        return self.value


@few
def test_own_class():
    average = dual(Average)(rows(4))
    average.update(rows(4))
    assert isinstance(average.target.value, DTensor)
    agree(average.value)
    return average.update(rows(4))


@few
def test_generators_follow_annotations():
    def scaled(x, factor: float, shift: int = 3):
        assert (type(factor), type(shift)) == (float, int)
        return x * factor + shift

    size = random(1, 5)
    x = rows(size * 4, size + 1)
    assert x.shape == (size.value() * 4, size.value() + 1)
    assert torch.nn.Dropout(random(0, 1)).p != 1
    return dual(scaled)(x, random(1, 3), shift=random(1, 3) | nothing()), x.sum(
        dim=oneof(constant(1), nothing())
    )


@few
def test_an_error_of_the_reference_can_be_caught():
    with pytest.raises(RuntimeError, match="size"):
        rows(4) + rows(6)
    with raises(RuntimeError):
        rows(4) + rows(6)
    return rows(4) + 1


@few
def test_the_program_goes_on_after_random_ops():
    x = rows(8, 4).to_global(sbp=sbp.broadcast)
    kept = F.dropout(x, 0.5)
    agree(kept)
    agree(torch.randn_like(x) + torch.empty_like(x).fill_(1) + torch.rand(4))
    return kept.exp()


@globaltest
def test_partial_terms_are_real_and_exact():
    operations = {"sum": sum, "avg": lambda terms: sum(terms) / len(terms), "max": max, "min": min}
    for name, operation in operations.items():
        x = choice_tensor([0.0, 0.1, -3.0], 12).to_global(EVERYONE, getattr(sbp, f"partial_{name}"))
        assert x.target.placements == (Partial(name),)
        terms = [None] * dist.get_world_size()
        dist.all_gather_object(terms, x.target.to_local().tolist())
        assert [operation(each) for each in zip(*terms, strict=True)] == x.tolist()
        assert all(len(set(each)) > 1 for each in zip(*terms, strict=True))


@autotest(n=2)
def check_exp(placement, layout):
    x = random_tensor(2, 5, 1).to_global(placement, layout)
    assert (x.placement, x.sbp) == (placement, layout)
    return x.exp() * torch.ones(1) + random_tensor(1, 1)


class TestExplicitLayouts(unittest.TestCase):
    @globaltest
    def test_every_layout(self):
        for placement in all_placement():
            for layout in all_sbp(placement, max_dim=2):
                check_exp(placement, layout)

    @globaltest
    def test_layouts_default_to_broadcast(self):
        self.assertEqual((random_tensor(2) + 1).sbp, (sbp.broadcast,))
        x = random_tensor(2)
        self.assertEqual(x.to_global(EVERYONE, Shard(-1)).sbp, (sbp.split(1),))
        self.assertEqual(x.to_global(EVERYONE, [Partial()]).to_global(sbp=Replicate()).sbp, (sbp.broadcast,))


@autotest(n=8)
def test_drawn_placement_and_sbp():
    placement = random_placement()
    x = random_tensor(2).to_global(placement, random_sbp(placement, max_dim=2))
    assert x.placement == placement.value()
    return x.to_global() * 2


DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"


@pytest.mark.parametrize("dtype", DTYPES.split())
@autotest(n=13)
def test_dtypes_and_odd_shapes(dtype):
    x = random_tensor(random(0, 3), random(0, 4), dtype=getattr(torch, dtype))
    assert x.dtype == getattr(torch, dtype)
    return x


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: random_tensor(2).to_global(EVERYONE, sbp.split(2)), r"split\(2\).*lacks"),
        (lambda: random_tensor(2).to_global(EVERYONE, [sbp.broadcast] * 2), r"sbp=\[B, B\] has length 2"),
        (lambda: random_tensor(2).to_global(Placement("cpu", [0, 99])), "rank 99, outside the world"),
        (lambda: random_tensor(2).to_global(EVERYONE, "S0"), "sbp must be.*'S0'"),
        (lambda: random_tensor(low=2, high=2), "empty: low=2, high=2"),
        (lambda: random_tensor(low=0.2, high=0.8, dtype=int), "low=0.2, high=0.8 holds no torch.int64"),
        (lambda: random_tensor(2, -1), "dim0=-1"),
        (lambda: random_tensor(dtype="float"), "dtype must be.*'float'"),
        (lambda: random_tensor(2, 10**6, 10**6), "past the limit of 67,108,864"),
        (lambda: torch.ones(10**6, 10**6), "past the limit of 67,108,864"),
        (lambda: choice_tensor([], 3), r"a=\[\]"),
        (lambda: dual(torch.nn.Linear(2, 2), torch.nn.Linear(2, 3)), "'bias' is"),
    ],
)
@globaltest
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@few
def test_a_result_that_nobody_reduces_does_not_trouble_the_next_case():
    return F.embedding(
        random_tensor(1, 6, low=0, high=8, dtype=int).to_global(EVERYONE, sbp.broadcast), rows(8, 64)
    )


@few
def test_a_plain_tensor_that_is_written_to_turns_dual_for_the_case():
    out = plain.zeros(4)
    out += rows(4).to_global(sbp=sbp.broadcast)
    buffer = plain.zeros(4)
    buffer[:] = out
    agree(buffer * 2)
    return buffer * 2


@few
def test_own_module_takes_layouts_and_generators():
    block = Block(4).train(random_bool()).to(random_device()).to_global(EVERYONE, sbp.split(0))
    assert block.scale.sbp == (sbp.split(0),)
    with torch.no_grad():
        block.to_global(EVERYONE, sbp.broadcast).linear.weight[0].zero_()
    return block(rows(4, 4))


class Warming(torch.nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@few
def test_each_side_keeps_its_own_python_state():
    module, x = dual(Warming)(), rows(4)
    assert plain.equal(module(x).reference * 2, module(x).reference)


@few
def test_a_new_tensor_is_what_to_global_made_of_it():
    x = random_tensor(1, 4)
    (2 * x.to_global(EVERYONE, sbp.split(0)) + 3 * x).sum().backward()
    assert x.grad.tolist() == [5] * 4


@few
def test_dividing_the_terms_of_a_sum_by_zero():
    return random_tensor(1, 8).to_global(EVERYONE, sbp.partial_sum) / torch.zeros(8)
