"""What a run found: the closing summary, the JSON report and the known-findings file."""

from collections.abc import Sequence
from typing import Any

import pytest

from autotest.engine.known import Entry, KnownFileError, add_known, read_known, stale_entries
from autotest.findings import Tally
from autotest.plugin.options import RunOptions
from autotest.report.json_file import JsonReport
from autotest.report.terminal import headline, summary_lines


class Results:
    def __init__(self, options: RunOptions) -> None:
        self.options = options
        self.notes: list[str] = []
        self._tallies: dict[str, Tally] = {}
        self._json: JsonReport | None = None
        self._entries: list[Entry] = []
        self.known_file: str | None = None
        if options.known and (options.known.exists() or not options.write_known):
            try:
                self._entries, self.known_file = read_known(options.known), str(options.known)
            except KnownFileError as error:
                raise pytest.UsageError(f"--autotest-known: {error}") from None

    def begin(self, has_file: bool) -> None:
        options = self.options
        try:
            if options.json and has_file:
                self._json = JsonReport(options.json, options.seed, options.ranks, options.target)
        except OSError as error:
            raise pytest.UsageError(f"--autotest-json={options.json}: {error.strerror}") from None

    def add(self, item: pytest.Item, reports: Sequence[pytest.TestReport], tally: Tally) -> None:
        skips = [
            "xfailed" if hasattr(each, "wasxfail") else "skipped"
            for each in reports
            if each.skipped and type(each) is pytest.TestReport
        ]
        self._add(
            item, "failed" if any(each.failed for each in reports) else next(iter(skips), "passed"), tally
        )

    def add_interrupted(self, item: pytest.Item, tally: Tally) -> None:
        if tally.findings:
            self._add(item, "failed", tally)
            self.notes += [
                f"{item.nodeid} was interrupted, after a {headline(each)}: {each.message}"
                for each in tally.findings
            ]

    def _add(self, item: pytest.Item, outcome: str, tally: Tally) -> None:
        self._tallies[item.nodeid] = tally
        if self._json:
            self._json.add(item.nodeid, outcome, tally)

    def summarise(self, terminal: Any) -> None:
        if not self._tallies and not self.notes:
            return
        options, tallies = self.options, list(self._tallies.values())
        lines = [*summary_lines(tallies, options.seed, options.ranks), *self.notes]
        # With tests left out, the one that shows an entry's bug may be among them.
        if not terminal.stats.get("deselected") and (stale := stale_entries(self._entries, tallies)):
            lines.append(
                f"{options.known}: these did not reproduce, although their ops ran in their layouts:"
            )
            lines += [f"  entry {each.number} ({each.op}, {each.kind})" for each in stale]
        if options.write_known and options.known:
            new = [
                (test, finding, tally.target, tally.version)
                for test, tally in self._tallies.items()
                for finding in tally.findings
                if not finding.known and tally.target
            ]
            lines.append(
                f"{options.known}: added {add_known(options.known, new)} entries; give each its real reason"
            )
        terminal.section("autotest")
        for line in lines:
            terminal.line(line)
