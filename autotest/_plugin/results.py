"""What a run found: the closing summary, the reports and the known-findings file."""

from collections.abc import Collection, Sequence
from typing import Any

import pytest

from autotest._engine.known import KnownFileError, add_known, read_known, stale_entries
from autotest._findings import Tally
from autotest._plugin.options import RunOptions
from autotest._report.html import write_html
from autotest._report.json_file import JsonReport
from autotest._report.terminal import headline, summary_lines


class Results:
    def __init__(self, options: RunOptions) -> None:
        self.options = options
        self.notes: list[str] = []
        self._tallies: dict[str, Tally] = {}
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
                    options.json, options.seed, options.ranks, options.target, about={"complete": False}
                )
        except OSError as error:
            raise pytest.UsageError(f"--autotest-json={options.json}: {error.strerror}") from None
        # Now too, so that a bad path shows early and a killed run leaves no earlier run's page.
        if why := self._write_html():
            self._json = None
            raise pytest.UsageError(why)

    def finish(self, due: Collection[str], ended_normally: bool) -> None:
        """`due` names the tests that were to run."""
        if self._json:
            self._json.data["complete"] = ended_normally and all(name in self._tallies for name in due)
            self._json.write()
        if why := self._write_html():
            self.notes.append(why)
        elif self._json and self.options.html:
            self.notes.append(f"report: {self.options.html}")

    def _write_html(self) -> str | None:
        """Returns why it could not."""
        try:
            if self._json and self.options.html:
                write_html(self._json.data, self.options.html)
        except OSError as error:
            return f"--autotest-html={self.options.html}: {error.strerror}"
        return None

    def add(self, item: pytest.Item, reports: Sequence[pytest.TestReport], tally: Tally) -> None:
        skip = next((each for each in reports if each.skipped and type(each) is pytest.TestReport), None)
        if any(each.failed for each in reports):
            self._add(item, "failed", tally)
        elif skip is None or hasattr(skip, "wasxfail"):
            self._add(item, "passed" if skip is None else "xfailed", tally)
        else:
            why = skip.longrepr[2] if isinstance(skip.longrepr, tuple) else skip.longreprtext
            # A skip within a case carries the engine's note on how to replay it.
            self._add(item, "skipped", tally, why.removeprefix("Skipped: ").partition("\nautotest: seed")[0])

    def add_interrupted(self, item: pytest.Item, tally: Tally) -> None:
        if tally.findings:
            self._add(item, "failed", tally)
            self.notes += [
                f"{item.nodeid} was interrupted, after a {headline(each)}: {each.message}"
                for each in tally.findings
            ]

    def _add(self, item: pytest.Item, outcome: str, tally: Tally, skipped_because: str | None = None) -> None:
        self._tallies[item.nodeid] = tally
        if self._json:
            self._json.add(item.nodeid, outcome, tally, skipped_because=skipped_because)

    def summarise(self, terminal: Any) -> None:
        if not self._tallies and not self.notes:
            return
        options, tallies = self.options, list(self._tallies.values())
        lines = [*summary_lines(self._tallies, options.seed, options.ranks), *self.notes]
        # With tests left out, the one that shows an entry's bug may be among them.
        if not terminal.stats.get("deselected") and (stale := stale_entries(self._entries, tallies)):
            lines.append(
                f"{options.known}: these did not reproduce, although their ops ran in their layouts:"
            )
            lines += [f"  entry {each.number} ({each.op}, {each.kind})" for each in stale]
        if options.write_known and options.known:
            lines.append(add_known(options.known, self._tallies))
        terminal.section("autotest")
        for line in lines:
            terminal.line(line)
