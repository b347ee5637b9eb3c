"""`autotest fuzz`: rounds of random programs, until the time is up."""

import argparse
import time
from dataclasses import dataclass, field, replace
from typing import Any

from autotest._cli.ops import OpCampaign
from autotest._cli.progress import Progress
from autotest._core.findings import BODY, Tally
from autotest._explore.steering import FuzzCoverage
from autotest._report.text.terminal import headline, is_alarming, tally_line

_QUIET_SECONDS = 15  # between plain lines that bring no news


@dataclass
class _FuzzRounds:
    """One team's rounds, each of which builds on the last. It is one test of the report."""

    tally: Tally = field(default_factory=Tally)
    coverage: FuzzCoverage = field(default_factory=FuzzCoverage)
    rounds: int = 0

    @property
    def is_stuck(self) -> bool:
        """Whether each further round would end in the same error."""
        new = {(finding.kind, finding.op) for finding in self.tally.findings if not finding.known}
        return bool(self.tally.internal_error) or ("error", BODY) in new


class Fuzz(OpCampaign):
    """The command `autotest fuzz`, as the leader runs it."""

    command = "fuzz"

    def __init__(self, arguments: argparse.Namespace) -> None:
        super().__init__(arguments)
        if arguments.replay and arguments.replay.test.partition("[")[0] != self.command:
            raise ValueError(f"--replay: the token is for {arguments.replay.test}, not for a fuzzed program")
        self._searches: dict[str, _FuzzRounds] = {}
        self._spent = self._said = 0.0

    def effort(self) -> dict[str, Any]:
        return {"silent_calls": 48, "loud_calls": 8}

    def explore(self, earlier: list[Any]) -> None:
        limit, replay = self.arguments.time, self.arguments.replay
        for entry in earlier:
            for name, saved in entry["searches"].items():
                tally, coverage = Tally.from_json(saved["tally"]), FuzzCoverage(**saved["coverage"])
                self._searches[name] = _FuzzRounds(tally, coverage, saved["rounds"])
            self._spent = self._said = entry["seconds"]
            print(f"resuming after {self._spent:.0f} of {limit:g} seconds", flush=True)
        self._start = time.monotonic() - self._spent
        names = [replay.test] if replay else ["fuzz", *(f"fuzz[{at + 1}]" for at in range(1, self.jobs))]
        self._searches |= {name: _FuzzRounds() for name in names if name not in self._searches}
        try:
            with Progress(round(limit), round(self._spent), "s") as progress:
                self.teams.share(names, lambda name: self._search(name, progress))
        finally:
            self.report.data["rounds"] = sum(search.rounds for search in self._searches.values())
            self.report.data["pairs"] = max(search.coverage.pairs for search in self._searches.values())
            for name, search in self._searches.items():
                self.add(name, self._final_tally(search))

    def _final_tally(self, search: _FuzzRounds) -> Tally:
        """The fuzzer sets out to run for a time, and not for a number of cases. But it must reach the ops."""
        tally = replace(search.tally, is_unfinished=False)
        if self.arguments.replay:
            return tally
        # Programs also cast and redistribute, and those steps say nothing about the ops.
        numbers = range(len(self.subjects))
        if not any(search.coverage.checked_steps(number, "checked") for number in numbers):
            tally.missed = "none of the ops was part of a checked program"
        elif tally.declined_split_cases and not any(
            search.coverage.checked_steps(number, "checked split") for number in numbers
        ):
            tally.missed = "none of the ops got a split input in a checked program"
        return tally

    def _search(self, name: str, progress: Progress) -> None:
        search, limit = self._searches[name], self.arguments.time
        while self._spent < limit and not ((search.rounds and self.arguments.replay) or search.is_stuck):
            before = len(search.tally.findings)
            self._round(name, search)
            search.rounds, self._spent = search.rounds + 1, time.monotonic() - self._start
            self.checkpoints.replace({"seed": self.seed, "seconds": self._spent, "searches": self._searches})
            now = round(min(self._spent, limit))
            for finding in filter(is_alarming, search.tally.findings[before:]):
                progress.reached(now, headline(finding), notable=True)
            line = f"{search.coverage.pairs} pairs of op and layout; {tally_line(search.tally)}"
            progress.starting(line)
            if progress.is_bar or self._spent - self._said > _QUIET_SECONDS:
                progress.reached(now, line, notable=False)
                self._said = self._spent

    def _round(self, name: str, search: _FuzzRounds) -> None:
        def listen(message: dict[str, Any]) -> None:
            search.coverage = FuzzCoverage(**message["coverage"])

        job = {"test": name, "round": search.rounds, "tally": search.tally, "coverage": search.coverage}
        with self.remote(job, listen) as test:
            if test.interrupted or test.fault:  # then it has this round's findings alone
                seen = {finding.identity for finding in search.tally.findings}
                search.tally.unwritten += test.tally().unwritten
                search.tally.findings += [
                    finding for finding in test.tally().findings if finding.identity not in seen
                ]
            else:
                search.tally = test.tally()
