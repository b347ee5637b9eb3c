"""Make a failing case smaller, by trying simpler choices.

Each choice is an integer, and a lower one is simpler. An example is simpler than another if none of its
choices is higher. Every pass only lowers choices of its own kinds, and keeps a candidate only if that
fails in the same way. So the example always shows the finding, and the search can stop at any time.

All ranks run the same search on the same verdicts. It is limited by a count of calls and never by time,
so they stay in step.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from autotest._draw.choices import Choice, Kind

Made = dict[str, int]
Example = list[Made]  # the failing case comes last, after any that must run before it


class Exhausted(Exception):
    """Raised by `reproduce` to end the search."""


class Shrinker:
    """The search for the simplest example of one finding.

    `reproduce` runs an example, and gives the choices that it made if it failed in the same way. By then,
    `choices` must say what each of them is about.
    """

    def __init__(
        self, example: Example, choices: Mapping[str, Choice], reproduce: Callable[[Example], Example | None]
    ) -> None:
        self.example, self._choices, self._reproduce = example, choices, reproduce
        self._tried = {repr(example)}
        self._reseeds = 0

    def shrink(self, is_small: Callable[[], bool], sizes_first: bool = False) -> Example:
        """`is_small` says whether the present example is small enough to stop searching at random.

        `sizes_first` is for an example so large that only a few tries at its own size can be afforded.
        """
        with suppress(Exhausted):
            if sizes_first:
                self.cap_sizes()
            self._repeat(
                *(self.remove_steps, self.simplify_layouts, self.cap_sizes, self.simplify_layouts),
                *(self.drop_dimensions, self.lower_sizes, self.lower_numbers),
                *(self.simplify_sample, self.simplify_values),
            )
            # A bug that needs a tie or a NaN in the right place rarely keeps it when a size changes.
            self._reseeds = 10
            if not is_small() and self._values_matter():
                self._repeat(
                    self.cap_sizes,
                    self.lower_numbers,
                    self.lower_sizes,
                    self.drop_dimensions,
                    self.simplify_values,
                )
        return self.example

    def _repeat(self, *passes: Callable[[], None]) -> None:
        """Until none of them makes the example simpler."""
        before = None
        while before != self.example:
            before = self.example
            for shrink_pass in passes:
                shrink_pass()

    def remove_steps(self) -> None:
        """The last first, since nothing depends on it."""
        for name in self._names(Kind.OPTIONAL)[::-1]:
            self._try([{**made, name: 0} if name in made else made for made in self.example])

    def simplify_sample(self) -> None:
        self._lower_each(
            self._names(Kind.SAMPLE), lambda old: sorted({old // 4, old // 2, old * 3 // 4} - {old})
        )

    def cap_sizes(self, caps: Iterable[int] = (0, 1, 2, 3, 7)) -> None:
        """All sizes at once, which gets most of the way in a call or two."""
        any(self._try_cap(Kind.SIZE, cap) for cap in caps)

    def simplify_layouts(self) -> None:
        """The smallest mesh; broadcast before split, and split before partial."""
        self._try_cap(Kind.LAYOUT, 0)
        self.shrink_mesh()
        self._lower_each(self._names(Kind.LAYOUT), lambda old: range(min(old, 3)))

    def shrink_mesh(self) -> None:
        """A mesh with fewer axes keeps the first ones, so each axis is also tried in the first place."""
        axes = {self._choices[name].axis for name in self._names(Kind.LAYOUT)}
        for name in self._names(Kind.MESH):
            any(
                self._try([self._from_axis(made, first) | {name: mesh} for made in self.example])
                for mesh in range(self.example[-1].get(name, 0))
                for first in sorted(axes | {0})
            )

    def _from_axis(self, made: Made, first: int) -> Made:
        """The choices without those of the mesh's axes before `first`."""
        later = {
            name: choice
            for name, choice in self._choices.items()
            if name in made and choice.axis >= first > 0
        }
        renamed = {
            f"{name.removesuffix(str(e.axis))}{e.axis - first}": made[name] for name, e in later.items()
        }
        return made | renamed

    def drop_dimensions(self) -> None:
        self._try_cap(Kind.NDIM, 0)
        for name in self._names(Kind.NDIM):
            for dim in range(self.example[-1].get(name, 0), -1, -1):
                if self.example[-1].get(name):
                    self._try([self._without(made, self._choices[name].tensor, dim) for made in self.example])

    def lower_sizes(self) -> None:
        """Sizes that are equal together first, since an op may need them equal."""
        for size in sorted({self.example[-1].get(name, 0) for name in self._names(Kind.SIZE)}, reverse=True):
            for new in _smaller(size):
                equal = [name for name in self._names(Kind.SIZE) if self.example[-1].get(name) == size]
                if self._try([made | {name: new for name in equal if name in made} for made in self.example]):
                    break
        self._lower_each(self._names(Kind.SIZE), _smaller)

    def lower_numbers(self) -> None:
        self._lower_each(self._names(Kind.ARGUMENT, Kind.SPLIT_DIM, Kind.SPECIAL), _smaller)

    def simplify_values(self) -> None:
        if not self._try_cap(Kind.STYLE, 0):
            self._lower_each(self._names(Kind.STYLE), lambda old: range(min(old, 1)))

    def _values_matter(self) -> bool:
        return any(self._reproduce(self._reseeded(self.example, seed)) is None for seed in (101, 102, 103))

    def _names(self, *kinds: Kind) -> list[str]:
        """Nothing may be known of a recipe's choices, if its case killed the workers at once."""
        names = dict.fromkeys(name for made in self.example for name in made if name in self._choices)
        return [name for name in names if self._choices[name].kind in kinds]

    def _lower_each(self, names: list[str], smaller: Callable[[int], Iterable[int]]) -> None:
        """Lower one choice after another, first in all cases together and then in each alone."""
        everywhere = range(len(self.example))
        for name in names:
            for cases in dict.fromkeys([everywhere, *(range(at, at + 1) for at in everywhere)]):
                for new in smaller(max(self.example[at].get(name, 0) for at in cases)):
                    edited = [
                        {**made, name: min(made[name], new)} if at in cases and name in made else made
                        for at, made in enumerate(self.example)
                    ]
                    if self._try(edited):
                        break

    def _try_cap(self, kind: Kind, cap: int) -> bool:
        names = self._names(kind)
        return self._try([made | {n: min(made[n], cap) for n in names if n in made} for made in self.example])

    def _try(self, candidate: Example) -> bool:
        if candidate == self.example:
            return False
        for variant in (candidate, *(self._reseeded(candidate, seed) for seed in range(self._reseeds))):
            if repr(variant) not in self._tried:
                self._tried.add(repr(variant))
                if (made := self._reproduce(variant)) is not None:
                    self.example = made
                    return True
        return False

    def _reseeded(self, example: Example, seed: int) -> Example:
        return [made | {name: seed for name in self._names(Kind.SEED) if name in made} for made in example]

    def _without(self, made: Made, tensor: str, dim: int) -> Made:
        """The choices without one dimension of a tensor. Its later sizes and its split move down by one."""
        own = {
            name: choice for name, choice in self._choices.items() if choice.tensor == tensor and name in made
        }
        sizes = {choice.dim: made[name] for name, choice in own.items() if choice.kind == Kind.SIZE}
        edited = dict(made)
        for name, choice in own.items():
            if choice.kind == Kind.SIZE and choice.dim >= dim:
                edited[name] = sizes.get(choice.dim + 1, 0)
            elif choice.kind == Kind.NDIM or (choice.kind == Kind.SPLIT_DIM and made[name] > dim):
                edited[name] = max(made[name] - 1, 0)
        return edited


def _smaller(old: int) -> list[int]:
    """The step of 2 and of 4 keeps a size even or uneven."""
    return sorted({new for new in (0, 1, 2, 3, old // 2, old - 4, old - 2, old - 1) if 0 <= new < old})
