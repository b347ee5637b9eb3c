"""Give each following rank its part of the arguments of the leader's models, and of its losses' targets."""

from collections import defaultdict
from dataclasses import dataclass
from fractions import Fraction

import torch

from autotest._recording.script.events import Call, Calling, Labels, Layer
from autotest._recording.script.store import Store
from autotest._runs.comparing import samples
from autotest._runs.comparing.batches import Tensors, loaded
from autotest._runs.comparing.padding import Padding
from autotest._runs.comparing.shares import ByRank, Shares
from autotest._runs.steps import RankStep, Step


def _form(layer: Layer) -> tuple[object, ...]:
    """What two calls of one model have in common, whatever their samples and lengths."""
    for path, seen in samples.batched(layer).items():
        return path, seen.dtype, len(seen.shape), seen.shape[2:]
    return ()


def _rows(batch: Tensors) -> int:
    return max((len(own) for own in batch.values() if own.ndim), default=1) or 1


def _is_split_along_rows(shape: tuple[int, ...], batches: list[Tensors]) -> bool:
    """Whether each of the leader's ranks has a part of each row, as with context parallelism."""
    if len(shape) < 2 or len(batches) < 2:
        return False
    part = (shape[0], shape[1] / len(batches), *shape[2:])
    return all(any(tuple(own.shape) == part for own in batch.values()) for batch in batches)


def _calls_to_deal(step: Step, own: RankStep) -> list[Call]:
    """A model that gets data may also get a leaf that is made from it, as for a gradient penalty."""
    with_data = samples.calls_with_data(step, own, with_skipped=True)
    forms = {(call.layers[-1].name, _form(call.layers[-1])) for call in with_data}
    alike = [call for call in own.fed_calls(True) if (call.layers[-1].name, _form(call.layers[-1])) in forms]
    return sorted({call.number: call for call in (*with_data, *alike)}.values(), key=lambda call: call.number)


def _is_frozen(step: Step, layer: Layer) -> bool:
    calls = [call for own in step.ranks.values() for call in samples.calls_with_data(step, own)]
    return any(not call.has_grad and call.layers[-1].kind == layer.kind for call in calls)


@dataclass
class _Dealt:
    """How a call got its arguments."""

    ratio: Fraction
    padding: Padding
    rows: list[list[int]]  # of the leader's calls, by rank


class Arguments:
    def __init__(self, shares: Shares, store: Store) -> None:
        self._shares, self._store = shares, store
        self._paddings: dict[object, Padding] = defaultdict(Padding)  # by stream
        self._last: dict[int, _Dealt] = {}  # by the follower's rank

    def _of_leader(self, step: Step, event: Calling) -> ByRank:
        by_rank, form = [], _form(event.layer)
        for rank in samples.data_ranks(step):
            calls = (own for own in _calls_to_deal(step, step.ranks[rank]) if own.has_grad == event.has_grad)
            layers = filter(None, (samples.layer_with_data(call, {event.layer.name}) for call in calls))
            by_rank.append([loaded(layer.inputs, self._store) for layer in layers if _form(layer) == form])
        return by_rank

    def of_call(self, rank: int, step: Step, event: Calling) -> Tensors:
        """A call that only evaluates keeps its own."""
        own = next(iter(samples.batched(event.layer).values()), None)
        if own is None or not (event.has_grad or not step.has_stepped or _is_frozen(step, event.layer)):
            return {}
        by_rank, stream = self._of_leader(step, event), (event.layer.name, event.has_grad, _form(event.layer))
        if not by_rank or not all(by_rank) or _is_split_along_rows(own.shape, [one[0] for one in by_rank]):
            return {}
        padding, rows = self._paddings[stream], [list(map(_rows, batches)) for batches in by_rank]
        padding.learn([loaded(event.layer.inputs, self._store), *(one for ones in by_rank for one in ones)])
        ratio = self._shares.ratio(stream, own.shape[0], [counts[0] for counts in rows])
        number = self._shares.turn(rank, step.number, stream)
        if dealt := self._shares.part(rank, number, ratio, by_rank, pad=padding.applied):
            self._last[rank] = _Dealt(ratio, padding, rows)
        else:
            self._last.pop(rank, None)
        return dealt

    def labels(self, rank: int, step: Step, event: Labels) -> torch.Tensor | None:
        """They are dealt as the arguments of the call before them were."""
        if (last := self._last.get(rank)) is None or not event.is_training:
            return None
        by_rank: ByRank = [
            [
                {"": self._store.get(own.seen.file or "")}
                for own in step.ranks[theirs].labels
                if own.loss == event.loss and own.is_training
            ]
            for theirs in samples.data_ranks(step)
        ]
        if not all(by_rank):
            return None
        rows = {
            id(batch): count
            for batches, counts in zip(by_rank, last.rows, strict=False)
            for batch, count in zip(batches, counts, strict=False)
            if len(batches) == len(counts)
        }

        def pad(batches: list[Tensors]) -> list[Tensors]:
            known = [rows[id(batch)] for batch in batches if id(batch) in rows]
            return [{"": own} for own in last.padding.labels([batch[""] for batch in batches], known)]

        number = self._shares.turn(rank, step.number, event.loss)
        return self._shares.part(rank, number, last.ratio, by_rank, pad=pad).get("")
