"""Give each sample of the follower the random numbers that the leader's model drew for it, as for dropout."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from autotest._recording.script.events import Calling, Draw
from autotest._recording.script.store import Store
from autotest._runs.comparing import samples
from autotest._runs.comparing.samples import Sample
from autotest._runs.steps import Step


@dataclass
class _Call:
    """The present one of a following rank."""

    rows: list[Sample] = field(default_factory=list)  # the leader's sample for each; none unless all have one
    draws: Counter[str] = field(default_factory=Counter)  # so far, by op


class ModelDraws:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._calls: dict[int, _Call] = defaultdict(_Call)
        self._used: dict[int, set[Sample]] = defaultdict(set)
        self._pool: tuple[object, samples.Pool] | None = None
        self.unmatched: dict[int, set[str]] = defaultdict(set)  # by step, the ops that were not followed

    def begin_call(self, rank: int, step: Step, event: Calling, forced: Mapping[str, torch.Tensor]) -> None:
        """`forced` has the arguments that replace the call's own."""
        self._calls[rank] = _Call()
        if not any(draw.call is not None for theirs in step.ranks.values() for draw in theirs.draws):
            return
        if tensors := {path: forced[path] for path in samples.batched(event.layer) if path in forced}:
            own = samples.rows_of(tensors, rank, event.number)
        else:
            own = samples.samples_in(event.layer, rank, event.number, self._store)
        self._calls[rank].rows = self._located(rank, step, event.layer.name, own)

    def _located(self, rank: int, step: Step, name: str, own: list[Sample]) -> list[Sample]:
        """A rank of the leader with the same number comes first, since each may draw for its own shard."""
        if self._pool is None or self._pool[0] != (step.number, name):
            theirs = samples.samples_of(step, self._store, {name}, step.ranks)
            self._pool = (step.number, name), samples.Pool(theirs, samples.precision_of(step))
        used, found = self._used[rank], []
        for sample in own:
            if not (equal := self._pool[1].equal_to(sample)):
                return []
            found.append(min(equal, key=lambda one: (one in used, one.rank != rank)))
            used.add(found[-1])
        return found

    def drawn(self, rank: int, step: Step, event: Draw) -> torch.Tensor | None:
        """If the leader drew nothing for a sample, that is a difference, and no draw that is unmatched."""
        call, op, shape = self._calls[rank], event.label.partition("(")[0], event.seen.shape
        rows, number = call.rows, call.draws[op]
        call.draws[op] += 1
        drawn: dict[tuple[int, int], torch.Tensor] = {}  # by the leader's rank and call
        for theirs, their_call in dict.fromkeys((sample.rank, sample.call) for sample in rows):
            draws = step.ranks[theirs].draws
            draws = [draw for draw in draws if draw.call == their_call and draw.label.startswith(op)]
            if number < len(draws) and (file := draws[number].seen.file):
                drawn[theirs, their_call] = self._store.get(file)
        tensors = [drawn[place] for sample in rows if (place := (sample.rank, sample.call)) in drawn]
        is_complete = bool(rows) and len(tensors) == len(rows)
        if is_complete and (by_row := _row_by_row(shape, tensors, rows)) is not None:
            return by_row
        fits = is_complete and all(own.shape == shape and torch.equal(own, tensors[0]) for own in tensors)
        is_same_call = len(drawn) == 1 and [sample.row for sample in rows] == list(range(rows[0].rows))
        has_drawn = all(step.ranks[sample.rank].has_drawn for sample in rows) and step.has_drawn
        if has_drawn and not (fits and is_same_call):
            self.unmatched[step.number].add(op)
        return tensors[0] if fits else None


def _row_by_row(shape: tuple[int, ...], drawn: list[torch.Tensor], rows: list[Sample]) -> torch.Tensor | None:
    """Each sample may have several rows of a draw, such as one for each head."""
    if not shape or shape[0] % len(rows):
        return None
    count, pairs = shape[0] // len(rows), list(zip(drawn, rows, strict=True))
    if any(own.shape != (count * sample.rows, *shape[1:]) for own, sample in pairs):
        return None
    return torch.cat([own[sample.row * count :][:count] for own, sample in pairs])
