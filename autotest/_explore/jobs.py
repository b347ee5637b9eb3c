"""What the workers of all commands share: take a job from the leader, and send back its tally."""

import ctypes
import gc
import sys
import traceback
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autotest._adapters import load_target
from autotest._core.findings import BODY, Finding, Tally
from autotest._engine.known.entries import Entry, read_known
from autotest._engine.recovery.journal import Journal
from autotest._engine.recovery.loaded_code import loaded_code
from autotest._engine.runner import TestRun
from autotest._engine.settings import Settings
from autotest._engine.tokens import Token
from autotest._proxy.target.errors import is_our_bug, our_bug_text
from autotest._proxy.tensors.running import InternalError
from autotest._ranks import worker
from autotest._ranks.link import Level, OutOfStep
from autotest._ranks.status import PATIENCE
from autotest._report.scripts.files import save_scripts
from autotest._report.scripts.script import describe

_M_PERTURB = -6


def enter(plan: dict[str, Any]) -> None:
    worker.enter(plan)
    loaded_code.watch()
    warnings.simplefilter("ignore")
    if sys.platform == "linux":
        # With odd arguments a kernel may leave its result unwritten. Both sides then get the same NaN.
        ctypes.CDLL(None).mallopt(_M_PERTURB, 0x100)


def mark_known(tally: Tally, finding: Finding, entries: Sequence[Entry]) -> None:
    """For a finding that the case loop has not matched with the entries."""
    for entry in entries:
        if entry.applies(tally.target, tally.version) and entry.matches(finding):
            finding.known, finding.reason = True, entry.reason
            tally.matched.append(entry.number)


class CommandWorker(ABC):
    """One worker of a command. It does one job after another until it is ended."""

    def __init__(self, plan: dict[str, Any]) -> None:
        self.plan, self.settings = plan, Settings(**plan["settings"])
        self.known = read_known(Path(plan["known"])) if plan["known"] else []
        self.worker = worker.Worker(plan)
        self.worker.files.spare_output(lambda why: self.worker.tell("unwritten", why=why))
        self.link = self.worker.link

    @abstractmethod
    def do(self, test: TestRun, job: dict[str, Any]) -> None:
        """The command's own work, which leaves its results in `test.tally`."""

    def serve(self) -> None:
        gc.freeze()  # so that collections do not walk through all that has been imported
        self.worker.serve(self._job)

    def _job(self, job: dict[str, Any]) -> None:
        link, replay = self.link, self.plan["replay"] and Token.decode(self.plan["replay"])
        link.status.restart_clock(PATIENCE * self.settings.timeout)
        link.status.move(phase="setup")
        journal = Journal.of_job(job, link.rank, self.worker.tell)
        known = [entry for entry in self.known if entry.is_for(job["test"])]
        test = TestRun(job["test"], self.settings, link, journal, describe, known=known, replay=replay)
        failure: BaseException | None = None
        try:
            self.do(test, job)
        except (Exception, OutOfStep) as error:
            failure = error
        is_ours = isinstance(failure, InternalError)
        ours = str(failure) if is_ours else our_bug_text(failure) if failure and is_our_bug(failure) else ""
        test.tally.internal_error = max(link.exchange(Level.END, "the end of the job", ours).values())
        if failure and not test.tally.internal_error:
            self._file(test, failure)
        if loaded := loaded_code.news():
            self.worker.tell("code", files=loaded)
        if link.rank == 0:
            save_scripts(test.tally, Path(self.plan["scripts"]))
            self.worker.tell("tally", tally=test.tally)
        for kind in ("stdout", "stderr"):
            self.worker.files.take(kind)

    def _file(self, test: TestRun, failure: BaseException) -> None:
        """Add a finding for an error that came outside any case."""
        text = "".join(traceback.format_exception(failure, limit=-4))
        message = f"its samples could not be made or called:\n{text[-3000:]}"
        ranks, why = list(range(self.link.size)), "it happened outside any step"
        finding = Finding("error", BODY, ranks, message, [], type(failure).__name__, no_script=why)
        target, tally = load_target(self.settings.target), test.tally
        tally.target, tally.version = target.name, target.version()
        mark_known(tally, finding, test.known)
        tally.findings.append(finding)
