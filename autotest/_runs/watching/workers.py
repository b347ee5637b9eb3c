"""The workers of a loader must not all read the same part of an iterable dataset."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from autotest._recording.script.events import Batch, Epoch
from autotest._runs.sightings import Sighting, Stage, sighting
from autotest._runs.steps import Step
from autotest._runs.watching.data import telling_batches

_ROUNDS = 2  # of all workers, which show the pattern


@dataclass
class _Stream:
    """The beginning of one rank's first epoch with several workers and no indices."""

    epoch: Epoch
    fetched: int = 0
    batches: list[tuple[str, ...]] = field(default_factory=list)  # that the model has got
    steps: list[int] = field(default_factory=list)  # in which it got each


class Workers:
    """Each worker gives a batch in turn, so every batch then comes as often in a row as there are workers."""

    def __init__(self) -> None:
        self._streams: dict[int, _Stream] = {}

    def check(self, step: Step) -> Iterator[Sighting]:
        repeating = {}
        for rank, own in step.ranks.items():
            for event in own.loading:
                if isinstance(event, Epoch) and event.size is None and event.workers > 1:
                    self._streams.setdefault(rank, _Stream(event))
                elif isinstance(event, Batch) and (stream := self._streams.get(rank)):
                    stream.fetched += event.epoch == stream.epoch.number
            stream = self._streams.get(rank)
            if stream and len(batches := stream.batches) < (count := _ROUNDS * stream.epoch.workers):
                batches += telling_batches(own)
                stream.steps += [step.number] * (len(batches) - len(stream.steps))
                due = [batch for batch in dict.fromkeys(batches) for _ in range(stream.epoch.workers)]
                if stream.fetched >= count <= len(batches) and batches[:count] == due[:count]:
                    repeating[rank] = stream
        for stream in list(repeating.values())[:1]:
            head = f"from step {stream.steps[1]} on, each batch comes {stream.epoch.workers} times in a row"
            advice = "each worker of the loader reads the whole dataset. Split it by get_worker_info()"
            yield sighting(stream.steps[1], Stage.DATA, "data", None, repeating, head, advice)
