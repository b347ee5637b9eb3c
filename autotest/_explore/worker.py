"""A worker's side of the commands: sweep the op, or fuzz the round, that the leader names."""

import ctypes
import functools
import gc
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any

import torch

from autotest._adapters import load_target
from autotest._catalog.counterparts import add_users_refs
from autotest._catalog.opinfo import Subject, select
from autotest._engine.journal import Journal
from autotest._engine.known import read_known
from autotest._engine.loop import run_test
from autotest._engine.plans import Plan
from autotest._engine.runner import TestRun
from autotest._engine.settings import Options, Settings
from autotest._engine.tokens import Token
from autotest._explore.programs import run_program
from autotest._explore.samples import Samples
from autotest._explore.steering import Coverage, Steering
from autotest._explore.sweep import call_sample, dtypes_for, plan_cases
from autotest._findings import BODY, Finding, Tally
from autotest._program.replay import dtype_name
from autotest._proxy.errors import is_our_bug, our_bug_text
from autotest._proxy.running import InternalError
from autotest._ranks import worker
from autotest._ranks.link import Level, OutOfStep
from autotest._ranks.status import PATIENCE
from autotest._report.files import save_scripts
from autotest._report.script import describe

ROUND = 26  # programs, between which the fuzzer looks at the clock
_M_PERTURB = -6
_NO_LIMIT = 10**9


def work(plan: dict[str, Any], subjects: list[Subject] | None = None) -> None:
    """A forked worker has its supervisor's `subjects`."""
    worker.enter(plan)
    warnings.simplefilter("ignore")
    if sys.platform == "linux":
        # With odd arguments a kernel may leave its result unwritten. Both sides then get the same NaN.
        ctypes.CDLL(None).mallopt(_M_PERTURB, 0x100)
    _Rank(plan, subjects or select(**plan["selection"])).serve()


class _Rank:
    """One worker of a command. It does one job after another until it is ended."""

    def __init__(self, plan: dict[str, Any], subjects: list[Subject]) -> None:
        self.plan, self.settings = plan, Settings(**plan["settings"])
        kept = 4096 if plan["command"] == "fuzz" else 16
        self.samples = Samples(subjects, self.settings.seed, kept, plan.get("errors", False))
        self.options = Options(n=_NO_LIMIT, reference=plan.get("reference", "torch"))
        self.known = read_known(Path(plan["known"])) if plan["known"] else []
        self.worker = worker.Worker(plan)
        self.worker.files.spare_output(lambda why: self.worker.tell("unwritten", why=why))
        self.link = self.worker.link

    def serve(self) -> None:
        gc.freeze()  # so that collections do not walk through all of `op_db`
        self.worker.serve(self._do)

    def _do(self, job: dict[str, Any]) -> None:
        link, replay = self.link, self.plan["replay"] and Token.decode(self.plan["replay"])
        link.status.restart_clock(PATIENCE * self.settings.timeout)
        link.status.move(phase="setup")
        journal = Journal.of_job(job, link.rank, self.worker.tell)
        known = [entry for entry in self.known if entry.is_for(job["test"])]
        test = TestRun(job["test"], self.settings, link, journal, describe, known=known, replay=replay)
        failure: BaseException | None = None
        try:
            (self._fuzz if self.plan["command"] == "fuzz" else self._sweep)(test, job)
        except (Exception, OutOfStep) as error:
            failure = error
        is_ours = isinstance(failure, InternalError)
        ours = str(failure) if is_ours else our_bug_text(failure) if failure and is_our_bug(failure) else ""
        test.tally.internal_error = max(link.exchange(Level.END, "the end of the job", ours).values())
        if failure and not test.tally.internal_error:
            text = "".join(traceback.format_exception(failure, limit=-4))
            message = f"its samples could not be made or called:\n{text[-3000:]}"
            ranks, why = list(range(link.size)), "it happened outside any step"
            self._file(
                test, Finding("error", BODY, ranks, message, [], type(failure).__name__, no_script=why)
            )
        if link.rank == 0:
            save_scripts(test.tally, Path(self.plan["scripts"]))
            self.worker.tell("tally", tally=test.tally)
        for kind in ("stdout", "stderr"):
            self.worker.files.take(kind)

    def _file(self, test: TestRun, finding: Finding) -> None:
        """Add a finding that the case loop has not seen to the tally."""
        target, tally = load_target(self.settings.target), test.tally
        tally.target, tally.version = target.name, target.version()
        for entry in test.known:
            if entry.applies(tally.target, tally.version) and entry.matches(finding):
                finding.known, finding.reason = True, entry.reason
                tally.matched.append(entry.number)
        tally.findings.append(finding)

    def _run(self, test: TestRun, body: Any, plan: Plan, owner: Any = None) -> None:
        run_test(test, owner or body.func, body, self.options, is_global=False, plan=plan)

    def _sweep(self, test: TestRun, job: dict[str, Any]) -> None:
        number, samples = job["subject"], self.samples
        wanted = [getattr(torch, name) for name in self.plan["dtypes"]]
        dtypes = dtypes_for(samples, number, wanted, with_complex=self.options.reference == "numpy")
        if not dtypes:
            test.tally.reasons[
                f"it does not take {' or '.join(map(dtype_name, wanted)) or 'any dtype'} on a CPU"
            ] = 1
        elif not any(samples.of(number, dtype) for dtype in dtypes):
            what = "error input" if samples.errors else "sample"
            test.tally.reasons[f"it has no {what} with a dense tensor to distribute"] = 1
        else:
            depth = None if self.settings.cases else self.plan["depth"]
            plan = plan_cases(samples, number, dtypes, depth, f"{self.settings.seed}/{test.name}")
            subject = samples.subjects[number]
            add_users_refs(subject.infos if subject.home else ())
            owner = subject.infos[0].sample_inputs_func if subject.home else None
            self._run(test, functools.partial(call_sample, samples, number), plan, owner)

    def _fuzz(self, test: TestRun, job: dict[str, Any]) -> None:
        """The tally goes on from the earlier rounds', so that no finding is shrunk twice."""
        test.tally, coverage = Tally.from_json(job["tally"]), Coverage(**job["coverage"])
        steering = Steering(self.samples.subjects, coverage, f"{self.settings.seed}/{job['round']}")
        for finding in test.tally.findings:
            test.spent[finding.identity] = test.spent.get(finding.identity, 0) + self.settings.silent_calls
            test.hangs.update([finding.op] * (finding.kind == "hang"))
        self._run(
            test, functools.partial(run_program, self.samples), steering.plan(job["round"] * ROUND, ROUND)
        )
        if self.link.rank == 0:
            self.worker.tell("coverage", coverage=coverage)
