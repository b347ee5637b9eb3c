"""Read the events of a run's processes as they come, and put the ranks' steps side by side."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from autotest._recording.script.channel import answers_file, events_file, silenced_file
from autotest._recording.script.encoding import EventDecoder, encode
from autotest._recording.script.events import (
    Alive,
    Answer,
    Backward,
    BadImport,
    Event,
    Fault,
    Goodbye,
    Hello,
    Note,
    Raised,
)
from autotest._runs.launching.job import CannotStart
from autotest._runs.steps import RankStep, Step

_MOST_BYTES = 1 << 18  # of one process at a time, so that all are read at one pace
_MOST_LAG = 256  # steps that wait for one rank, before they are checked without it


class ProcessLog:
    """What one process has told so far. It keeps the events themselves up to `kept_steps`."""

    def __init__(self, name: str = "", kept_steps: int = 0) -> None:
        self.name, self._kept_steps = name, kept_steps
        self.hello = Hello(0, 1, "", 0, "0")
        self.steps: defaultdict[int, RankStep] = defaultdict(RankStep)
        self.events: list[Event] = []
        self.complete = 0  # steps to which nothing more can come
        self.stepped = 0  # steps in which it has called an optimizer
        self.begun = 0  # the last step that it has begun
        self.has_model = self.has_backward = False
        self.raised: Raised | None = None
        self.goodbye: Goodbye | None = None
        self.vanished: float | None = None  # when it was found gone, with no goodbye
        self.notes: list[str] = []

    @property
    def has_ended(self) -> bool:
        return self.goodbye is not None or self.vanished is not None

    def take(self, event: Event) -> None:
        if (
            self._kept_steps
            and event.step <= self._kept_steps + 1
            and not isinstance(event, Alive | Raised | Fault | Hello)
        ):
            self.events.append(event)
        if isinstance(event, Hello):
            self.hello = event
        elif isinstance(event, Alive):
            self.has_model, self.begun = self.has_model or event.has_model, max(self.begun, event.step)
        elif isinstance(event, Raised):
            self.raised = self.raised or event
        elif isinstance(event, Goodbye):
            self.goodbye = event
        elif isinstance(event, Note):
            self.notes.append(event.text)
        elif not isinstance(event, Fault):
            (step := self.steps[event.step]).take(event)
            if step.start or step.calls or step.backwards:
                self.has_model, self.begun = True, max(self.begun, event.step)
            if step.has_stepped:
                self.stepped = max(self.stepped, event.step)
            if isinstance(event, Backward):
                self.has_backward, self.complete = True, max(self.complete, event.step - 1)


@dataclass(eq=False)
class Attempt:
    """The ranks of one launch. A command has several if it restarts them, or runs several scripts."""

    world: int
    job: str
    offset: int  # the steps of those before it
    ranks: dict[int, ProcessLog] = field(default_factory=dict)
    taken: int = 0
    stragglers: set[int] = field(default_factory=set)  # ranks that some step was checked without

    def open_step(self) -> Step | None:
        """The step whose optimizer all ranks have called, though another call may still belong to it."""
        number = self.taken + 1
        if len(self.ranks) < self.world or any(log.stepped < number for log in self.ranks.values()):
            return None
        return Step(
            self.offset + number, {rank: log.steps[number] for rank, log in sorted(self.ranks.items())}
        )

    def complete_steps(self, is_over: bool) -> Iterator[Step]:
        """When the run is over, the last is what came after the last call of an optimizer."""
        while True:
            number, logs = self.taken + 1, self.ranks.values()
            needed = 2 if number == 1 and any(log.steps[1].trials for log in logs) else number
            is_ready = len(logs) == self.world and all(
                log.complete >= needed or log.has_ended for log in logs
            )
            lead = max(log.stepped for log in logs)
            if number > lead + is_over or not (is_over or is_ready or lead - number > _MOST_LAG):
                return
            ranks = {}
            for rank, log in sorted(self.ranks.items()):
                own = log.steps.pop(number, None)
                if own and (log.stepped >= number or number > lead):
                    own.end, ranks[rank] = log.steps[number + 1].start, own
                    if number == 1:
                        own.settle_trials(is_habit=bool(log.steps[2].trials))
                for late in [late for late in log.steps if late < number]:
                    del log.steps[late]
            if number <= lead:
                self.stragglers |= set(range(self.world)) - set(ranks)
            self.taken = number
            yield Step(self.offset + number, ranks)


class _Tail:
    """A process's events are in several files. One that has been read is deleted when the next is there."""

    def __init__(self, folder: Path, process: str) -> None:
        self._folder, self._process = folder, process
        self._chunk, self._offset, self._rest = 0, 0, b""
        self._decode = EventDecoder()

    def read(self, names: set[str]) -> list[Event] | None:
        """None if nothing is new. `names` are the folder's files, as listed before this call."""
        path = events_file(self._folder, self._process, self._chunk)
        with path.open("rb") as file:
            file.seek(self._offset)
            data = file.read(_MOST_BYTES)
        self._offset += len(data)
        if not data:
            if events_file(self._folder, self._process, self._chunk + 1).name not in names:
                return None
            path.unlink()
            self._chunk, self._offset = self._chunk + 1, 0
        *lines, self._rest = (self._rest + data).split(b"\n")
        return [self._decode(line) for line in lines]


class Logs:
    """Those of all processes that write into one folder."""

    def __init__(
        self, folder: Path, kept_steps: int, answer: Callable[[ProcessLog, Event], Answer] | None
    ) -> None:
        self.folder, self._kept_steps, self._answer = folder, kept_steps, answer
        self.processes: list[ProcessLog] = []
        self.attempts: list[Attempt] = []
        self._tails: dict[str, _Tail] = {}
        self._placed: set[str] = set()
        self._finished: set[str] = set()
        self.problem = ""  # the first reason why some of the run was not seen

    def read(self) -> bool:
        """Whether anything was new. What cannot be read is a `problem`, and never ends the user's job."""
        try:
            names = set(os.listdir(self.folder))
        except OSError as error:
            self.problem = self.problem or f"cannot read {self.folder}: {error.strerror}"
            return False
        for name in sorted(name.removesuffix(".0.events") for name in names if name.endswith(".0.events")):
            if name not in self._tails:
                self._tails[name] = _Tail(self.folder, name)
                self.processes.append(ProcessLog(name, self._kept_steps))
        if any(name.endswith(silenced_file(self.folder, "").name) for name in names):
            self.problem = self.problem or f"a rank could not write to {self.folder}, whose disk may be full"
        # A list, so that each is read.
        return any([self._read(log, names) for log in self.processes if log.name not in self._finished])  # noqa: C419

    def _read(self, log: ProcessLog, names: set[str]) -> bool:
        try:
            events = self._tails[log.name].read(names)
        except (OSError, ValueError) as error:
            self.problem = self.problem or f"cannot read the events of rank {log.hello.rank}: {error}"
            self._finished.add(log.name)
            return False
        if events is None and log.has_ended:
            self._finished.add(log.name)
        for event in events or ():
            if isinstance(event, BadImport):
                raise CannotStart(event.text)
            log.take(event)
            if isinstance(event, Fault):
                failed = f"autotest failed on rank {log.hello.rank}, and watched it no longer:\n{event.text}"
                self.problem = self.problem or (event.text if event.is_of_disk else failed)
            answer = self._answer(log, event) if self._answer and not self.problem else None
            if answer and event.is_question:
                with answers_file(self.folder, log.name).open("a", encoding="ascii") as file:
                    file.write(f"{encode(answer)}\n")
        if log.has_backward:
            self._place(log)
        elif not self._kept_steps:  # it only evaluates, perhaps for days
            first = log.steps[1]
            first.calls, first.loading = first.calls[-64:], first.loading[-256:]
        return events is not None

    def _place(self, log: ProcessLog) -> None:
        if log.name in self._placed:
            return
        self._placed.add(log.name)
        hello = log.hello
        fitting = (one for one in self.attempts if (one.world, one.job) == (hello.world, hello.job))
        if (attempt := next((one for one in fitting if hello.rank not in one.ranks), None)) is None:
            offset = sum(max(other.stepped for other in one.ranks.values()) for one in self.attempts)
            self.attempts.append(attempt := Attempt(hello.world, hello.job, offset))
        attempt.ranks[hello.rank] = log

    def place_without_training(self) -> None:
        """In a run without a backward pass, the ranks are the processes that have called a model."""
        with_model = [log for log in self.processes if log.has_model and not self.attempts]
        for log in with_model:
            if log.hello.world == max(other.hello.world for other in with_model):
                self._place(log)
