"""What all hooks of one process share: the count of steps, the waiting events, and their guard."""

import functools
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch

from autotest._recording.script import digests, internals
from autotest._recording.script.events import Alive, Answer, Event, Fault, Goodbye, Note, Seen
from autotest._recording.script.models import Models
from autotest._recording.script.start import Process
from autotest._recording.script.store import Store, can_store
from autotest._recording.script.tensors import CollectiveFailed

P = ParamSpec("P")
T = TypeVar("T")
_MOST_WAITING = 2000  # events, during a long evaluation


class Probe:
    def __init__(self, process: Process) -> None:
        self.process, self.orders = process, process.orders
        self.reset()

    def reset(self) -> None:
        """A forked child is a process of its own."""
        self.models, self.store = Models(), Store(self.orders.stores)
        self.is_on = True
        self._looking: set[int] = set()  # the threads in our own code, whose calls of torch are not watched
        self._lock = threading.Lock()
        self.depth = 0  # of calls of models, backward passes and optimizers, within each other
        self.steps = 0  # that an optimizer has begun
        self.has_backward = False  # since the last call of an optimizer
        self.sees_forward = False  # it does not in a compiled function, or if the model is plain tensors
        self.data_call: int | None = None  # the last call with data since the last backward pass
        self.autocast: str | None = None  # the dtype of the last such region with gradients
        self.devices = {torch.device("cpu")}
        self._optimizers: list[weakref.ref[Any]] = []
        self._events: list[Event] = []
        self._pending: list[digests.Summary | digests.Number] = []
        self._notes: set[str] = set()
        self._last_sent, self._can_write = 0.0, True

    def guarded(self, hook: Callable[P, T]) -> Callable[P, T | None]:
        """The hook runs unseen by autograd, dynamo and modes. If it fails, only the watching ends."""

        @functools.wraps(hook)
        def run(*args: P.args, **kwargs: P.kwargs) -> T | None:
            thread = threading.get_ident()
            if not self.is_on or thread in self._looking or torch.utils.data.get_worker_info():
                return None
            self._looking.add(thread)
            try:
                if internals.is_rehearsal(self.devices):
                    return None
                with self._lock, internals.unobserved():
                    return hook(*args, **kwargs)
            except CollectiveFailed as failed:  # only the first wait gets the error, so it must be passed on
                raise failed.args[0] from None
            except Exception:
                self.is_on = False
                self.process.tell(Fault(traceback.format_exc()))
                return None
            finally:
                self._looking.discard(thread)

        return internals.hidden_from_dynamo(run)

    @property
    def coming_step(self) -> int:
        return self.steps + 1

    @property
    def has_taken_last_step(self) -> bool:
        return self.orders.last_step is not None and self.steps >= self.orders.last_step

    def records(self, step: int | None = None) -> bool:
        return self._can_write and (step or self.coming_step) <= self.orders.recorded_steps

    def follows(self, step: int | None = None) -> bool:
        return self.orders.follows and self.records(step)

    def asks_for(self, source: str) -> bool:
        return source in self.orders.asks_for and self.records()

    def add_optimizer(self, optimizer: Any) -> bool:
        """False if it is known."""
        self._optimizers = [reference for reference in self._optimizers if reference() is not None]
        if is_new := not any(reference() is optimizer for reference in self._optimizers):
            self._optimizers.append(weakref.ref(optimizer))
        return is_new

    def optimized(self) -> Iterator[torch.Tensor]:
        for reference in self._optimizers:
            for group in getattr(reference(), "param_groups", ()):
                yield from group["params"]

    def see(
        self,
        values: torch.Tensor,
        keeps: bool,
        has_norm: bool = False,
        has_rows: bool = False,
        in_turns: bool = False,
    ) -> Seen:
        """Its digest is filled in by `flush` at the latest. With `keeps`, the tensor goes to disk.

        `in_turns` is for a gradient or a state. If it is large, each step looks at another part of it, since
        a difference anywhere in it also shows in its weight.
        """
        keeps = keeps and self._can_write and can_store(values)
        is_name = bool(self.orders.recorded_steps)
        summary = digests.summary_of(
            values, has_norm, has_rows, is_name, self.steps if in_turns and not is_name else None
        )
        if not keeps:
            self._pending.append(summary)
            return summary.seen
        digests.finish([summary])
        summary.seen.file = self._written(lambda: self.store.put(values, summary.seen.digest))
        return summary.seen

    def _written(self, write: Callable[[], T]) -> T | None:
        try:
            return write()
        except OSError as error:
            self._can_write = False
            self.process.tell(Fault(f"cannot write to {self.store.folders[0]}: {error.strerror}", True))
            return None

    def read(self, number: torch.Tensor, take: Callable[[float], None]) -> None:
        self._pending.append(digests.Number.of(number, take))

    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.add(text)
            self.emit(Note(text))

    def emit(self, event: Event) -> None:
        event.step = event.step or self.coming_step
        self._events.append(event)
        if len(self._events) > _MOST_WAITING:
            self.flush()
        elif time.monotonic() - self._last_sent > 0.5:
            self._last_sent = time.monotonic()
            self.process.send(Alive())

    def flush(self) -> None:
        """This is where the host waits for the device."""
        events, pending, self._events, self._pending = self._events, self._pending, [], []
        digests.finish(pending)
        self._written(self.store.flush)
        if events:
            self.process.send(*events)
            self._last_sent = time.monotonic()

    def flush_if_free(self) -> None:
        if len(self.devices) == 1 or self.records(self.steps):
            self.flush()

    def ask(self, event: Event) -> Answer:
        event.step, event.is_question = event.step or self.coming_step, True
        self._events.append(event)
        self.flush()
        return self.process.channel.answer()

    def halt(self) -> None:
        self.flush()
        self.process.send(Goodbye(time.time(), is_halted=True))
        self.process.channel.wait_for_the_end()
