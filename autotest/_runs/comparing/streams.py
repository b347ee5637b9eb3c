"""The leader's epochs and batches, and how they map to those of the following run.

A *round* is what the leader's data-parallel ranks got at one time. The follower gets each round whole, in
parts, or joined with the next, so that it has the same samples at the end of each step.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from autotest._recording.script.events import Batch, Epoch, Length
from autotest._runs.comparing.samples import data_ranks
from autotest._runs.feeding import Feed
from autotest._runs.recordings import Recorded
from autotest._runs.steps import data_in


@dataclass(frozen=True)
class Plan:
    """What is forced in the following run, and what earlier tries have shown about it."""

    sources: tuple[str, ...] = ()
    scale: Fraction = Fraction(1)  # of the number of batches that a round makes
    positions: Mapping[int, int] = field(default_factory=lambda: {0: 0})  # each rank's part of the data
    by_rank: bool = False  # a step's rounds are joined rank by rank

    @property
    def parts(self) -> int:
        return len(set(self.positions.values())) or 1

    def per_round(self, own_rows: int, round_rows: Sequence[int]) -> Fraction:
        """A script that sizes its batch by the number of ranks keeps its size. A fixed size has to change."""
        is_fixed = own_rows == round_rows[0] or not own_rows
        return (
            Fraction(self.parts) if is_fixed else Fraction(sum(round_rows), own_rows).limit_denominator(64)
        ) * self.scale

    def share(self, number: int, rank: int, per_round: Fraction) -> tuple[range, int, int]:
        """The rounds that a rank's n-th batch comes from, and which of how many parts of them it is."""
        group, part = divmod(number * self.parts + self.positions.get(rank, 0), per_round.numerator)
        return (
            range(group * per_round.denominator, (group + 1) * per_round.denominator),
            part,
            per_round.numerator,
        )


def rows_in(batch: Batch) -> int:
    lengths = (value.seen.shape[0] for value in batch.tensors if value.seen and value.seen.shape)
    return len(batch.indices) if batch.indices else next(lengths, 0)


@dataclass
class Pass:
    """One training epoch of the leader."""

    epoch: Epoch
    by_rank: dict[int, list[Batch]] = field(default_factory=lambda: defaultdict(list))
    has_ended: bool = False

    def round(self, number: int) -> list[Batch]:
        """Ranks may all load the same batch, and then each take its rows or its part of the sequence."""
        own = [batches[number] for batches in self.by_rank.values() if number < len(batches)]
        digests = {tuple(value.seen.digest for value in batch.tensors if value.seen) for batch in own}
        is_one = len(digests) == 1 and any(digests) and all(batch.indices == own[0].indices for batch in own)
        return own[:1] if is_one else own

    @property
    def samples(self) -> int:
        return sum(rows_in(batch) for batches in self.by_rank.values() for batch in batches)

    def ends_before(self, batches: Sequence[Batch]) -> bool:
        """Whether it is over, or has too few samples left for such a round."""
        size = self.epoch.size
        return self.has_ended or bool(size and self.samples + sum(map(rows_in, batches)) > size)


class Loaders:
    """The leader's epochs, in the order in which its first rank began them. None stands for an evaluation."""

    def __init__(self, leader: Recorded) -> None:
        self.epochs: list[tuple[Epoch, Pass | None]] = []
        self.lengths: dict[str, int] = {}
        cut = (leader.resumes_at or len(leader.steps) + 1) - 1
        for steps in filter(None, (leader.steps[:cut], leader.steps[cut:])):
            self._add(
                Recorded(leader.command, leader.world, leader.store, steps),
                is_resumed=bool(leader.resumes_at),
            )

    def _add(self, run: Recorded, is_resumed: bool) -> None:
        ranks = data_ranks(run.steps[0]) or list(run.steps[0].ranks)[:1]
        passes = dict[tuple[str, int], Pass]()
        self.parts, numbers = len(ranks), dict[int, Pass]()
        for rank in ranks:
            owns = [step.ranks[rank] for step in run.steps if rank in step.ranks]
            feed, ordinals = Feed(), defaultdict[str, dict[int, int]](dict)
            batches = [entry for own in owns for entry in feed.batches(own, is_inference=not run.trains)]
            used = {
                seen.digest for own in owns for call in own.calls for _, seen in data_in(call) if seen.variety
            }
            is_used = {
                id(batch): any(v.seen and v.seen.digest in used for v in batch.tensors)
                for _, batch in batches
            }
            for epoch, batch in batches:
                if is_resumed and any(is_used.values()) and not (batch.is_end or is_used[id(batch)]):
                    continue  # it was fetched ahead and lost, or skipped
                own = ordinals[epoch.dataset]
                current = passes.setdefault(
                    (epoch.dataset, own.setdefault(epoch.number, len(own))), Pass(epoch)
                )
                current.has_ended |= batch.is_end
                current.by_rank[rank] += [] if batch.is_end else [batch]
                if rank == ranks[0]:
                    numbers[epoch.number] = current
        earlier = list(self.epochs)
        for event in (event for step in run.steps for event in step.ranks[ranks[0]].loading):
            if isinstance(event, Length):
                self.lengths.setdefault(event.site, event.batches)
            elif isinstance(event, Epoch) and not self._continues(earlier, numbers.get(event.number)):
                self.epochs.append((event, numbers.get(event.number)))

    def _continues(self, earlier: list[tuple[Epoch, Pass | None]], new: Pass | None) -> bool:
        """Join the first epoch after a resume to the last one before it, unless that was at its end."""
        last = next(
            (old for epoch, old in reversed(earlier) if old and new and epoch.dataset == new.epoch.dataset),
            None,
        )
        if new is None or last is None:
            return False
        earlier.clear()
        if last.ends_before(new.round(0)):
            return False
        length = max(map(len, last.by_rank.values()))
        for rank, batches in new.by_rank.items():
            last.by_rank[rank] += [*[Batch(0, [])] * (length - len(last.by_rank[rank])), *batches]
        last.has_ended = new.has_ended
        return True

    @property
    def passes(self) -> list[Pass]:
        return [current for _, current in self.epochs if current and current.round(0)]

    def counterpart(self, epoch: Epoch, earlier: Sequence[Epoch]) -> Pass | None:
        """`earlier` has the follower's epochs before this one.

        A rank's own part of a dataset has another size.
        """

        def is_alike(other: Epoch, by_size: bool) -> bool:
            return other.size == epoch.size if by_size else (other.size is None) == (epoch.size is None)

        by_size = any(is_alike(other, True) for other, _ in self.epochs)
        theirs = [current for other, current in self.epochs if is_alike(other, by_size)]
        number = sum(is_alike(other, by_size) for other in earlier)
        found = theirs[number] if number < len(theirs) else None
        return found if found and found.round(0) else None

    def length_for(self, event: Length, plan: Plan) -> int | None:
        """If the follower has the same size of batch as each rank of the leader, it is to have as many."""
        theirs, times = self.lengths.get(event.site), self.parts / plan.parts
        if (
            theirs is None
            or times == 1
            or abs(event.batches - theirs * times) >= max(times, 1)
            or event.batches == theirs
        ):
            return None
        return math.ceil(theirs * plan.scale)
