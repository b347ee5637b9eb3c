"""The smallest relative error that is caught, for each dtype and for three kinds of op.

python benchmarks/smallest_error.py
"""

import re
from pathlib import Path

import pytest

from autotest import autotest, dual, random_tensor, torch

OPS = {"pointwise": lambda x, y: x * y, "product": lambda x, y: x @ y.T, "sum": lambda x, y: (x * y).sum(1)}
EXPONENTS = {
    "float64": range(34, 42),
    "float32": range(14, 21),
    "float16": range(6, 11),
    "bfloat16": range(3, 8),
}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("dtype", "exponent"), [(name, e) for name, each in EXPONENTS.items() for e in each])
@autotest(n=5, auto_backward=False)
def test_error(dtype: str, exponent: int, op: str) -> object:
    x, y = (random_tensor(2, 8, 64, dtype=getattr(torch, dtype)) for _ in range(2))
    return dual(OPS[op], lambda x, y: OPS[op](x, y) * (1 + 2**-exponent))(x, y)


def main() -> None:
    from runs import run_tests

    smallest: dict[tuple[str, str], int] = {}
    for test in run_tests(Path(__file__))[0]:
        dtype, exponent, op = re.findall(r"\[(\w+)-(\d+)-(\w+)\]", test["id"])[0]
        if test["findings"]:
            smallest[dtype, op] = max(smallest.get((dtype, op), 0), int(exponent))
    for (dtype, op), power in smallest.items():
        print(f"{dtype:9} {op:10} {2**-power:.1e}")


if __name__ == "__main__":
    main()
