"""See which samples each `DataLoader` gives, or make it give the other run's."""

import numbers
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import IterableDataset

from autotest._recording.script.draws import script_frame, site_of
from autotest._recording.script.events import BATCHES, INDICES, Batch, Epoch, Length, Sampled, Shuffle, Value
from autotest._recording.script.probe import Probe
from autotest._recording.script.tensors import local_values, overwrite, tensors_in

END = "end"  # in an answer: the epoch is over


@dataclass
class _Epoch:
    number: int
    has_indices: bool
    ahead: deque[list[int] | None] = field(default_factory=deque)  # workers get their indices early
    has_begun: bool = False


def _samplers(sampler: Any, depth: int = 0) -> Iterator[Any]:
    """The sampler and those that it wraps. None of their code runs, since it may draw random numbers."""
    yield sampler
    for name in ("batch_sampler", "sampler", "_sampler") if depth < 5 else ():
        if (inner := getattr(sampler, "__dict__", {}).get(name)) is not None:
            yield from _samplers(inner, depth + 1)


def _indices(batch: Any) -> list[int] | None:
    if isinstance(batch, list | tuple) and all(isinstance(index, numbers.Integral) for index in batch):
        return [int(index) for index in batch]
    return None


class LoaderWatch:
    def __init__(self, probe: Probe) -> None:
        self._probe, self._count = probe, 0
        self._epochs: weakref.WeakKeyDictionary[Any, _Epoch] = weakref.WeakKeyDictionary()
        self._last: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # epoch, by loader

    def begin(self, iterator: Any, loader: Any) -> None:
        """An iterator with workers is reset while it is made, and again for each epoch if they persist."""
        if iterator in self._epochs and not self._epochs[iterator].has_begun:
            return
        dataset, samplers = loader.dataset, list(_samplers(iterator._index_sampler))
        has_indices = not isinstance(dataset, IterableDataset) and hasattr(type(dataset), "__len__")
        size, self._count = len(dataset) if has_indices else None, self._count + 1
        self._epochs[iterator] = _Epoch(self._count, has_indices)
        names = " ".join(base.__name__ for sampler in samplers for base in type(sampler).__mro__)
        fields = [getattr(sampler, "__dict__", {}) for sampler in samplers]
        is_shuffled = "Random" in names or any(own.get("shuffle") is True for own in fields)
        knows_epoch = "epoch" in fields[-1] or {"epoch", "set_epoch"} & set(dir(type(samplers[-1])))
        is_shuffled |= bool(knows_epoch) and "shuffle" not in fields[-1]
        is_sharded = ("Distributed" in names or "Shard" in names) and not any(
            own.get("replacement") for own in fields
        )
        previous, self._last[loader] = self._last.get(loader, 0), self._count
        name, workers = type(dataset).__name__, loader.num_workers
        self._probe.emit(Epoch(self._count, name, size, is_shuffled, is_sharded, previous, workers))

    def sampled(self, iterator: Any, batch: Any) -> Any:
        """`batch` is `END` if the sampler has run out. Returns what to go on with, or None for the same."""
        if (epoch := self._epochs.get(iterator)) is None or not epoch.has_indices:
            return None
        indices, taken, epoch.has_begun = _indices(batch), None, True
        if self._probe.asks_for(INDICES) and (indices is not None or batch is END):
            taken = self._probe.ask(Sampled(epoch.number, indices)).value
        if taken == END:
            return END
        if taken is not None or batch is not END:
            epoch.ahead.append(taken or indices)
        return taken

    def gave(self, iterator: Any, batch: Any) -> bool:
        """`batch` is `END` if there was none left. True if the epoch must end here."""
        probe = self._probe
        if (epoch := self._epochs.get(iterator)) is None:
            return False
        epoch.has_begun = True
        if batch is END:
            probe.emit(Batch(epoch.number, is_end=True))
            return False
        event = Batch(epoch.number, epoch.ahead.popleft() if epoch.ahead else None)
        tensors = dict(tensors_in(batch)) if probe.records() else {}
        for path, tensor in tensors.items():
            if (values := local_values(tensor)) is not None:
                event.tensors.append(Value(path, 0, probe.see(values, True)))
        if not probe.asks_for(BATCHES):
            probe.emit(event)
            return False
        answer = probe.ask(event)
        for path, file in answer.files.items():
            overwrite(tensors[path], probe.store.get(file))
        return answer.value == END

    def shuffled(self, order: torch.Tensor) -> None:
        """A script may shuffle by hand, or in a dataset or a sampler of its own."""
        if not self._probe.depth and (values := local_values(order)) is not None:
            self._probe.emit(Shuffle(self._probe.see(values, False)))

    def measured(self, batches: int) -> int | None:
        """A schedule often goes by the number of batches. Returns the other run's, if that is to be used."""
        if not self._probe.records() or (frame := script_frame()) is None:
            return None
        event = Length(site_of(frame), batches)
        if self._probe.asks_for(INDICES):
            return self._probe.ask(event).value
        self._probe.emit(event)
        return None
