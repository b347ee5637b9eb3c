"""Run one item on a team of workers, replacing them as often as it takes, and report it to pytest."""

import builtins
import time
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import pytest

from autotest.engine.journal import read_journal, tally_so_far
from autotest.findings import Finding, Tally
from autotest.plugin.reports import PHASES, failure, merge
from autotest.ranks.diagnosis import Fault
from autotest.ranks.leader import RanksLost
from autotest.ranks.team import Team
from autotest.report.terminal import headline

_MOST_REPEATS = 3  # of one fault in a row, beyond which the engine is not getting past it


class RemoteItem:
    def __init__(self, item: pytest.Item, size: int, journal: Path) -> None:
        self.item, self.size, self.journal = item, size, journal
        self.reports: dict[int, list[pytest.TestReport]] = defaultdict(list)
        self.warnings: dict[tuple[Any, ...], None] = {}
        self.output: list[tuple[str, str]] = []  # of workers that were replaced
        self.fault: Fault | None = None  # one that ended the test
        self._tally: Tally | None = None
        self._lost_seconds = 0.0  # on workers that were replaced
        journal.write_bytes(b"")

    def run(self, team: Team, job: dict[str, Any]) -> None:
        faults: list[dict[str, Any]] = []
        while True:
            self.reports.clear()
            started = time.monotonic()
            self._tally = None
            resume = {
                "journal_file": str(self.journal),
                "journal": read_journal(self.journal),
                "faults": faults,
            }
            try:
                fault = team.run({**job, **resume}, self._listen)
            except RanksLost as lost:
                self.fault = Fault("crash", lost.ranks, str(lost), {"phase": "call"})
                raise
            if fault is None:
                return
            self._lost_seconds += time.monotonic() - started
            for rank, state in sorted(fault.output.items()):
                self.output += [
                    (f"Captured {kind} before a {fault.kind} (rank {rank})", state[kind])
                    for kind in ("stdout", "stderr")
                    if state[kind]
                ]
            places = [(each["unit"], each.get("step")) for each in faults]
            if (
                "unit" not in fault.position
                or places.count((fault.position["unit"], fault.position.get("step"))) >= _MOST_REPEATS
            ):
                self.fault = fault
                return
            faults.append(
                {**fault.position, "kind": fault.kind, "ranks": fault.ranks, "message": fault.message}
            )

    def _listen(self, message: dict[str, Any]) -> None:
        config = self.item.config
        if message["what"] == "report":
            report = config.hook.pytest_report_from_serializable(config=config, data=message["report"])
            if isinstance(report.longrepr, list):  # a skip's, which JSON has turned from a tuple
                report.longrepr = tuple(report.longrepr)
            report.user_properties = [tuple(each) for each in report.user_properties]
            self.reports[message["rank"]].append(report)
        elif message["what"] == "tally":
            self._tally = Tally.from_json(message["tally"])
        elif message["what"] == "warning":
            self.warnings[tuple(message["warning"])] = None
        elif message["what"] == "unfit":
            raise RanksLost([message["rank"]], f"rank {message['rank']} cannot go on: {message['why']}")

    def tally(self) -> Tally:
        tally = self._tally or tally_so_far(read_journal(self.journal))
        if self.fault:
            op = f"test {self.fault.position.get('phase', 'setup')}"
            fault = Finding(
                self.fault.kind,
                op,
                self.fault.ranks,
                self.fault.message,
                no_script="it happened outside any case",
            )
            return Tally(**{**vars(tally), "findings": [*tally.findings, fault]})
        return tally

    def merged_reports(self) -> list[pytest.TestReport]:
        reports = merge(self.reports, self.size)
        if self.fault:
            phase = self.fault.position.get("phase", "setup")
            phase = phase if phase in PHASES else "teardown" if phase == "done" else "call"
            findings = self.tally().findings if phase != "teardown" else self.tally().findings[-1:]
            text = "\n\n".join(
                f"{headline(each)}\n{each.message}" for each in findings[::-1] if not each.known
            )
            by_phase = {str(each.when): each for each in reports if type(each) is pytest.TestReport}
            if (reported := by_phase.get(phase)) and reported.failed and self.fault.kind != "desync":
                text += f"\n\n{reported.longreprtext}"
            reports = [
                failure(self.item, each, text)
                if each == phase
                else by_phase.get(each) or failure(self.item, each, "")
                for each in PHASES
                if not (
                    each == "call" and (phase == "setup" or (phase == "teardown" and each not in by_phase))
                )
            ]
        for report in reports:
            report.sections += self.output
            report.duration += self._lost_seconds * (
                report.when == "call" and type(report) is pytest.TestReport
            )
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
