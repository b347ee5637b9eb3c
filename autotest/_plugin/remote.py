"""One item that runs on a team of workers, and its reports for pytest."""

import builtins
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import pytest

from autotest._engine.recovery.resume import RemoteTest
from autotest._plugin.reports import PHASES, failure, merge
from autotest._ranks.diagnosis import Fault
from autotest._ranks.team import Team
from autotest._report.text.terminal import headline


class RemoteItem(RemoteTest):
    """A pytest item that runs in the workers. It merges their reports into one."""

    def __init__(self, item: pytest.Item, size: int, journal: Path) -> None:
        super().__init__(journal)
        self.item, self.size = item, size
        self.reports: dict[int, list[pytest.TestReport]] = defaultdict(list)
        self.warnings: dict[tuple[Any, ...], None] = {}
        self.output: list[tuple[str, str]] = []  # of workers that were replaced

    def run_on(self, team: Team, job: dict[str, Any]) -> None:
        self.run(team, job, self._listen, self._replaced)

    def _replaced(self, fault: Fault, starts_again: bool) -> None:
        if starts_again:
            self.reports.clear()
        for rank, state in sorted(fault.output.items()):
            self.output += [
                (f"Captured {kind} before a {fault.kind} (rank {rank})", state[kind])
                for kind in ("stdout", "stderr")
                if state[kind]
            ]

    def _listen(self, message: dict[str, Any]) -> None:
        config = self.item.config
        if message["what"] == "report":
            report = config.hook.pytest_report_from_serializable(config=config, data=message["report"])
            if isinstance(report.longrepr, list):  # a skip's, which JSON has turned from a tuple
                report.longrepr = tuple(report.longrepr)
            report.user_properties = [tuple(pair) for pair in report.user_properties]
            self.reports[message["rank"]].append(report)
        elif message["what"] == "warning":
            self.warnings[tuple(message["warning"])] = None

    def merged_reports(self) -> list[pytest.TestReport]:
        reports = merge(self.reports, self.size)
        if self.fault:
            phase = self.fault.position.get("phase", "setup")
            phase = phase if phase in PHASES else "teardown" if phase == "done" else "call"
            findings = self.tally().findings if phase != "teardown" else self.tally().findings[-1:]
            text = "\n\n".join(
                f"{headline(finding)}\n{finding.message}" for finding in findings[::-1] if not finding.known
            )
            by_phase = {str(report.when): report for report in reports if type(report) is pytest.TestReport}
            if (reported := by_phase.get(phase)) and reported.failed and self.fault.kind != "desync":
                text += f"\n\n{reported.longreprtext}"
            reports = [
                failure(self.item, when, text)
                if when == phase
                else by_phase.get(when) or failure(self.item, when, "")
                for when in PHASES
                if not (
                    when == "call" and (phase == "setup" or (phase == "teardown" and when not in by_phase))
                )
            ]
        for report in reports:
            report.sections += self.output
            if report.when == "call" and type(report) is pytest.TestReport:
                report.duration += self.lost_seconds
        return reports

    def record_warnings(self) -> None:
        for name, text, filename, line in self.warnings:
            category = (
                getattr(builtins, name, None) or getattr(pytest, name, None) or type(name, (Warning,), {})
            )
            message = warnings.WarningMessage(text, category, filename, line)
            details = {
                "warning_message": message,
                "when": "runtest",
                "nodeid": self.item.nodeid,
                "location": None,
            }
            self.item.ihook.pytest_warning_recorded.call_historic(kwargs=details)
