"""One run of a command, from its start until none of its processes is left."""

import shutil
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import TracebackType

import psutil

from autotest._core.findings import Finding, name_ranks
from autotest._recording.script.events import ENDED, Answer, Event, Orders
from autotest._runs.commands import Command
from autotest._runs.launching import failures
from autotest._runs.launching.job import Job, is_running
from autotest._runs.launching.logs import Attempt, Logs, ProcessLog
from autotest._runs.session import DEFAULT_TIMEOUT, Session
from autotest._runs.steps import Step

EVENTS = ".events"  # the subfolder, while the run lasts
JOINED = "joined"  # the file in it which says that commands on other machines write there too
_FOR_LAST_WORDS = 0.5  # seconds that the other ranks get after one has failed
_FOR_LAUNCHER = 10.0  # that a launcher gets to end or restart its ranks after one has failed
_FOR_OTHER_MACHINES = 30.0  # of silence, after the command on this machine has ended


class Run:
    """A context, which leaves no process behind. `folder` gets the command's output."""

    def __init__(
        self,
        command: Command,
        folder: Path,
        orders: Orders,
        session: Session,
        answer: Callable[[ProcessLog, Event], Answer] | None = None,
        has_input: bool = False,
    ) -> None:
        self.command, self._session, self._events = command, session, (folder / EVENTS).resolve()
        shutil.rmtree(self._events, ignore_errors=True)  # of a command that was killed
        self._events.mkdir(parents=True)
        self.orders = replace(
            orders,
            folder=str(self._events),
            seed=orders.seed + session.seed,
            imports=session.imports,
            code_list=session.code_list,
        )
        self.logs = Logs(self._events, orders.recorded_steps, answer)
        self.failure: Finding | None = None
        self.is_halted = False  # after its last step, and not at its own end
        self.stalls: list[str] = []
        self._local: dict[str, psutil.Process] = {}
        self._ended: dict[int, float] = {}
        self._progress = time.monotonic()
        self.job = Job(command, self.orders, folder, session.shows_output, has_input)

    def __enter__(self) -> "Run":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.end(is_interrupted=kind is KeyboardInterrupt)
        shutil.rmtree(self._events, ignore_errors=True)

    def end(self, is_interrupted: bool = False) -> None:
        """The marker comes last, or halted ranks would exit by themselves and their peers would complain."""
        is_ours_to_cut = self.is_halted or self.orders.follows
        self.job.end(at_once=is_ours_to_cut, first=signal.SIGINT if is_interrupted else signal.SIGTERM)
        with suppress(OSError):
            (self._events / ENDED).touch()

    def steps(self, on_poll: Callable[[Logs], None]) -> Iterator[tuple[Attempt, Step]]:
        """Each step as soon as all ranks have finished it. Afterwards the run has ended."""
        pause = 0.002 if self.orders.follows else 0.05
        while True:
            is_over = self._is_over() if not (is_new := self.logs.read()) else False
            if is_new:
                self._progress = time.monotonic()
            on_poll(self.logs)
            yield from self._complete_steps(is_over=False)
            if is_over:
                break
            if not is_new:
                time.sleep(min(pause + (time.monotonic() - self._progress) / 10, 0.05))
        self.end()
        yield from self.remaining_steps()

    def remaining_steps(self) -> Iterator[tuple[Attempt, Step]]:
        """Of a run that has ended."""
        self._read_all()
        self.logs.place_without_training()
        yield from self._complete_steps(is_over=True)

    def _complete_steps(self, is_over: bool) -> Iterator[tuple[Attempt, Step]]:
        for attempt in self.logs.attempts:
            for step in attempt.complete_steps(is_over):
                yield attempt, step

    def _read_all(self) -> None:
        while self.logs.read():
            continue

    def _look_at_processes(self) -> None:
        for number, status in enumerate(self.job.statuses()):
            if status is not None:
                self._ended.setdefault(number, time.time())
        gone = []
        for log in self.logs.processes:
            if log.hello.host == socket.gethostname() and not log.has_ended:
                with suppress(psutil.Error):
                    self._local.setdefault(log.name, psutil.Process(log.hello.pid))
                if log.name not in self._local or not is_running(self._local[log.name]):
                    gone.append(log)
        if gone or self._ended:
            self._read_all()
        for log in gone:
            log.vanished = None if log.goodbye else time.time()

    def _is_over(self) -> bool:
        self._look_at_processes()
        statuses, quiet = self.job.statuses(), time.monotonic() - self._progress
        ranks = [log for log in self.logs.processes if log.has_model]
        if self._has_halted():
            self.is_halted = True
            return True
        has_raised = any(log.raised for log in ranks if log.has_backward or log.hello.world > 1)
        if any(statuses) or (has_raised and (None not in statuses or self._is_abandoned(ranks, quiet))):
            return self._fail()
        if None not in statuses and not self._waits_for_others(ranks, quiet):
            return True
        timeout = self._session.timeout
        if quiet > (timeout or DEFAULT_TIMEOUT * (len(self.stalls) + 1)):
            finding = failures.stall(self.logs, self._local, timeout or round(quiet))
            if timeout:
                self.failure = finding
                return True
            self.stalls.append(finding.message)
            self._session.say(f"{finding.message}\nIt goes on. With --timeout, a stall ends it.")
        return False

    def _has_halted(self) -> bool:
        """A rank that has not begun the next step may still be writing its checkpoint."""
        for attempt in self.logs.attempts:
            logs, last = attempt.ranks.values(), self.orders.last_step or 0
            if any(log.goodbye and log.goodbye.is_halted for log in logs):
                others = [
                    log for log in self.logs.processes if log.has_model and log.hello.world == attempt.world
                ]
                is_everyone = len({log.hello.rank for log in others}) == attempt.world
                return is_everyone and all(
                    log.has_ended or (log.begun > last and self._is_quiet()) for log in logs
                )
        return False

    def _is_quiet(self) -> bool:
        """An early stage of a pipeline never comes to its backward pass, since a later one has halted."""
        return time.monotonic() - self._progress > 1

    def _is_abandoned(self, ranks: list[ProcessLog], quiet: float) -> bool:
        """Whether a rank has failed, and its launcher has neither ended the others nor started them again."""
        latest = {log.hello.rank: log for log in ranks}
        return quiet > _FOR_LAUNCHER and any(log.raised for log in latest.values())

    def _waits_for_others(self, ranks: list[ProcessLog], quiet: float) -> bool:
        """For ranks on other machines, or those that a command has left running in the background."""
        if any(not log.has_ended and log.name in self._local for log in ranks):
            return True
        is_unfinished = any(not log.has_ended for log in ranks)
        is_short = (
            any(len(attempt.ranks) < attempt.world for attempt in self.logs.attempts)
            and (self._events / JOINED).exists()
        )
        return (is_unfinished or is_short) and quiet < _FOR_OTHER_MACHINES

    def _fail(self) -> bool:
        deadline = time.monotonic() + _FOR_LAST_WORDS
        while None in self.job.statuses() and time.monotonic() < deadline:
            time.sleep(0.02)
            self._look_at_processes()
        self._look_at_processes()
        self.job.drain()
        self.failure = failures.failure(self.logs, self.job, self._ended, self.command.ranks is not None)
        return True

    @property
    def world(self) -> int:
        worlds = [attempt.world for attempt in self.logs.attempts] or [
            log.hello.world for log in self.logs.processes
        ]
        return max(worlds, default=self.command.ranks or 1)

    @property
    def version(self) -> str:
        """Of the script's torch."""
        return next((log.hello.torch.partition("+")[0] for log in self.logs.processes if log.has_model), "0")

    @property
    def is_refused(self) -> bool:
        """Whether it ended before any forward pass."""
        return not any(log.has_model for log in self.logs.processes) and not (
            self.failure and self.failure.kind == "hang"
        )

    @property
    def notes(self) -> list[str]:
        stragglers = sorted({rank for attempt in self.logs.attempts for rank in attempt.stragglers})
        notes = [note for log in self.logs.processes for note in log.notes]
        if stragglers and not self.failure:
            notes.append(f"{name_ranks(stragglers)} took fewer steps than the others, which went on alone")
        return [*notes, *(stall.partition("\n")[0] for stall in self.stalls)]

    def blind_spot(self, needs_steps: bool = True) -> str:
        """Why the run was not seen as a whole, if it was not."""
        logs = self.logs
        if logs.problem:
            return logs.problem
        if not any(log.has_model for log in logs.processes):
            return (
                "the script took no step: none of its processes was seen to call a torch.nn.Module. A Python "
                "that is started with -I, -E or -S, or with another PYTHONPATH, cannot be watched"
            )
        if needs_steps and not any(log.stepped for log in logs.processes):
            what = (
                "called no optimizer of torch.optim after its backward pass"
                if any(log.has_backward for log in logs.processes)
                else "ran no backward pass"
            )
            return f"the script took no step: it {what}. `autotest compare` can compare it call by call"
        for attempt in logs.attempts:
            silent = [rank for rank in range(attempt.world) if rank not in attempt.ranks]
            idle = [rank for rank, log in attempt.ranks.items() if needs_steps and not log.stepped]
            if (silent or idle) and (not needs_steps or len(idle) < len(attempt.ranks)):
                return (
                    f"{name_ranks(sorted([*silent, *idle]))} of {attempt.world} never reported a step. "
                    "On several machines, --out must be a folder that all of them share"
                )
        return ""
