"""What the `calls_*` cases share. In those, only a target named `*_wrong` has a fault."""

import dataclasses

import pytest

from autotest import all_placement, autotest, random_tensor, sbp

once = autotest(n=1)
EVERYONE, LAST = all_placement()[0], all_placement()[-1]  # rank 0, which judges, is outside the last


def rows(placement=EVERYONE, **options):
    return random_tensor(shape=(4,), low=0.5, **options).to_global(placement, sbp.split(0))


def each(*targets):
    return pytest.mark.parametrize("target", targets, ids=lambda target: target.__name__)


def rounded(x):
    """`x` but for rounding."""
    return x / 3 * 3


def steep(x):
    """`x`, with a wrong gradient."""
    return x + (x - x.detach()) * 0.01


def doubled(x):
    return x * 2


@dataclasses.dataclass
class Record:
    mean: object
    count: int = 0


class Slotted:
    __slots__ = ("count", "mean")

    def __init__(self, mean):
        self.mean, self.count = mean, 0
