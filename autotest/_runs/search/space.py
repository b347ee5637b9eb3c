"""The settings of a search, their combinations, and the commands that those stand for."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from autotest._engine import parsing
from autotest._runs.commands import Command

RANKS = "ranks"
Combination = tuple[int, ...]  # for each setting, the index of its value
Choice = tuple[int, int]  # the indices of a setting and of its value
Pair = tuple[Choice, Choice]

_MOST_SETTINGS = 24
_MOST_PAIRS = 100_000
_MOST_RANKS = 64
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_NUMBER = re.compile(r"-?[\d.]+(e-?\d+)?")
_PLACEHOLDER = re.compile(rf"\{{({_NAME.pattern})\}}")
_LAUNCHERS = {"torchrun", "torch.distributed.run", "accelerate", "deepspeed", "srun", "mpirun", "mpiexec"}
_SET_FOR_EACH_RANK = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}


@dataclass(frozen=True)
class Setting:
    name: str
    values: tuple[str, ...]
    is_for_both: bool = False  # else the reference takes the first value

    @classmethod
    def parse(cls, text: str, is_for_both: bool = False) -> "Setting":
        """From `NAME=a,b`, where a backslash makes a comma part of a value. Raises `ValueError`."""
        name, equals, listed = text.partition("=")
        if not equals or not _NAME.fullmatch(name):
            raise ValueError("must be NAME=a,b, with a name of letters, digits and underscores")
        if name == "tmp":
            raise ValueError("{tmp} stands for an empty folder, so a setting needs another name")
        values = [value.replace("\\,", ",") for value in re.split(r"(?<!\\),", listed)]
        if name == RANKS:
            try:
                values = [str(parsing.whole(1, _MOST_RANKS)(value.strip())) for value in values]
            except ValueError as error:
                raise ValueError(f"each number of ranks {error}") from None
        if twice := [value for at, value in enumerate(values) if value in values[:at]]:
            raise ValueError(f"has the value {twice[0]!r} twice")
        if len(values) < 2 and not is_for_both:
            raise ValueError("needs the reference's value, and at least one more after a comma")
        return cls(name, tuple(values), is_for_both)

    @property
    def is_numeric(self) -> bool:
        return all(_NUMBER.fullmatch(value) for value in self.values)


@dataclass(frozen=True)
class Space:
    """All combinations of the settings. Making one raises `ValueError` if those do not fit the command."""

    settings: Sequence[Setting]
    command: Command  # with its placeholders

    def __post_init__(self) -> None:
        names = [setting.name for setting in self.settings]
        if all(setting.is_for_both for setting in self.settings):
            raise ValueError("give at least one --vary, or each run would be compared with itself")
        if len(names) > _MOST_SETTINGS:
            raise ValueError(f"{len(names)} settings are past the limit of {_MOST_SETTINGS}")
        if self.pair_count > _MOST_PAIRS:
            raise ValueError(f"{self.pair_count:,} pairs of values are past the limit of {_MOST_PAIRS:,}")
        if RANKS in names and self.command.ranks is not None:
            raise ValueError("--ranks fixes the number of ranks, so `ranks` cannot be a setting too")
        starts_ranks = RANKS in names or self.command.ranks is not None
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"the setting {name} is given twice")
            if name in self.command.env and not self._is_in_command(name):
                raise ValueError(f"{name} is a setting, and the command sets it too")
            if name in _SET_FOR_EACH_RANK and starts_ranks and not self._is_in_command(name):
                raise ValueError(f"autotest sets {name} for each rank; the number of ranks is `ranks`")

    @property
    def size(self) -> int:
        return math.prod(len(setting.values) for setting in self.settings)

    @property
    def pair_count(self) -> int:
        return sum(
            len(one.values) * len(other.values) for one, other in itertools.combinations(self.settings, 2)
        )

    def pairs(self) -> Iterator[Pair]:
        choices = [[(at, value) for value in range(len(own.values))] for at, own in enumerate(self.settings)]
        for one, other in itertools.combinations(choices, 2):
            yield from itertools.product(one, other)

    def single_changes(self) -> Iterator[Combination]:
        """Each value of each setting, among first values."""
        for at, setting in enumerate(self.settings):
            for value in range(len(setting.values)):
                yield tuple(value if other == at else 0 for other in range(len(self.settings)))

    def references(self) -> Iterator[Combination]:
        return itertools.product(*(range(len(own.values) if own.is_for_both else 1) for own in self.settings))

    def reference_of(self, combination: Combination) -> Combination:
        return keeping(combination, (at for at, own in enumerate(self.settings) if own.is_for_both))

    def compared_with(self, reference: Combination) -> Iterator[Combination]:
        """The combinations that have this reference, which is the first of them."""
        settings = zip(self.settings, reference, strict=True)
        return itertools.product(
            *([at] if own.is_for_both else range(len(own.values)) for own, at in settings)
        )

    def values(self, combination: Combination) -> dict[str, str]:
        return {own.name: own.values[at] for own, at in zip(self.settings, combination, strict=True)}

    def changed_values(self, combination: Combination) -> dict[str, str]:
        """Without the first values."""
        return {own.name: own.values[at] for own, at in zip(self.settings, combination, strict=True) if at}

    def name(self, combination: Combination) -> str:
        return settings_text(self.values(combination))

    def command_of(self, combination: Combination) -> Command:
        """A value is put in as text, and is not searched for placeholders of other settings."""
        values = self.values(combination)

        def fill(word: str) -> str:
            return _PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), word)

        env = {name: fill(value) for name, value in self.command.env.items()}
        env |= {
            name: value for name, value in values.items() if name != RANKS and not self._is_in_command(name)
        }
        ranks = int(values[RANKS]) if RANKS in values and not self._launches_ranks else self.command.ranks
        return Command(tuple(map(fill, self.command.words)), env, ranks)

    def compare_words(self, combination: Combination, options: Sequence[str] = ()) -> list[str]:
        """The `autotest compare` command for this combination alone."""
        run, reference = self.command_of(combination), self.command_of(self.reference_of(combination))
        words = ["autotest", "compare", *options]
        if run.ranks is not None:
            words += ["--ranks", str(run.ranks), "--reference-ranks", str(reference.ranks)]
        return [*words, "--reference", str(reference), "--", *run.typed]

    def _is_in_command(self, name: str) -> bool:
        return self.command.mentions(f"{{{name}}}")

    @property
    def _launches_ranks(self) -> bool:
        """As in `torchrun --nproc_per_node {ranks}`, which must be started only once."""
        before = itertools.takewhile(lambda word: f"{{{RANKS}}}" not in word, self.command.words)
        return self._is_in_command(RANKS) and any(PurePath(word).name in _LAUNCHERS for word in before)


def settings_text(values: dict[str, str]) -> str:
    return ",".join(f"{name}={value}".replace(",", "\\,") for name, value in values.items())


def pairs_in(combination: Combination) -> Iterator[Pair]:
    return itertools.combinations(enumerate(combination), 2)


def changed(combination: Combination) -> list[int]:
    """The settings that do not have their first value."""
    return [at for at, value in enumerate(combination) if value]


def keeping(combination: Combination, settings: Iterable[int]) -> Combination:
    """All other settings go back to their first value."""
    kept = set(settings)
    return tuple(value if at in kept else 0 for at, value in enumerate(combination))


def is_within(smaller: Combination, larger: Combination) -> bool:
    """Whether `larger` has every change that `smaller` has."""
    return all(value in (0, other) for value, other in zip(smaller, larger, strict=True))
