"""Generators: values that are drawn anew for each case and then keep still for all of it."""

import math
import numbers
import operator
import types
import typing
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from autotest._core.objects.tree import map_leaves
from autotest._core.world import world
from autotest._draw.aims import AIMS, Nesting, is_hollow
from autotest._draw.choices import Choices, Kind, Owner, current_choices
from autotest.placement import split_class

_FEW_RANKS = 4  # which 8 elements split evenly, and 7 unevenly
_TRIES_FOR_HOLLOW = 100

__all__ = [
    "constant",
    "nothing",
    "oneof",
    "random",
    "random_bool",
    "random_device",
    "random_dtype",
    "random_or_nothing",
]


class _Nothing:
    """The value of `nothing()`, which leaves an argument out."""

    def __repr__(self) -> str:
        return "nothing()"


NOTHING = _Nothing()
SIZE = typing.NewType("SIZE", int)  # the hint for a tensor's size, which is drawn with the mesh in mind


if TYPE_CHECKING:  # a generator may stand for any argument of torch's
    _Argument = Any
else:
    _Argument = object


class Generator(_Argument):  # type: ignore[misc]
    """A value that is drawn once for each case, when it is first needed."""

    def __init__(self, draw: Callable[[Choices, Any], Any], label: str) -> None:
        self._draw = draw
        self._label = label
        self._type: Any = None

    def to(self, annotation: Any) -> "Generator":
        """Draw this type: `int`, `float`, `bool`, or an annotation such as `int | tuple[int, int]`."""
        if not _is_drawable(annotation):
            raise TypeError(f"{self!r}.to: cannot draw a value of type {annotation!r}")
        self._type = annotation
        return self

    def value(self) -> Any:
        """The value for this case."""
        return resolve(self)

    def __repr__(self) -> str:
        return self._label

    def __or__(self, other: Any) -> "Generator":
        return oneof(self, other)

    def __ror__(self, other: Any) -> "Generator":
        return oneof(other, self)

    def __add__(self, other: Any) -> Any:
        return _combined(operator.add, self, other)

    def __radd__(self, other: Any) -> Any:
        return _combined(operator.add, other, self)

    def __sub__(self, other: Any) -> Any:
        return _combined(operator.sub, self, other)

    def __rsub__(self, other: Any) -> Any:
        return _combined(operator.sub, other, self)

    def __mul__(self, other: Any) -> Any:
        return _combined(operator.mul, self, other)

    def __rmul__(self, other: Any) -> Any:
        return _combined(operator.mul, other, self)

    def __neg__(self) -> Any:
        return _combined(operator.sub, 0, self)

    def __index__(self) -> int:
        return operator.index(resolve(self, int))

    def __float__(self) -> float:
        return float(resolve(self, float))

    def __bool__(self) -> bool:
        return bool(self.value())


def resolve(node: Any, hint: Any = None) -> Any:
    """`node` with each generator replaced by its value. `hint` is the type that an untyped one takes."""
    if not isinstance(node, Generator):
        inner = hint if hint is SIZE else None
        return map_leaves(lambda leaf: resolve(leaf, inner) if isinstance(leaf, Generator) else leaf, node)
    choices = current_choices()
    if node not in choices.values:
        wanted = _plainest(hint) if node._type is None or (node._type is int and hint is SIZE) else node._type
        drawn = _aimed_value(node, choices, wanted if wanted is SIZE or _is_drawable(wanted) else None)
        castable = node._type in (int, float, bool) and isinstance(drawn, numbers.Real)
        choices.values[node] = node._type(drawn) if castable else drawn
    return choices.values[node]


def _aimed_value(node: Generator, choices: Choices, wanted: Any) -> Any:
    """Few sizes make a hollow split. The search is on the whole expression, such as `2 * random(1, 5)`."""
    ranks = choices.aim.hollow_on
    if not ranks or choices.is_searching or wanted is not SIZE:
        return node._draw(choices, wanted)

    def fits(value: Any) -> bool:
        sizes = value if isinstance(value, list | tuple) else [value]
        return any(isinstance(size, int) and is_hollow(size, ranks) for size in sizes)

    choices.is_searching = True
    try:
        return choices.first_fitting(lambda: node._draw(choices, wanted), fits, _TRIES_FOR_HOLLOW)
    finally:
        choices.is_searching = False


def _combined(function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    if isinstance(left, torch.Tensor) or isinstance(right, torch.Tensor):
        return function(resolve(left), resolve(right))
    return Generator(
        lambda _, hint: function(resolve(left, hint), resolve(right, hint)),
        f"{function.__name__}({left!r}, {right!r})",
    )


def _alternatives(annotation: Any) -> list[Any]:
    union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return [each for each in typing.get_args(annotation) if _is_drawable(each)] if union else []


def _plainest(hint: Any) -> Any:
    """The simplest of a union's types, such as `int` of `int | list[int]`, as it may be a size too."""
    options = _alternatives(hint)
    if int in options and float in options:
        return None
    return next((each for each in (int, float, bool, *options) if each in options), hint)


def _is_drawable(annotation: Any) -> bool:
    if typing.get_origin(annotation) in (tuple, list):
        return all(each is ... or _is_drawable(each) for each in typing.get_args(annotation))
    return annotation in (int, float, bool, complex) or bool(_alternatives(annotation))


def _draw_number(choices: Choices, low: Any, high: Any, wanted: Any) -> Any:
    if options := _alternatives(wanted):
        option = options[
            choices.pick(choices.name("arg"), Kind.ARGUMENT, len(options)) if len(options) > 1 else 0
        ]
        return _draw_number(choices, low, high, option)
    if container := typing.get_origin(wanted):
        items = [each for each in typing.get_args(wanted) if each is not ...]
        return container(_draw_number(choices, low, high, each) for each in items)
    if wanted is None:
        wanted = int if isinstance(low, numbers.Integral) and isinstance(high, numbers.Integral) else float
    if wanted is bool:
        return bool(choices.pick(choices.name("arg"), Kind.ARGUMENT, 2))
    if wanted is complex:
        return complex(_draw_float(choices, low, high), _draw_float(choices, low, high))
    if wanted is float:
        return _draw_float(choices, low, high)
    return draw_integer(choices, low, high, *_next_choice(choices, wanted))


def _next_choice(choices: Choices, wanted: Any) -> tuple[str, Kind]:
    return (choices.name("size"), Kind.SIZE) if wanted is SIZE else (choices.name("arg"), Kind.ARGUMENT)


def draw_size(choices: Choices, most: int, name: str, of: Owner = ("", 0), may_grow: bool = True) -> int:
    """A size from 1 to `most`. Many ranks split none of those evenly or unevenly, so then it `may_grow`."""
    ranks = world.size
    larger = [size for size in (ranks, ranks + 1, 2 * ranks - 1, 2 * ranks) if size > most]
    if world.size <= _FEW_RANKS or not may_grow or not larger:
        return draw_integer(choices, 1, most + 1, name, Kind.SIZE, of)
    sizes = [*range(1, most + 1), *larger]

    def aimed() -> int:
        if hollow := [size for size in _hollow_sizes(choices) if size in sizes]:
            return sizes.index(choices.rng.choice(hollow))
        if (aim := choices.aim.sizes) == "empty":
            return choices.rng.randrange(min(most, world.size - 1))
        fitting = [at for at, each in enumerate(sizes) if split_class(each, world.size) == aim]
        return choices.rng.choice(fitting or range(len(sizes)))

    return sizes[choices.pick(name, Kind.SIZE, len(sizes), aimed, of)]


def _hollow_sizes(choices: Choices) -> list[int]:
    """Those that the case's aim asks for, if any. None is as large as the square of the number of ranks."""
    ranks = choices.aim.hollow_on
    return [size for size in range(ranks, ranks**2) if is_hollow(size, ranks)]


def draw_integer(
    choices: Choices, low: float, high: float, name: str, kind: Kind, of: Owner = ("", 0)
) -> int:
    """An integer in [low, high). Choice 0 is the one nearest to zero, and larger ones lie further out."""
    span = range(math.ceil(low), math.ceil(high))
    if not span:
        raise ValueError(f"random: no integer lies in the range low={low!r}, high={high!r} (exclusive)")
    origin = min(max(0, span[0]), span[-1])
    below, above = origin - span[0], span[-1] - origin
    both = min(below, above)

    def number(choice: int) -> int:
        if choice <= 2 * both:
            return origin + ((choice + 1) // 2 if choice % 2 else -choice // 2)
        return origin + (choice - both) * (1 if above > below else -1)

    count = below + above + 1
    parts = world.size
    is_nested = choices.aim.nesting is not None and any(parts % each == 0 for each in range(2, parts))
    if world.mesh and choices.aim.nesting is not Nesting.SAME_DIM:
        parts, is_nested = max(world.mesh), False

    def aimed() -> int:
        # Any positive integer may end up as a size, for instance through `.value()`.
        tries = [choices.rng.randrange(count) for _ in range(8)]
        aim = choices.aim.sizes
        if aim is None or origin < (0 if kind is Kind.SIZE else 1):
            return tries[0]
        if choices.aim.hollow_on:
            hollow = [size for size in _hollow_sizes(choices) if size in span]
            # A search may need another number, and so may an argument that is no size after all.
            may_differ = choices.is_searching or (kind is not Kind.SIZE and choices.attempt >= 2 * AIMS)
            if kind is Kind.NDIM or not hollow or (may_differ and choices.rng.random() < 0.5):
                return tries[0]
            return choices.rng.choice(hollow) - origin
        if aim == "empty":
            first_size = name == "size0" or name == "tensor0.size0"
            return int(origin == 0 and count > 1) if first_size or choices.rng.random() < 0.4 else tries[0]
        if kind is not Kind.SIZE and choices.rng.random() < 0.3:
            return tries[0]
        fitting = [each for each in tries if split_class(number(each), parts) == aim]
        if is_nested and aim == "uneven":  # at the outer level or only at the inner one, as 6 is on 2 by 2
            fitting = [each for each in tries if number(each) > parts and number(each) % parts]
        return fitting[0] if fitting else tries[0]

    return number(choices.pick(name, kind, count, aimed, of))


def _draw_float(choices: Choices, low: float, high: float) -> float:
    simple = [float(x) for x in dict.fromkeys((0, 1, -1, 0.5, low)) if low <= x < high]
    grid, rng = 2**20, choices.rng
    choice = choices.pick(
        choices.name("arg"),
        Kind.ARGUMENT,
        len(simple) + grid,
        lambda: rng.randrange(len(simple)) if rng.random() < 0.2 else len(simple) + rng.randrange(grid),
    )
    return simple[choice] if choice < len(simple) else low + (high - low) * (choice - len(simple)) / grid


def _check_bounds(low: Any, high: Any) -> None:
    for name, bound in (("low", low), ("high", high)):
        if not isinstance(bound, numbers.Real) or not math.isfinite(bound):
            raise TypeError(f"random: {name} must be a finite number or a generator, got {bound!r}")
    if not low < high:
        raise ValueError(f"random: the range is empty: low={low!r}, high={high!r} (high is exclusive)")


def random(low: Any = 1, high: Any = 6) -> Generator:
    """A number in [low, high). Its type comes from `.to()`, the parameter's annotation, or the bounds."""
    if not isinstance(low, Generator) and not isinstance(high, Generator):
        _check_bounds(low, high)

    def draw(choices: Choices, wanted: Any) -> Any:
        bounds = resolve(low), resolve(high)
        _check_bounds(*bounds)
        return _draw_number(choices, *bounds, wanted)

    return Generator(draw, f"random({low!r}, {high!r})")


def constant(value: Any) -> Generator:
    """Always `value`."""
    return Generator(lambda _, hint: resolve(value, hint), f"constant({value!r})")


def nothing() -> Generator:
    """Leaves the argument out, so that the callee's default applies."""
    return constant(NOTHING)


def oneof(*options: Any, possibility: float | Sequence[float] | None = None) -> Generator:
    """One of the options. `possibility` gives their weights, or the chance of the first of two."""
    if not options:
        raise ValueError("oneof: needs at least one option, got none")
    weights = [possibility, 1 - possibility] if isinstance(possibility, int | float) else possibility
    if weights is not None and (len(weights) != len(options) or min(weights) < 0 or not sum(weights)):
        raise ValueError(f"oneof: possibility={possibility!r} does not weigh {len(options)} options")
    weighed = [pair for pair in zip(options, weights or [1] * len(options), strict=True) if pair[1]]

    def draw(choices: Choices, hint: Any) -> Any:
        choice = choices.pick(
            *_next_choice(choices, hint),
            len(weighed),
            lambda: choices.rng.choices(range(len(weighed)), [weight for _, weight in weighed])[0],
        )
        return resolve(weighed[choice][0], hint)

    return Generator(draw, f"oneof of {len(options)}")


def random_bool() -> Generator:
    """False or True."""
    return oneof(False, True)


def random_or_nothing(low: Any = 1, high: Any = 6) -> Generator:
    """`random(low, high)` two times in three; otherwise the argument is left out."""
    return oneof(nothing(), random(low, high), possibility=1 / 3)


def random_device() -> Generator:
    """The run's device type. A tensor's placement decides where it lives, so moves to it are free."""
    return Generator(lambda *_: world.device, "random_device()")


_DTYPE_GROUPS = {
    "float": (torch.float32, torch.float64),
    "half": (torch.float16, torch.bfloat16),
    "int": (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
    "bool": (torch.bool,),
    "complex": (torch.complex64, torch.complex128),
}


def random_dtype(kinds: Any = ("float", "half", "int", "bool", "complex")) -> Generator:
    """One of the given torch dtypes, or of the groups "float", "half", "int", "bool" and "complex"."""
    dtypes: list[torch.dtype] = []
    for kind in kinds if isinstance(kinds, list | tuple) else [kinds]:
        name = getattr(kind, "__name__", kind)
        named = kind if isinstance(kind, torch.dtype) else getattr(torch, str(name), None)
        if name in _DTYPE_GROUPS:
            dtypes += _DTYPE_GROUPS[name]
        elif isinstance(named, torch.dtype):
            dtypes.append(named)
        else:
            raise ValueError(f"random_dtype: {kind!r} is neither a dtype nor one of {list(_DTYPE_GROUPS)}")
    if not dtypes:
        raise ValueError(f"random_dtype: needs at least one kind, got {kinds!r}")
    return oneof(*dict.fromkeys(dtypes))
