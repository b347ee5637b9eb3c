"""Give each following rank its part of the leader's indices, batches and random data."""

from collections import defaultdict

import torch

from autotest._recording.script.events import Batch, Draw, Epoch, Length, Sampled
from autotest._recording.script.loaders import END
from autotest._recording.script.store import Store
from autotest._runs.comparing import samples
from autotest._runs.comparing.batches import Tensors, joined_part, loaded
from autotest._runs.comparing.padding import Padding
from autotest._runs.comparing.shares import ByRank, Shares
from autotest._runs.comparing.streams import Loaders, Pass, rows_in
from autotest._runs.recordings import Recorded
from autotest._runs.steps import Step


class Dealer:
    def __init__(self, leader: Recorded, shares: Shares, store: Store) -> None:
        self._shares, self._plan, self._store, self._loaders = shares, shares.plan, store, Loaders(leader)
        self._epochs: dict[int, list[Epoch]] = defaultdict(list)  # by the follower's rank
        self._paddings: dict[str, Padding] = defaultdict(Padding)  # by dataset
        self.repeated_sites: set[str] = set()  # where the leader's ranks drew the same for their own samples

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
        ratio = self._shares.ratio(
            current.epoch.size, own_rows, [rows_in(batch) for batch in current.round(0)]
        )
        rounds, part, parts = self._plan.share(self._shares.turn(rank, type(event), event.epoch), rank, ratio)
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
        padding = self._paddings[current.epoch.dataset]
        padding.learn([loaded(event.tensors, self._store)])
        return joined_part(
            padding.applied([loaded(own.tensors, self._store) for own in batches]), part, parts
        )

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
            number = self._shares.turn(rank, step.number, stream, "whole")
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
        items: ByRank = [[{"": self._store.get(seen.file or "")} for seen in draws] for draws in by_rank]
        ratio = self._shares.ratio(stream, shape[dims[0]], [draws[0].shape[dims[0]] for draws in by_rank])
        number = self._shares.turn(rank, step.number, stream)
        return self._shares.part(rank, number, ratio, items, dims[0]).get("")
