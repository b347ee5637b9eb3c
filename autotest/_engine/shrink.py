"""Make a failing case smaller, by trying simpler choices.

All ranks run the same search on the same verdicts. It is limited by a count of calls and never by time,
so they stay in step.
"""

import re
from collections.abc import Callable, Iterable, Iterator

Made = dict[str, int]
Example = list[Made]  # the failing case comes last, after any that must run before it

_SIZE = re.compile(r"(^|\.)size\d+$")
_LAYOUT = re.compile(r"^mesh$|\.sbp\d+$|\.strided$")
_NUMBER = re.compile(r"(^|\.)arg\d+$|\.dim\d+$|\.nonfinite$|\.complex$")
_OPTIONAL = re.compile(r"\.on$")  # parts of a generated program


class Exhausted(Exception):
    """Raised by `reproduce` to end the search."""


class Shrinker:
    def __init__(self, example: Example, reproduce: Callable[[Example], Example | None]) -> None:
        """`reproduce` runs an example, and gives the choices that it made if it failed in the same way."""
        self.example, self._reproduce = example, reproduce
        self._tried = {repr(example)}
        self._reseeds = 0

    def shrink(self, is_small: Callable[[], bool], sizes_first: bool = False) -> Example:
        """`is_small` says whether the present example is small enough to stop searching at random.

        `sizes_first` is for an example so large that only a few tries at its own size can be afforded.
        """
        passes = (
            self.cap_sizes,
            self.simplify_layouts,
            self.drop_dimensions,
            self.lower_sizes,
            self.lower_numbers,
        )
        try:
            if sizes_first:
                self.cap_sizes()
            self._run_to_a_standstill(
                (
                    self.remove_steps,
                    self.simplify_layouts,
                    *passes,
                    self.simplify_sample,
                    self.simplify_values,
                )
            )
            # A bug that needs a tie or a NaN in the right place rarely keeps it when a size changes.
            self._reseeds = 10
            if not is_small() and self._values_matter():
                self._run_to_a_standstill(
                    (
                        self.cap_sizes,
                        self.lower_numbers,
                        self.lower_sizes,
                        self.drop_dimensions,
                        self.simplify_values,
                    )
                )
        except Exhausted:
            pass
        return self.example

    def _run_to_a_standstill(self, passes: Iterable[Callable[[], None]]) -> None:
        before = None
        while before != self.example:
            before = self.example
            for each in passes:
                each()

    def remove_steps(self) -> None:
        """The last first, since nothing depends on it."""
        for name in self._names(_OPTIONAL)[::-1]:
            self._try([{**made, name: 0} if name in made else made for made in self.example])

    def simplify_sample(self) -> None:
        """A sweep's samples are in the order of their number of dimensions."""
        self._lower_each(
            re.compile("^sample$"), lambda old: sorted({old // 4, old // 2, old * 3 // 4} - {old})
        )

    def cap_sizes(self, caps: Iterable[int] = (0, 1, 2, 3, 7)) -> None:
        """All sizes at once, which gets most of the way in a call or two."""
        for cap in caps:
            if self._try_edit(lambda name, old, cap=cap: min(old, cap) if _SIZE.search(name) else old):  # type: ignore[misc]
                return

    def simplify_layouts(self) -> None:
        """The smallest mesh; broadcast before split, and split before partial."""
        self._try_edit(lambda name, old: 0 if _LAYOUT.search(name) else old)
        self._lower_each(_LAYOUT, lambda old: range(min(old, 3)))

    def drop_dimensions(self) -> None:
        self._try_edit(lambda name, old: 0 if name.endswith(".ndim") else old)
        for name in self._names(re.compile(r"\.ndim$")):
            for dim in range(self.example[-1].get(name, 0), -1, -1):
                if self.example[-1].get(name):
                    self._try(
                        [_without_dimension(made, name.removesuffix(".ndim"), dim) for made in self.example]
                    )

    def lower_sizes(self) -> None:
        """Sizes that are equal together first, since an op may need them equal."""
        for size in sorted(
            {old for name, old in self.example[-1].items() if _SIZE.search(name)}, reverse=True
        ):
            for new in _smaller(size):
                equal = [name for name, old in self.example[-1].items() if _SIZE.search(name) and old == size]
                if self._try([made | {name: new for name in equal if name in made} for made in self.example]):
                    break
        self._lower_each(_SIZE, _smaller)

    def lower_numbers(self) -> None:
        self._lower_each(_NUMBER, _smaller)

    def simplify_values(self) -> None:
        if not self._try_edit(lambda name, old: 0 if name.endswith(".style") else old):
            self._lower_each(re.compile(r"\.style$"), lambda old: range(min(old, 1)))

    def _values_matter(self) -> bool:
        return any(self._reproduce(_reseeded(self.example, seed)) is None for seed in (101, 102, 103))

    def _names(self, pattern: re.Pattern[str]) -> list[str]:
        return list(dict.fromkeys(name for made in self.example for name in made if pattern.search(name)))

    def _lower_each(self, pattern: re.Pattern[str], smaller: Callable[[int], Iterable[int]]) -> None:
        """In all cases together, and then in each alone."""
        everywhere = range(len(self.example))
        for name in self._names(pattern):
            for cases in dict.fromkeys([everywhere, *(range(at, at + 1) for at in everywhere)]):
                for new in smaller(max(self.example[at].get(name, 0) for at in cases)):
                    edited = [
                        {**made, name: min(made[name], new)} if at in cases and name in made else made
                        for at, made in enumerate(self.example)
                    ]
                    if self._try(edited):
                        break

    def _try_edit(self, edit: Callable[[str, int], int]) -> bool:
        return self._try([{name: edit(name, old) for name, old in made.items()} for made in self.example])

    def _try(self, candidate: Example) -> bool:
        if candidate == self.example:
            return False
        for variant in (candidate, *(_reseeded(candidate, seed) for seed in range(self._reseeds))):
            if repr(variant) not in self._tried:
                self._tried.add(repr(variant))
                if (made := self._reproduce(variant)) is not None:
                    self.example = made
                    return True
        return False


def _smaller(old: int) -> Iterator[int]:
    """The step of 2 and of 4 keeps a size even or uneven."""
    return iter(sorted({new for new in (0, 1, 2, 3, old // 2, old - 4, old - 2, old - 1) if 0 <= new < old}))


def _reseeded(example: Example, seed: int) -> Example:
    return [{name: seed if name.endswith(".seed") else old for name, old in made.items()} for made in example]


def _without_dimension(made: Made, tensor: str, dim: int) -> Made:
    edited = dict(made)
    for name, old in made.items():
        owner, _, part = name.partition(".")
        if owner == tensor and part == "ndim":
            edited[name] = max(old - 1, 0)
        elif owner == tensor and part.startswith("size") and int(part[4:]) >= dim:
            edited[name] = made.get(f"{tensor}.size{int(part[4:]) + 1}", 0)
        elif owner == tensor and part.startswith("dim") and old > dim:
            edited[name] = old - 1
    return edited
