"""`autotest fuzz`: rounds of random programs, until the time is up."""

import argparse
import time
from dataclasses import dataclass, field
from typing import Any

from autotest._cli.ops import OpCampaign
from autotest._cli.progress import Progress
from autotest._explore.steering import Coverage
from autotest._findings import Tally
from autotest._report.terminal import headline, is_alarming, tally_line

_QUIET_SECONDS = 15  # between plain lines that bring no news


@dataclass
class _Search:
    """One team's rounds, each of which builds on the last. It is one test of the report."""

    tally: Tally = field(default_factory=Tally)
    coverage: Coverage = field(default_factory=Coverage)
    rounds: int = 0


class Fuzz(OpCampaign):
    """The command `autotest fuzz`, as the leader runs it."""

    command = "fuzz"

    def __init__(self, arguments: argparse.Namespace) -> None:
        super().__init__(arguments)
        if arguments.replay and arguments.replay.test.partition("[")[0] != self.command:
            raise ValueError(f"--replay: the token is for {arguments.replay.test}, not for a fuzzed program")
        self._searches: dict[str, _Search] = {}
        self._spent = self._said = 0.0

    def effort(self) -> dict[str, Any]:
        return {"silent_calls": 48, "loud_calls": 8}

    def explore(self, earlier: list[Any]) -> None:
        limit, replay = self.arguments.time, self.arguments.replay
        for entry in earlier:
            for name, each in entry["searches"].items():
                tally, coverage = Tally.from_json(each["tally"]), Coverage(**each["coverage"])
                self._searches[name] = _Search(tally, coverage, each["rounds"])
            self._spent = self._said = entry["seconds"]
            print(f"resuming after {self._spent:.0f} of {limit:g} seconds", flush=True)
        self._start = time.monotonic() - self._spent
        names = [replay.test] if replay else ["fuzz", *(f"fuzz[{at + 1}]" for at in range(1, self.jobs))]
        self._searches |= {name: _Search() for name in names if name not in self._searches}
        try:
            with Progress(round(limit), round(self._spent), "s") as progress:
                self.teams.share(names, lambda name: self._search(name, progress))
        finally:
            self.report.data["rounds"] = sum(each.rounds for each in self._searches.values())
            self.report.data["pairs"] = max(each.coverage.pairs for each in self._searches.values())
            for name, search in self._searches.items():
                self.add(name, search.tally)

    def _search(self, name: str, progress: Progress) -> None:
        search, limit = self._searches[name], self.arguments.time
        while self._spent < limit and not (
            (search.rounds and self.arguments.replay) or search.tally.internal_error
        ):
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

    def _round(self, name: str, search: _Search) -> None:
        def listen(message: dict[str, Any]) -> None:
            search.coverage = Coverage(**message["coverage"])

        job = {"test": name, "round": search.rounds, "tally": search.tally, "coverage": search.coverage}
        with self.remote(job, listen) as test:
            if test.interrupted or test.fault:  # then it has this round's findings alone
                seen = {each.identity for each in search.tally.findings}
                search.tally.unwritten += test.tally().unwritten
                search.tally.findings += [each for each in test.tally().findings if each.identity not in seen]
            else:
                search.tally = test.tally()
