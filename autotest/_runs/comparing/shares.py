"""Count what a following run has asked for, and work out which part of the leader's rounds is next."""

from collections import Counter
from collections.abc import Callable
from fractions import Fraction

from autotest._runs.comparing.batches import Tensors, joined_part
from autotest._runs.comparing.streams import Plan

ByRank = list[list[Tensors]]  # what each data-parallel rank of the leader had in one step


class Shares:
    """A *stream* is one source of data, such as a loader or a line that draws numbers."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._counts = Counter[tuple[object, ...]]()  # of questions
        self._ratios: dict[object, Fraction] = {}  # by stream
        self.growth = Fraction(1)  # of the follower's batch

    def turn(self, *question: object) -> int:
        """How often it has been asked before."""
        self._counts[question] += 1
        return self._counts[question] - 1

    def ratio(self, stream: object, own_rows: int, round_rows: list[int]) -> Fraction:
        """The follower's batches for each round, as at the stream's start, since a last one may be short."""
        if stream not in self._ratios:
            self._ratios[stream] = self.plan.per_round(own_rows, round_rows)
            if own_rows and self.growth == 1:  # later streams get the batch that has grown
                self.growth = (sum(round_rows) / self._ratios[stream] / own_rows).limit_denominator(64)
        return self._ratios[stream]

    def part(
        self,
        rank: int,
        number: int,
        ratio: Fraction,
        by_rank: ByRank,
        dim: int = 0,
        pad: Callable[[list[Tensors]], list[Tensors]] = list,
    ) -> Tensors:
        """What a following rank gets as its n-th batch of the step."""
        total = ratio * max(map(len, by_rank))
        if self.plan.by_rank and total.denominator == 1:
            part = self.plan.positions.get(rank, 0) * (int(total) // self.plan.parts) + number
            batches = [batch for own in by_rank for batch in own]
            return joined_part(pad(batches), part, int(total), dim) if part < total else {}
        rounds, part, parts = self.plan.share(number, rank, ratio)
        batches = [own[one] for one in rounds for own in by_rank if one < len(own)]
        return joined_part(pad(batches), part, parts, dim) if batches else {}
