"""Every decision of a case is a named small integer, 0 being the simplest.

All ranks derive the same choices from the seed, so drawing needs no messages. Names, unlike positions
in a sequence, keep their meaning when the shrinker changes one choice and others vanish.
"""

import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from autotest._draw.aims import Aim, aim_for


class Kind(str, Enum):
    """What a choice decides. The shrinker has a pass for each kind but the last."""

    SIZE = "size"
    NDIM = "ndim"
    MESH = "mesh"
    LAYOUT = "layout"  # an sbp, its stripes, or the order of dimensions in memory
    SPLIT_DIM = "split dim"
    ARGUMENT = "argument"
    SPECIAL = "special"  # something unusual about a tensor, such as NaN among its elements; 0 leaves it out
    STYLE = "style"  # of a tensor's elements
    SEED = "seed"
    OPTIONAL = "optional"  # whether a part of a generated program is there
    SAMPLE = "sample"  # one of an op's samples, in the order of their number of dimensions
    SUBJECT = "subject"  # what a case is about, such as its op or its dtype, which shrinking must keep


class Choice(NamedTuple):
    """What is known of one choice, apart from its name and its value."""

    kind: Kind
    values: int  # how many it can take
    tensor: str = ""  # for a tensor's own number of dimensions, sizes and split dimensions
    dim: int = 0  # for such a size
    axis: int = 0  # of the mesh, for a choice whose name ends with that


Owner = tuple[str, int]  # the `tensor` and `dim` of a `Choice`


@dataclass(frozen=True)
class Recipe:
    """All that it takes, besides the test's seed, to make a case again."""

    attempt: int
    fixed: dict[str, int] = field(default_factory=dict)
    only: list[int] | None = None  # run the target on these steps alone


class Choices:
    """The choices of one case, made as its body asks for them."""

    def __init__(self, seed: str, recipe: Recipe) -> None:
        self.attempt = recipe.attempt
        self.rng = random.Random(f"{seed}/{recipe.attempt}")
        self.aim: Aim = aim_for(recipe.attempt, zlib.crc32(seed.encode()), self.rng)
        self.made: dict[str, int] = {}
        self.options: dict[str, Choice] = {}
        self.values: dict[Any, Any] = {}  # each generator's one value for this case
        self.notes: list[Any] = []  # for whatever plans the next case
        self.is_searching = False  # for a size that the aim needs; see `generators.resolve`
        self._fixed = recipe.fixed
        self._counts: dict[str, int] = {}

    def name(self, kind: str) -> str:
        """The next unused name of a kind: `size0`, `size1`, `tensor0`..."""
        number = self._counts[kind] = self._counts.get(kind, -1) + 1
        return f"{kind}{number}"

    def pick(
        self,
        name: str,
        kind: Kind,
        count: int,
        draw: Callable[[], int] | None = None,
        of: Owner = ("", 0),
        axis: int = 0,
    ) -> int:
        """A number below `count`: the recipe's if it has one, else from `draw`, else any."""
        if name in self._fixed:
            choice = min(self._fixed[name], count - 1)
        else:
            choice = draw() if draw else self.rng.randrange(count)
        self.made[name], self.options[name] = choice, Choice(kind, count, *of, axis)
        return choice

    def first_fitting(self, draw: Callable[[], Any], fits: Callable[[Any], bool], tries: int) -> Any:
        """Draw until the value fits, or else keep the last one. The others leave no choices behind."""
        for _ in range(tries - 1):
            before = dict(self.made), dict(self.options), dict(self.values), dict(self._counts)
            if fits(value := draw()):
                return value
            self.made, self.options, self.values, self._counts = before
        return draw()


# Generators also have a value outside any case, the same on every rank.
_stack = [Choices("outside any case", Recipe(0))]


def current_choices() -> Choices:
    return _stack[-1]


@contextmanager
def drawing_from(choices: Choices) -> Iterator[None]:
    _stack.append(choices)
    try:
        yield
    finally:
        _stack.pop()
