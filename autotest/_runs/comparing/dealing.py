"""Give each following rank its part of the leader's indices, batches, random data, arguments and labels."""

from collections import Counter, defaultdict
from fractions import Fraction

import torch

from autotest._recording.script.events import Batch, Calling, Draw, Epoch, Labels, Layer, Length, Sampled
from autotest._recording.script.loaders import END
from autotest._recording.script.store import Store
from autotest._runs.comparing import samples
from autotest._runs.comparing.batches import Tensors, joined_part, loaded
from autotest._runs.comparing.streams import Loaders, Pass, Plan, rows_in
from autotest._runs.recordings import Recorded
from autotest._runs.steps import Step


def _form(layer: Layer) -> str:
    """What two calls of one model have in common, whatever their samples and lengths."""
    for path, seen in samples.batched(layer).items():
        return str((path, seen.dtype, len(seen.shape), seen.shape[2:]))
    return ""


def _is_frozen(step: Step, layer: Layer) -> bool:
    calls = [call for own in step.ranks.values() for call in samples.calls_with_data(step, own)]
    return any(not call.has_grad and call.layers[-1].kind == layer.kind for call in calls)


class Dealer:
    """A *stream* is one source of data, such as a loader or a line that draws numbers."""

    def __init__(self, leader: Recorded, plan: Plan, store: Store) -> None:
        self._plan, self._store, self._loaders = plan, store, Loaders(leader)
        self._epochs: dict[int, list[Epoch]] = defaultdict(list)  # by the follower's rank
        self._counts = Counter[tuple[object, ...]]()  # of questions
        self._ratios: dict[object, Fraction] = {}  # by stream: the follower's batches for each round
        self._last_ratios: dict[int, Fraction] = {}  # by rank
        self.repeated_sites: set[str] = set()  # where the leader's ranks drew the same for their own samples
        self.growth = Fraction(1)  # of the follower's batch

    def _turn(self, *question: object) -> int:
        """How often it has been asked before."""
        self._counts[question] += 1
        return self._counts[question] - 1

    def _ratio(self, stream: object, own_rows: int, round_rows: list[int]) -> Fraction:
        """That of a stream's first batch holds for all, since a last one may be short."""
        if stream not in self._ratios:
            self._ratios[stream] = self._plan.per_round(own_rows, round_rows)
            if own_rows:
                self.growth = (sum(round_rows) / self._ratios[stream] / own_rows).limit_denominator(64)
        return self._ratios[stream]

    def begin(self, rank: int, epoch: Epoch) -> None:
        self._epochs[rank].append(epoch)

    def length(self, event: Length) -> int | None:
        return self._loaders.length_for(event, self._plan)

    def _epoch(self, rank: int, number: int) -> tuple[Epoch, Pass | None]:
        """The follower's, and the leader's pass that stands for it."""
        epochs = self._epochs[rank]
        at = next(at for at, epoch in enumerate(epochs) if epoch.number == number)
        return epochs[at], self._loaders.counterpart(epochs[at], epochs[:at])

    def _batches(
        self, rank: int, event: Sampled | Batch, current: Pass, own_rows: int
    ) -> tuple[list[Batch], int, int]:
        """The leader's batches that the next one is cut from, and which of how many parts of them it is."""
        ratio = self._ratio(current.epoch.size, own_rows, [rows_in(batch) for batch in current.round(0)])
        rounds, part, parts = self._plan.share(self._turn(rank, type(event), event.epoch), rank, ratio)
        return [batch for one in rounds for batch in current.round(one) if rows_in(batch)], part, parts

    def indices(self, rank: int, event: Sampled) -> list[int] | str | None:
        """`END` if the epoch is over, and None if the follower is to keep its own."""
        epoch, current = self._epoch(rank, event.epoch)
        if current is None or current.epoch.size != epoch.size or not current.round(0)[0].indices:
            return None
        batches, part, parts = self._batches(rank, event, current, len(event.indices or ()))
        if not batches:
            return END if current.has_ended else None
        indices = torch.tensor([index for batch in batches for index in batch.indices or ()])
        return indices.tensor_split(parts)[part].tolist() or END

    def batch(self, rank: int, event: Batch) -> Tensors | None:
        """None if the epoch is over."""
        if (current := self._epoch(rank, event.epoch)[1]) is None:
            return {}
        batches, part, parts = self._batches(rank, event, current, rows_in(event))
        if not batches:
            return None if current.has_ended else {}
        return joined_part([loaded(batch.tensors, self._store) for batch in batches], part, parts)

    def _dealt(
        self, rank: int, step: Step, stream: object, by_rank: list[list[Tensors]], own_rows: int, dim: int = 0
    ) -> Tensors:
        """The follower's next part of what the leader's ranks had in this step, in this stream."""
        if not by_rank or not all(by_rank):
            return {}
        rows = [max(own.shape[dim] for own in items[0].values() if own.ndim > dim) for items in by_rank]
        ratio = self._last_ratios[rank] = self._ratio(stream, own_rows, rows)
        number, total = self._turn(rank, step.number, stream), ratio * max(map(len, by_rank))
        if self._plan.by_rank and total.denominator == 1:
            part = self._plan.positions.get(rank, 0) * (int(total) // self._plan.parts) + number
            items = [item for items in by_rank for item in items]
            return joined_part(items, part, int(total), dim) if part < total else {}
        rounds, part, parts = self._plan.share(number, rank, ratio)
        items = [items[one] for one in rounds for items in by_rank if one < len(items)]
        return joined_part(items, part, parts, dim) if items else {}

    def drawn(self, rank: int, step: Step, event: Draw) -> torch.Tensor | None:
        """Data that is drawn at random. Its rows are along the dimension that is as long as the batch."""
        ranks, stream, shape = samples.data_ranks(step), (event.site, event.label), event.seen.shape
        by_rank = [
            [draw.seen for draw in draws if draw.call is None and (draw.site, draw.label) == stream]
            for draws in (step.ranks[own].draws for own in ranks)
        ]
        if not by_rank or not all(by_rank) or len((first := by_rank[0][0]).shape) != len(shape):
            return None
        is_shared = len({draws[0].digest for draws in by_rank}) == 1
        if is_shared and (len(ranks) > 1 or self._plan.scale == 1):
            number = self._turn(rank, step.number, stream, "whole")
            if number < len(by_rank[0]) and by_rank[0][number].shape == shape:
                return self._store.get(by_rank[0][number].file or "")
            if number >= len(by_rank[0]) and first.shape == shape:
                return None
        calls = samples.calls_with_data(step, step.ranks[ranks[0]])
        layers = filter(None, map(samples.layer_with_data, calls))
        rows = next((seen.shape[0] for layer in layers for seen in samples.batched(layer).values()), 0)
        dims = [dim for dim, size in enumerate(first.shape) if size != shape[dim]]
        dims = dims or [dim for dim, size in enumerate(shape) if size in (rows, rows * len(calls))]
        if not dims:
            return None
        if is_shared and len(ranks) > 1 and first.variety == 2:
            self.repeated_sites.add(event.site)
        items = [[{"": self._store.get(seen.file or "")} for seen in draws] for draws in by_rank]
        return self._dealt(rank, step, stream, items, shape[dims[0]], dims[0]).get("")

    def arguments(self, rank: int, step: Step, event: Calling) -> Tensors:
        """A call that only evaluates keeps its own."""
        own, form = samples.batched(event.layer), _form(event.layer)
        if not own or not (event.has_grad or not step.has_stepped or _is_frozen(step, event.layer)):
            return {}
        by_rank = []
        for theirs in samples.data_ranks(step):
            calls = samples.calls_with_data(step, step.ranks[theirs], with_skipped=True)
            calls = [call for call in calls if call.has_grad == event.has_grad]
            layers = filter(None, (samples.layer_with_data(call, {event.layer.name}) for call in calls))
            by_rank.append([loaded(layer.inputs, self._store) for layer in layers if _form(layer) == form])
        stream, rows = (event.layer.name, event.has_grad, form), next(iter(own.values())).shape[0]
        if not (dealt := self._dealt(rank, step, stream, by_rank, rows)):
            self._last_ratios.pop(rank, None)  # so it keeps its own labels too
        return dealt

    def labels(self, rank: int, step: Step, event: Labels) -> torch.Tensor | None:
        """They are dealt as the arguments of the call before them were."""
        if rank not in self._last_ratios or not event.is_training:
            return None
        by_rank = [
            [
                {"": self._store.get(own.seen.file or "")}
                for own in step.ranks[theirs].labels
                if own.loss == event.loss and own.is_training
            ]
            for theirs in samples.data_ranks(step)
        ]
        self._ratios[event.loss] = self._last_ratios[rank]
        return self._dealt(rank, step, event.loss, by_rank, 0).get("")
