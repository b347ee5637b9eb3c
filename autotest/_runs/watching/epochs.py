"""A shuffled order must change with the epoch, and the ranks' parts of an epoch must not overlap."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from autotest._core.findings import name_ranks
from autotest._recording.script.events import Batch, Epoch
from autotest._runs.feeding import Feed
from autotest._runs.sightings import Sighting, Stage, sighting
from autotest._runs.steps import Step
from autotest._runs.watching.layout import Layout

_ENOUGH, _FIRST_INDICES = 8, 64  # for the same order to be no accident; and how many are kept
_LARGEST_DATASET = 1 << 27


@dataclass
class _Pass:
    """One rank's way through a dataset."""

    epoch: Epoch
    first_step: int
    ordinal: int = 0  # among the rank's epochs of that dataset
    previous: list[int] = field(default_factory=list)  # how the epoch before it began, until that is judged
    first: list[int] = field(default_factory=list)
    last_step: int = 0
    count: int = 0
    largest: int = 0  # batch
    is_over: bool = False


class Epochs:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._feeds: dict[int, Feed] = defaultdict(Feed)
        self._passes: dict[tuple[int, str, int], _Pass] = {}  # the latest, by rank and dataset
        # By a group's first rank, dataset and epoch: the samples that some rank has had.
        self._coverage: dict[tuple[int, str, int, int], tuple[np.ndarray, dict[int, _Pass]]] = {}

    def check(self, step: Step) -> Iterator[Sighting]:
        repeating: dict[int, _Pass] = {}
        for rank, own in step.ranks.items():
            for epoch, batch in self._feeds[rank].batches(own):
                current = self._count(step.number, rank, epoch, batch) if epoch.size else None
                if current and (length := min(len(current.first), len(current.previous))) >= _ENOUGH:
                    order = current.first[:length]
                    if order == current.previous[:length] and order != sorted(order):
                        repeating[rank] = current
                    current.previous = []
        for current in list(repeating.values())[:1]:
            first = current.first_step
            head = (
                f"from step {first} on, epoch {current.ordinal + 1} repeats the shuffled order of the "
                "one before"
            )
            advice = "call the sampler's set_epoch before each epoch, and do not seed its generator anew"
            yield sighting(first, Stage.DATA, "data", None, repeating, head, advice)
        yield from self._doubled()

    def _count(self, number: int, rank: int, epoch: Epoch, batch: Batch) -> _Pass | None:
        size, indices = epoch.size or 0, batch.indices or []
        current = last = self._passes.get((rank, epoch.dataset, size))
        if current and current.epoch.number > epoch.number:
            return None
        if current is None or current.epoch is not epoch:
            current = self._passes[rank, epoch.dataset, size] = _Pass(epoch, number)
            if last and (last.is_over or last.last_step > last.first_step):  # it was more than a first look
                current.ordinal, current.previous = last.ordinal + 1, last.first if epoch.is_shuffled else []
        current.first += indices[: _FIRST_INDICES - len(current.first)]
        current.count, current.largest = current.count + len(indices), max(current.largest, len(indices))
        current.last_step, current.is_over = number, batch.is_end
        group = next((group for group in self._layout.data_groups if rank in group), None)
        if group and epoch.is_sharded and size <= _LARGEST_DATASET:
            if (key := (group[0], epoch.dataset, size, current.ordinal)) not in self._coverage:
                self._coverage = {old: entry for old, entry in self._coverage.items() if old[3] >= key[3] - 1}
                self._coverage[key] = np.zeros(size, bool), {}
            self._coverage[key][0][[index for index in indices if 0 <= index < size]] = True
            self._coverage[key][1][rank] = current
        return current

    def _doubled(self) -> Iterator[Sighting]:
        """Padding repeats samples only when all have been given."""
        for key, (seen, passes) in list(self._coverage.items()):
            group = next((group for group in self._layout.data_groups if group[0] == key[0]), [])
            size = key[2]
            if sorted(passes) != group or not all(one.is_over for one in passes.values()):
                continue
            del self._coverage[key]
            given, distinct = sum(one.count for one in passes.values()), int(seen.sum())
            if distinct < min(given, size) and given <= size + sum(one.largest for one in passes.values()):
                first = min(one.first_step for one in passes.values())
                head = (
                    f"in epoch {key[3] + 1}, from step {first} on, {name_ranks(group)} got {given} "
                    f"samples, but only {distinct} different ones of {size}"
                )
                advice = "all ranks must shuffle with one seed, so that their parts do not overlap"
                yield sighting(first, Stage.DATA, "data", None, group, head, advice)
