"""Data-parallel ranks must get different samples, and a shuffled order must change with the epoch."""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from autotest._core.findings import name_ranks
from autotest._recording.script.events import Batch, Call, Epoch
from autotest._runs.sightings import Sighting, Stage, sighting
from autotest._runs.steps import RankStep, Step, data_in
from autotest._runs.watching.layout import Layout, data_digests

_ENOUGH = 8  # numbers or indices, for their being equal to be no accident
_IN_A_ROW = 3  # steps in which a pattern must show, since ranks that sample freely meet now and then
_REMEMBERED, _FIRST_INDICES, _LARGEST_DATASET = 1024, 64, 1 << 27


def _is_telling(own: RankStep) -> bool:
    data = [seen for call in own.data_calls() for value, seen in data_in(call) if not value.needs_gradient or not own.is_early_stage]
    return any(seen.variety == 2 or (seen.variety and math.prod(seen.shape) >= _ENOUGH) for seen in data)


def _samples(own: RankStep) -> list[tuple[str, ...]]:
    samples: list[tuple[str, ...]] = []
    for call in own.data_calls():
        columns = [seen.rows for _, seen in data_in(call) if seen.rows]
        samples += zip(*(rows for rows in columns if len(rows) == len(columns[0])), strict=True)
    return samples


def _outputs(own: RankStep) -> list[str]:
    return [value.seen.digest for call in own.fed_calls() for value in call.layers[-1].outputs if value.seen]


class SharedSamples:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._recent: OrderedDict[tuple[str, ...], tuple[int, int]] = OrderedDict()  # by data: step and rank
        self._streaks: dict[str, list[tuple[int, object]]] = defaultdict(list)
        self._doubts: dict[str, None] = {}

    def check(self, step: Step) -> Iterator[Sighting]:
        data = {rank: data_digests(own) for rank, own in step.ranks.items() if _is_telling(own)}
        if not data and len(step.ranks) > 1:
            self._doubts["no model was seen to get data in some steps, so the ranks' data was not checked there"] = None
        groups = [[rank for rank in group if rank in data] for group in self._layout.data_groups]
        for group in groups:
            found = self._same(step, group, data) or self._overlap(step, group) or self._lagging(step, group, data)
            if found:
                yield found
                return
        if step.number == 1 and len(set(data.values())) < len(data):
            self._doubts["some ranks get the same data, as tensor-parallel ranks do"] = None
        for rank, digests in data.items():
            self._recent.setdefault(digests, (step.number, rank))
        while len(self._recent) > _REMEMBERED:
            self._recent.popitem(last=False)

    def _same(self, step: Step, group: list[int], data: dict[int, tuple[str, ...]]) -> Sighting | None:
        by_data = defaultdict(list)
        for rank in group:
            by_data[data[rank]].append(rank)
        for ranks in (ranks for ranks in by_data.values() if len(ranks) > 1):
            one, two = (step.ranks[rank] for rank in ranks[:2])
            if _outputs(one) == _outputs(two) and one.losses != two.losses:
                self._doubts[f"{name_ranks(ranks)} give their models the same input, but have other losses"] = None
                continue
            head = f"in step {step.number}, {name_ranks(ranks)} are data-parallel, but got the same samples"
            advice = "each needs its own part of the data, as from a DistributedSampler or a prepared loader"
            return sighting(step.number, Stage.DATA, "data", None, ranks, head, advice)
        return None

    def _streak(self, name: str, step: Step, pattern: object) -> int | None:
        """The first step of a pattern that has just shown often enough in a row."""
        streak = self._streaks[name]
        if not pattern or (streak and streak[-1] != (step.number - 1, pattern)):
            streak.clear()
        if pattern:
            streak.append((step.number, pattern))
        return streak[0][0] if len(streak) >= _IN_A_ROW else None

    def _overlap(self, step: Step, group: list[int]) -> Sighting | None:
        """The same places of two ranks' batches have the same samples, step after step."""
        owners, pattern = dict[tuple[str, ...], tuple[int, int]](), []
        for rank in group:
            if len(set(samples := _samples(step.ranks[rank]))) < len(samples):
                return None  # so few different samples that some must meet
            for position, sample in enumerate(samples):
                if (first := owners.setdefault(sample, (rank, position)))[0] != rank:
                    pattern.append((first, rank, position))
        is_new = any(data_digests(step.ranks[rank]) not in self._recent for rank in group)
        if (first_step := self._streak(f"overlap {group}", step, is_new and pattern)) is None:
            return None
        ranks = sorted({rank for (one, _), two, _ in pattern for rank in (one, two)})
        head = f"from step {first_step} on, {name_ranks(ranks)} have {len(pattern)} sample(s) of each step in common"
        return sighting(first_step, Stage.DATA, "data", None, ranks, head, "their parts of the batch overlap")

    def _lagging(self, step: Step, group: list[int], data: dict[int, tuple[str, ...]]) -> Sighting | None:
        """One rank repeats another's batches while new ones still come, so it is not a new epoch."""
        earlier = {rank: self._recent[data[rank]] for rank in group if data[rank] in self._recent}
        pattern = [(rank, other) for rank, (_, other) in earlier.items() if other != rank]
        if (first_step := self._streak(f"lag {group}", step, len(earlier) < len(group) and [rank for rank, _ in pattern])) is None:
            return None
        rank, other = pattern[0]
        head = f"from step {first_step} on, rank {rank} gets the batches that rank {other} has had before"
        return sighting(first_step, Stage.DATA, "data", None, [rank, other], head, "a seed such as step + rank does that")

    def doubts(self) -> list[str]:
        return list(self._doubts)


@dataclass
class _Pass:
    """One rank's way through a dataset."""

    epoch: Epoch
    ordinal: int = 0  # among the rank's training epochs of that dataset
    first_step: int | None = None  # that it fed
    steps: set[int] = field(default_factory=set)  # the first two
    first: list[int] = field(default_factory=list)
    count: int = 0
    largest: int = 0  # batch
    previous: "list[int] | None" = None  # how the epoch before it began
    is_over: bool = False
    is_judged: bool = False


class Epochs:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._passes: dict[int, OrderedDict[int, _Pass]] = defaultdict(OrderedDict)
        self._unused: dict[int, list[tuple[_Pass, list[int]]]] = defaultdict(list)  # batches since the last call
        self._last: dict[tuple[int, str, int | None], _Pass] = {}
        self._coverage: dict[tuple[int, str, int, int], tuple[np.ndarray, dict[int, _Pass]]] = {}

    def check(self, step: Step) -> Iterator[Sighting]:
        repeating: dict[int, _Pass] = {}
        for rank, own in step.ranks.items():
            self._follow(step.number, rank, own)
            for current in self._passes[rank].values():
                length = min(len(current.first), len(current.previous or ()))
                if length >= _ENOUGH and not current.is_judged:
                    current.is_judged = True
                    if current.first[:length] == (current.previous or [])[:length]:
                        repeating[rank] = current
        for current in list(repeating.values())[:1]:
            yield sighting(
                current.first_step or step.number,
                Stage.DATA,
                "data",
                None,
                repeating,
                f"from step {current.first_step} on, epoch {current.ordinal + 1} repeats the shuffled order of the one before",
                "call the sampler's set_epoch before each epoch, and do not seed its generator anew",
            )
        yield from self._doubled(step)

    def _follow(self, number: int, rank: int, own: RankStep) -> None:
        """A batch is training data if the next model that is called feeds the loss."""
        passes, data_calls = self._passes[rank], {call.number for call in own.data_calls(with_skipped=True)}
        data_calls |= {call.number for call in own.fed_calls(with_skipped=True)}
        for event in own.loading:
            if isinstance(event, Epoch):
                passes[event.number] = _Pass(event)
                while len(passes) > 16:
                    del passes[next((old for old, one in passes.items() if one.first_step is None or one.is_over), next(iter(passes)))]
            elif isinstance(event, Batch) and (current := passes.get(event.epoch)):
                current.is_over |= event.is_end
                if current.first_step is not None and event.indices:
                    self._count(number, rank, current, event.indices)
                elif event.indices:
                    self._unused[rank] = [*self._unused[rank][-256:], (current, event.indices)]
            elif isinstance(event, Call) and (event.has_grad or event.number in data_calls or len(self._unused[rank]) > 256):
                unused, self._unused[rank] = self._unused[rank], []
                latest = {(one.epoch.dataset, one.epoch.size): one for one, _ in unused}
                for current, indices in unused if event.number in data_calls else ():
                    if not current.is_over or len(latest) == 1:
                        self._count(number, rank, current, indices)

    def _count(self, number: int, rank: int, current: _Pass, indices: list[int]) -> None:
        epoch = current.epoch
        if current.first_step is None:
            current.first_step, last = number, self._last.get(dataset := (rank, epoch.dataset, epoch.size))
            if last and (last.is_over or len(last.steps) > 1):
                current.ordinal, current.previous = last.ordinal + 1, last.first if epoch.is_shuffled and last.is_over_or_left else None
            self._last[dataset] = current
        current.first += indices[: _FIRST_INDICES - len(current.first)]
        current.count, current.largest = current.count + len(indices), max(current.largest, len(indices))
        if len(current.steps) < 2:
            current.steps.add(number)
        group = next((group for group in self._layout.data_groups if rank in group), None)
        if group and epoch.is_sharded and epoch.size and epoch.size <= _LARGEST_DATASET:
            key = group[0], epoch.dataset, epoch.size, current.ordinal
            if key not in self._coverage:
                self._coverage = {old: entry for old, entry in self._coverage.items() if old[3] >= key[3] - 1}
                self._coverage[key] = np.zeros(epoch.size, bool), {}
            self._coverage[key][0][[index for index in indices if 0 <= index < epoch.size]] = True
            self._coverage[key][1][rank] = current

    def _doubled(self, step: Step) -> Iterator[Sighting]:
        """Padding repeats less than a batch for each rank. Ranks that go through all of a dataset each have their own."""
        for key, (seen, passes) in list(self._coverage.items()):
            group, size = next((group for group in self._layout.data_groups if group[0] == key[0]), []), key[2]
            if len(passes) < len(group) or not all(one.is_over for one in passes.values()):
                continue
            del self._coverage[key]
            given, distinct = sum(one.count for one in passes.values()), int(seen.sum())
            padding = sum(one.largest for one in passes.values())
            is_doubled = distinct < min(given, size) and given <= size + padding and max(one.count for one in passes.values()) < size
            if is_doubled and group:
                first = min(one.first_step or step.number for one in passes.values())
                head = f"in epoch {key[3] + 1}, from step {first} on, {name_ranks(group)} got {given} samples, but only {distinct} different ones of {size}"
                advice = "each rank must shuffle with the same seed, so that their parts do not overlap"
                yield sighting(first, Stage.DATA, "data", None, group, head, advice)
