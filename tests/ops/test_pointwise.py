import operator

import pytest

from autotest import autotest, oneof, random, random_dtype, random_tensor, torch


def operands(count, **options):
    """Tensors whose shapes broadcast against each other."""
    rows, columns = random(1, 9), random(1, 9)
    return [random_tensor(2, oneof(rows, rows, 1), columns, **options) for _ in range(count)]


@pytest.mark.parametrize("op", ["abs", "neg", "exp", "tanh", "sigmoid", "relu", "sign", "round"])
@autotest(n=13)
def test_unary(op):
    return getattr(torch, op)(random_tensor(random(0, 4)))


@pytest.mark.parametrize("op", ["add", "sub", "mul", "div", "maximum"])
@autotest(n=13)
def test_binary(op):
    return getattr(torch, op)(*operands(2))


@autotest(n=13, auto_backward=False)
def test_eq():
    return torch.eq(*operands(2))


@autotest(n=13)
def test_add_integers():
    x, y = operands(2, dtype=int)
    return x + y


# DTensor takes `>>` for an in-place op, and declines it whenever the left operand would have to move.
@pytest.mark.filterwarnings("ignore:under half of the cases were checked")
@pytest.mark.parametrize("op", [operator.lshift, operator.rshift], ids=["left", "right"])
@autotest(n=13)
def test_shift(op):
    return op(*operands(2, dtype=int, low=0, high=8))


@autotest(n=13)
def test_arithmetic_with_numbers():
    return (random_tensor() * random(-2.0, 2.0) + random(-3, 4)) / 4


@autotest(n=13)
def test_where():
    x, y, condition = operands(3)
    return torch.where(condition > 0, x, y)


@autotest(n=13)
def test_clamp():
    return random_tensor(nonfinite=True).clamp(random(-1.0, 0.0), random(0.0, 1.0))


@autotest(n=20)
def test_cast():
    return random_tensor(2, low=0, high=9).to(random_dtype(["float", "half", "bool", torch.int64]))


@autotest(n=13)
def test_fill():
    return random_tensor(2).fill_(random(-5, 6))
