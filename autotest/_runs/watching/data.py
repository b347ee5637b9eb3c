"""Data-parallel ranks must get different samples."""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator

from autotest._core.findings import name_ranks
from autotest._runs.sightings import Sighting, Stage, sighting
from autotest._runs.steps import RankStep, Step, data_in, digests_in
from autotest._runs.watching.layout import Layout, data_digests

Batches = dict[int, list[tuple[str, ...]]]  # by rank
_ENOUGH = 8  # numbers, for their being equal to be no accident
_IN_A_ROW = 3  # steps in which a pattern must show, since ranks that sample freely meet now and then
_REMEMBERED = 2048  # batches


def telling_batches(own: RankStep) -> list[tuple[str, ...]]:
    """The digests of each call whose data two ranks cannot have by accident."""
    return [
        digests_in(call)
        for call in own.data_calls()
        if any(
            seen.variety == 2 or (seen.variety and math.prod(seen.shape) >= _ENOUGH)
            for value, seen in data_in(call)
            if not value.needs_gradient or not own.is_early_stage
        )
    ]


def _samples(own: RankStep, last_data: Collection[str]) -> list[tuple[str, ...]]:
    """Without those that come again in each step, such as the prompts of all classes."""
    samples: list[tuple[str, ...]] = []
    for call in own.data_calls():
        if all(seen.digest in last_data for _, seen in data_in(call)):
            continue
        columns = [seen.rows for _, seen in data_in(call) if seen.rows]
        samples += zip(*(rows for rows in columns if len(rows) == len(columns[0])), strict=True)
    return samples


def _outputs(own: RankStep) -> list[str]:
    return [value.seen.digest for call in own.fed_calls() for value in call.layers[-1].outputs if value.seen]


class SharedSamples:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._recent: OrderedDict[tuple[str, ...], list[int]] = OrderedDict()  # by batch: who has had it
        self._last: dict[int, tuple[str, ...]] = {}  # each rank's data in the step before
        self._streaks: dict[str, list[tuple[int, object]]] = defaultdict(list)
        self._doubts: dict[str, None] = {}

    def check(self, step: Step) -> Iterator[Sighting]:
        batches = {rank: telling_batches(own) for rank, own in step.ranks.items()}
        data = {rank: data_digests(own) for rank, own in step.ranks.items() if batches[rank]}
        if not data and len(step.ranks) > 1:
            self._doubts[
                "no model was seen to get data in some steps, so the ranks' data was not checked there"
            ] = None
        groups = [[rank for rank in group if rank in data] for group in self._layout.data_groups]
        for group in groups:
            found = (
                self._same(step, group, data)
                or self._overlap(step, group, batches)
                or self._lagging(step, group, batches)
            )
            if found:
                yield found
                return
        if step.number == 1 and len(set(data.values())) < len(data):
            self._doubts["some ranks get the same data, as tensor-parallel ranks do"] = None
        self._last = data
        for rank, own in batches.items():
            for batch in own:
                if rank not in (holders := self._recent.setdefault(batch, [])):
                    holders.append(rank)
        while len(self._recent) > _REMEMBERED:
            self._recent.popitem(last=False)

    def _same(self, step: Step, group: list[int], data: dict[int, tuple[str, ...]]) -> Sighting | None:
        by_data = defaultdict(list)
        for rank in group:
            by_data[data[rank]].append(rank)
        for ranks in (ranks for ranks in by_data.values() if len(ranks) > 1):
            one, two = (step.ranks[rank] for rank in ranks[:2])
            if _outputs(one) == _outputs(two) and one.losses != two.losses:
                self._doubts[
                    f"{name_ranks(ranks)} give their models the same input, but have other losses"
                ] = None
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

    def _overlap(self, step: Step, group: list[int], batches: Batches) -> Sighting | None:
        """The same places of two ranks' batches have the same samples, step after step."""
        owners, pattern = dict[tuple[str, ...], tuple[int, int]](), []
        for rank in group:
            if len(set(samples := _samples(step.ranks[rank], self._last.get(rank, ())))) < len(samples):
                return None  # so few different samples that some must meet
            for position, sample in enumerate(samples):
                if (first := owners.setdefault(sample, (rank, position)))[0] != rank:
                    pattern.append((first, rank, position))
        is_new = any(batch not in self._recent for rank in group for batch in batches[rank])
        if (first_step := self._streak(f"overlap {group}", step, is_new and pattern)) is None:
            return None
        ranks = sorted({rank for (one, _), two, _ in pattern for rank in (one, two)})
        head = (
            f"from step {first_step} on, {name_ranks(ranks)} have {len(pattern)} sample(s) of each step "
            "in common"
        )
        return sighting(first_step, Stage.DATA, "data", None, ranks, head, "their parts of the batch overlap")

    def _lagging(self, step: Step, group: list[int], batches: Batches) -> Sighting | None:
        """One rank repeats another's batches while new ones still come, so it is not a new epoch."""
        holders = {rank: [self._recent.get(batch, []) for batch in batches[rank]] for rank in group}
        lagging = {rank: own[0] for rank in group for own in holders[rank] if own and rank not in own}
        has_new = any(not any(holders[rank]) for rank in group)
        if (first_step := self._streak(f"lag {group}", step, has_new and list(lagging))) is None:
            return None
        rank, other = next(iter(lagging.items()))
        head = f"from step {first_step} on, rank {rank} gets the batches that rank {other} has had before"
        advice = "a seed such as step + rank does that, and so does one seed for ranks that draw out of step"
        return sighting(first_step, Stage.DATA, "data", None, [rank, other], head, advice)

    def doubts(self) -> list[str]:
        return list(self._doubts)


def parted_inputs(step: Step) -> Iterator[Sighting]:
    """Without steps: ranks that run one model together, and began with one input, must keep to one."""
    # It comes last in the order, since a wrong output of an earlier call would explain it.
    for rank, own in step.ranks.items():
        wrapped = {other for held in own.start.values() for other in held.piece.data_ranks}
        partners = {other for call in own.calls for other in call.talks_with} - wrapped
        for other in sorted(other for other in partners & step.ranks.keys() if other > rank):
            inputs = [
                [[seen.digest for _, seen in data_in(call)] for call in one.calls]
                for one in (own, step.ranks[other])
            ]
            parted = [number for number, (one, two) in enumerate(zip(*inputs, strict=False), 1) if one != two]
            if parted and parted[0] > 1 and inputs[0][0]:
                head = (
                    f"in call {parted[0]}, ranks {rank} and {other} run one model together, but give it "
                    "different inputs"
                )
                found = sighting(
                    1,
                    Stage.UPDATE,
                    "replica",
                    None,
                    [rank, other],
                    head,
                    "ranks that sample with seeds of their own do that",
                )
                found.finding.optimizer_step, found.call = None, parted[0]
                yield found
                return
