"""Tell the batches that a rank trains on from those that it evaluates."""

from collections.abc import Iterator

from autotest._recording.script.events import Batch, Call, Epoch
from autotest._runs.steps import RankStep

_MOST_OPEN, _MOST_WAITING = 32, 256


class Feed:
    """An epoch is for training if a call that feeds the loss follows its batch.

    Trainers fetch ahead, and a frozen model may see the batch first. An evaluation shows in that a model has
    run, and then a loader goes on, with no such call between.
    """

    def __init__(self) -> None:
        self._epochs: dict[int, Epoch] = {}
        self._training: set[int] = set()
        self._waiting: list[Batch] = []
        self._has_run = False

    def batches(self, own: RankStep, is_inference: bool = False) -> Iterator[tuple[Epoch, Batch]]:
        """Those of training epochs that this step has fetched, or has first used."""
        fed = {call.number for call in (own.calls if is_inference else own.fed_calls(with_skipped=True))}
        for event in own.loading:
            if isinstance(event, Epoch):
                self._epochs[event.number] = event
                self._drop_first_look(event.previous)
                idle = [number for number in self._epochs if number not in self._training]
                if len(self._epochs) > _MOST_OPEN:
                    oldest = idle[0] if len(idle) > _MOST_OPEN // 2 else next(iter(self._epochs))
                    self._training.discard(self._epochs.pop(oldest).number)
            elif isinstance(event, Batch):
                earlier = [] if self._has_run else self._waiting[-_MOST_WAITING:]
                self._waiting, self._has_run = earlier, False
                if event.epoch in self._training:
                    yield self._epochs[event.epoch], event
                elif earlier or not event.is_end:
                    self._waiting.append(event)
            elif isinstance(event, Call) and event.number in fed:
                yield from self._used()
            elif isinstance(event, Call):
                self._has_run = True
        if own.backwards and not own.calls:  # the model runs inside a compiled function
            yield from self._used()

    def _drop_first_look(self, epoch: int) -> None:
        """A script may take one batch to learn its shape, and then begin the loader again."""
        if sum(batch.epoch == epoch for batch in self._waiting) == 1:
            self._waiting = [batch for batch in self._waiting if batch.epoch != epoch]

    def _used(self) -> Iterator[tuple[Epoch, Batch]]:
        waiting, self._waiting, self._has_run = self._waiting, [], False
        for batch in waiting:
            if batch.epoch in self._epochs:
                self._training.add(batch.epoch)
                yield self._epochs[batch.epoch], batch
