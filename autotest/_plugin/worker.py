"""A worker's side of the plugin: run the items that the leader names, and send it pytest's own reports."""

import os
import sys
import traceback
import unittest
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from autotest._api.decorators import providing
from autotest._draw.seeds import seed_everything
from autotest._engine.known.entries import read_known
from autotest._engine.recovery.journal import Journal
from autotest._engine.runner import TestRun
from autotest._engine.settings import Settings
from autotest._engine.tokens import Token
from autotest._plugin import SESSION, WORKER, pytest_internals
from autotest._plugin.items import addresses, is_decorated, needs_cases, test_name
from autotest._plugin.reports import FOLLOWED, SHARED
from autotest._plugin.verdicts import TestFailed, end_test, failure_message
from autotest._ranks import worker
from autotest._ranks.link import Level, OutOfStep
from autotest._ranks.status import PATIENCE
from autotest._report.conclusion import conclude
from autotest._report.scripts.files import save_scripts
from autotest._report.scripts.script import describe


def forked(session: pytest.Session, plan: dict[str, Any]) -> None:
    """This process is a copy of the supervisor, taken after collection."""
    worker.enter(plan)
    manager = session.config.pluginmanager
    manager.unregister(name=SESSION)
    plugin = _WorkerPlugin(plan)
    manager.register(plugin, WORKER)
    plugin.pytest_runtestloop(session)


def fresh(plan: dict[str, Any]) -> None:
    """This process knows nothing yet, and collects the tests for itself."""
    worker.enter(plan)
    os.chdir(plan["folder_of_run"])
    status = pytest.main(plan["arguments"], [_WorkerPlugin(plan)])
    sys.exit(f"pytest ended with {status!r} before it had collected the tests")


class _WorkerPlugin:
    """The pytest plugin in a worker. It runs one item after another until it is ended."""

    __name__ = WORKER

    def __init__(self, plan: dict[str, Any]) -> None:
        self.plan = plan
        self.test: TestRun | None = None
        self.verdict: TestFailed | None = None
        self.job: dict[str, Any] = {}
        self.failure = ""  # of the present decorated test, if its call has failed once

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        self._silence(config)

    def _silence(self, config: pytest.Config) -> None:
        if self.plan["rank"] != self.plan["keyboard"]:
            config.option.usepdb = config.option.trace = False
            for name in ("pdbinvoke", "pdbtrace"):
                if config.pluginmanager.has_plugin(name):
                    config.pluginmanager.unregister(name=name)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        config, plan = session.config, self.plan
        self.session, self.items = session, dict(zip(addresses(session.items), session.items, strict=True))
        pytest_internals.capture_for_fixtures_only(config)
        self._silence(config)
        if plan["rank"] != plan["keyboard"]:
            sys.breakpointhook = _no_breakpoint(plan["keyboard"])
            if config.pluginmanager.has_plugin("terminalreporter"):
                pytest_internals.redirect_terminal(config, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115
        config.option.maxfail = 0  # the leader decides when to stop
        if plan["base_temp"]:
            pytest_internals.use_base_temp(config, Path(plan["base_temp"], plan["name"]))
        self.known = read_known(Path(plan["known"])) if plan["known"] else []
        self.worker = worker.Worker(plan)
        self.worker.files.spare_output(lambda why: self.worker.tell("unwritten", why=why))
        self.link = self.worker.link
        self.worker.files.take("stdout")  # the supervisor has shown what collection printed
        self.worker.serve(self._do)

    def _enter(self, phase: str) -> None:
        self.link.status.restart_clock(PATIENCE * self.plan["settings"]["timeout"])
        self.link.status.move(phase=phase, raised=self.link.status.position.get("raised"))

    def _do(self, job: dict[str, Any]) -> None:
        self.job, self.test, self.verdict, self.failure = job, None, None, ""
        self.link.status.move()
        if job["item"] is None:
            self._enter("teardown")
            try:
                pytest_internals.tear_down_everything(self.session)
            except BaseException:
                self.worker.tell("error", text=traceback.format_exc())
        elif job["item"] not in self.items:
            self.worker.tell(
                "unfit", why=f"it did not collect {job['item']}; test ids must be the same in every process"
            )
        else:
            self._enter("setup")
            item = self.items[job["item"]]
            if is_decorated(item):  # so that fixtures make the same tensors on every rank
                seed_everything(f"{self.plan['settings']['seed']}/{test_name(item)}")
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=self.items.get(job["next"]))
            self.link.exchange(Level.END, "the end of the test")
        _save_coverage()
        self.link.status.move()
        self._enter("done")

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if self.failure:  # a plugin reruns failed tests, but a finding that comes and goes is still one
            raise TestFailed(self.failure)
        self.link.exchange(Level.CALL, "the call of the test")
        self._enter("call")
        if not is_decorated(item):
            return (yield)
        plan, journal = self.plan, Journal.of_job(self.job, self.link.rank, self.worker.tell)
        leaving = (pytest.skip.Exception, pytest.xfail.Exception, pytest.exit.Exception, unittest.SkipTest)
        replay = Token.decode(plan["replay"]) if plan["replay"] else None
        test = self.test = TestRun(
            test_name(item),
            Settings(**plan["settings"]),
            self.link,
            journal,
            describe,
            leaving,
            [entry for entry in self.known if entry.is_for(item.nodeid)],
            replay,
        )
        with providing(test, lambda: self._conclude(test, item)):
            return (yield)

    def _conclude(self, test: TestRun, item: pytest.Item) -> None:
        __tracebackhide__ = True
        try:
            end_test(self._finished(test), self.job["command"], needs_cases(item))
        except TestFailed as verdict:
            self.verdict = verdict
            raise

    def _finished(self, test: TestRun) -> TestRun:
        if self.link.rank == 0:
            save_scripts(test.tally, Path(self.plan["scripts"]))
            self.worker.tell("tally", tally=test.tally)
        return test

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        self.link.exchange(Level.TEARDOWN, "the teardown of the test")
        self.link.status.move()
        self._enter("teardown")
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        error = call.excinfo and call.excinfo.value
        if isinstance(error, OutOfStep):
            setattr(report, FOLLOWED, True)
        elif isinstance(error, TestFailed):
            setattr(report, SHARED, True)
            report.longrepr = str(error) if report.failed else report.longrepr
        elif report.failed:
            self.link.status.update(raised=report.longreprtext[-2000:])
        if (
            call.when == "call"
            and self.test
            and not isinstance(error, TestFailed)
            and type(report) is pytest.TestReport
        ):
            self._keep_failure(self._finished(self.test), item, report)
        if call.when == "call" and self.test and report.failed and type(report) is pytest.TestReport:
            self.failure = self.failure or report.longreprtext
        return report

    def _keep_failure(self, test: TestRun, item: pytest.Item, report: pytest.TestReport) -> None:
        """The body raised or skipped, or the test swallowed the verdict. None of that may hide a finding."""
        expected = hasattr(report, "wasxfail") and isinstance(
            self.verdict, TestFailed
        )  # by `expectedFailure`
        text = failure_message(test, self.job["command"])
        if report.passed and not text:  # another decorator may have caught the verdict, or never run the body
            conclusion = conclude(test.tally, needs_cases=needs_cases(item))
            text = conclusion.why if conclusion.outcome == "failed" else None
        if self.link.rank == 0 and not expected and text:
            if report.failed and not hasattr(report, FOLLOWED):
                text += f"\n\nThe test also raised:\n{report.longreprtext}"
            report.outcome, report.longrepr = "failed", text
            for name in (FOLLOWED, "wasxfail"):
                vars(report).pop(name, None)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        item = self.items[self.job["item"]]
        for kind in ("stdout", "stderr") if type(report) is pytest.TestReport else ():
            if text := self.worker.files.take(kind):
                item.add_report_section(report.when, kind, text)
                report.sections.append((f"Captured {kind} {report.when}", text))
        hook = item.config.hook
        self.worker.tell(
            "report", report=hook.pytest_report_to_serializable(config=item.config, report=report)
        )

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            each = warning_message
            self.worker.tell(
                "warning", warning=[each.category.__name__, str(each.message), each.filename, each.lineno]
            )


def _no_breakpoint(keyboard: int | None) -> Any:
    def refuse(*_: Any, **__: Any) -> None:
        if keyboard is None:
            raise RuntimeError(
                "breakpoint() in a worker needs --autotest-pdb=RANK, which gives that rank the terminal"
            )

    return refuse


def _save_coverage() -> None:
    """A worker ends by a kill, so it saves after each job. pytest-cov combines the files."""
    coverage = sys.modules.get("coverage")
    if current := coverage and coverage.Coverage.current():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            current.save()
