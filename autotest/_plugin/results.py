"""What a run found: the closing summary, the reports and the known-findings file."""

from collections.abc import Collection, Sequence
from typing import Any

import pytest

from autotest._core.findings import Conclusion, Tally
from autotest._engine.known.entries import KnownFileError, add_known, read_known
from autotest._engine.known.hints import hint_lines, stale_lines
from autotest._plugin.items import needs_cases
from autotest._plugin.options import RunOptions
from autotest._report.conclusion import conclude
from autotest._report.exit_status import NOTHING_COMPARED_TEXT, ExitStatus, exit_status
from autotest._report.html.page import write_html
from autotest._report.stored.json_file import JsonReport
from autotest._report.stored.outputs import Outputs
from autotest._report.text.ranks import unsplit_warning
from autotest._report.text.terminal import headline, shortfall_lines, summary_lines


class SessionResults:
    """Collects each test's tally, and writes the summary and the files."""

    def __init__(self, options: RunOptions) -> None:
        self.options = options
        self.notes: list[str] = []
        self.outputs = Outputs()
        self._tallies: dict[str, Tally] = {}
        self._conclusions: dict[str, Conclusion] = {}
        self._has_any_passed = False
        self._json: JsonReport | None = None
        try:
            self._entries = read_known(options.known_to_read) if options.known_to_read else []
        except KnownFileError as error:
            raise pytest.UsageError(f"--autotest-known: {error}") from None

    def begin(self, has_file: bool) -> None:
        options = self.options
        try:
            if (options.json or options.html) and has_file:
                self._json = JsonReport(
                    options.json,
                    options.seed,
                    options.ranks,
                    options.target,
                    about={"complete": False},
                    outputs=self.outputs,
                )
        except OSError as error:
            raise pytest.UsageError(f"--autotest-json={options.json}: {error.strerror}") from None
        # Now too, so that a bad path shows early and a killed run leaves no earlier run's page.
        try:
            self._write_html(is_first=True)
        except OSError as error:
            self._json = None
            raise pytest.UsageError(f"--autotest-html={options.html}: {error.strerror}") from None

    def finish(self, due: Collection[str], ended_normally: bool) -> None:
        """Write the files. `due` names the tests that were to run."""
        options = self.options
        if options.write_known and options.known and self._tallies:  # first, as it takes the least room
            with self.outputs.writing(options.known):
                self.notes.append(add_known(options.known, self._tallies))
        if self._json:
            self._json.data["complete"] = ended_normally and all(name in self._tallies for name in due)
            self._json.write()
        self._write_html()
        if self._json and options.html and not self.outputs.has_failed(options.html):
            self.notes.append(f"report: {options.html}")

    @property
    def errors(self) -> list[str]:
        """One for each file that could not be written. A run that has any does not pass."""
        return self.outputs.errors(self._tallies.values())

    def _write_html(self, is_first: bool = False) -> None:
        if self._json and (path := self.options.html):
            with self.outputs.writing(path, replaces_report=True, is_first=is_first):
                write_html(self._json.data, path)

    def add(self, item: pytest.Item, reports: Sequence[pytest.TestReport], tally: Tally) -> None:
        """pytest has the last word, since marks, fixtures and the body's own assertions count too."""
        own = conclude(tally, needs_cases=needs_cases(item))
        compared = own.compared and bool(tally.findings or tally.cases["checked"])
        skip = next(
            (report for report in reports if report.skipped and type(report) is pytest.TestReport), None
        )
        if failure := next((report for report in reports if report.failed), None):
            why = own.why if own.outcome == "failed" and own.why in failure.longreprtext else ""
            conclusion = Conclusion("failed", why, compared)
        elif hasattr(skip, "wasxfail"):
            conclusion = Conclusion("xfailed", compared=compared)
        elif skip:
            why = skip.longrepr[2] if isinstance(skip.longrepr, tuple) else skip.longreprtext
            # A skip within a case carries the engine's note on how to replay it.
            why = why.removeprefix("Skipped: ").partition("\nautotest: seed")[0]
            conclusion = Conclusion("skipped", why, compared)
        elif any(report.when == "call" for report in reports):
            conclusion = Conclusion("passed")
        else:
            conclusion = Conclusion("skipped", "only its fixtures were run", compared=False)
        self._add(item, conclusion, tally)

    def add_interrupted(self, item: pytest.Item, tally: Tally) -> None:
        if tally.findings:
            self._add(item, Conclusion("failed"), tally)
            self.notes += [
                f"{item.nodeid} was interrupted, after a {headline(finding)}: {finding.message}"
                for finding in tally.findings
            ]

    def _add(self, item: pytest.Item, conclusion: Conclusion, tally: Tally) -> None:
        self._tallies[item.nodeid], self._conclusions[item.nodeid] = tally, conclusion
        if self._json:
            self._json.add(item.nodeid, conclusion, tally)

    def hear(self, report: pytest.TestReport) -> None:
        self._has_any_passed |= report.when == "call" and report.passed

    @property
    def has_compared_nothing(self) -> bool:
        """Undecorated tests that pass make up for decorated ones that never ran, not for declined ones."""
        has_any_case = any(tally.cases.total() for tally in self._tallies.values())
        if not self._conclusions or (self._has_any_passed and not has_any_case):
            return False
        entries = [conclusion.in_report() for conclusion in self._conclusions.values()]
        return exit_status(entries) == ExitStatus.NOTHING_COMPARED

    def warn_if_unsplit(self, terminal: Any) -> None:
        """This comes after pytest's own last line, which is all that many people read."""
        if warning := unsplit_warning(self._tallies.values(), self.options.ranks):
            terminal.write_sep("!", warning, red=True, bold=True)

    def summarise(self, terminal: Any) -> None:
        options, tallies = self.options, self._tallies
        hints = hint_lines(options.known, self._entries, tallies) if options.known else []
        if not (tallies or self.notes or hints or self.errors):
            return
        lines = [*summary_lines(tallies, options.seed, options.ranks), *self.notes, *hints]
        # pytest has shown why tests failed, and the tests that a mark has skipped are no news.
        lines += shortfall_lines(
            {
                test: conclusion
                for test, conclusion in self._conclusions.items()
                if conclusion.outcome == "skipped" and tallies[test].cases.total()
            }
        )
        # With tests left out, the one that shows an entry's bug may be among them.
        if options.known and not terminal.stats.get("deselected"):
            lines += stale_lines(options.known, self._entries, tallies)
        terminal.section("autotest")
        for line in lines:
            terminal.line(line)
        for error in self.errors:
            terminal.line(f"error: {error}", red=True)
        if self.has_compared_nothing:
            terminal.line(NOTHING_COMPARED_TEXT, red=True)
