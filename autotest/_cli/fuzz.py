"""`autotest fuzz`: rounds of random programs, until the time is up."""

import argparse
import time
from typing import Any

from autotest._cli.ops import OpCampaign
from autotest._cli.progress import Progress
from autotest._explore.steering import Coverage
from autotest._findings import Tally
from autotest._report.terminal import headline, is_alarming, tally_line

_QUIET_SECONDS = 15  # between plain lines that bring no news


class Fuzz(OpCampaign):
    """The command `autotest fuzz`, as the leader runs it."""

    command = "fuzz"

    def __init__(self, arguments: argparse.Namespace) -> None:
        super().__init__(arguments)
        if arguments.replay and arguments.replay.test != self.command:
            raise ValueError(f"--replay: the token is for {arguments.replay.test}, not for a fuzzed program")
        self.tally, self.coverage = Tally(), Coverage()

    def effort(self) -> dict[str, Any]:
        return {"silent_calls": 48, "loud_calls": 8}

    def explore(self, earlier: list[Any]) -> None:
        rounds, spent, limit = 0, 0.0, self.arguments.time
        for entry in earlier:
            self.tally, self.coverage = Tally.from_json(entry["tally"]), Coverage(**entry["coverage"])
            rounds, spent = entry["rounds"], entry["seconds"]
            print(f"resuming after {spent:.0f} of {limit:g} seconds", flush=True)
        start, said = time.monotonic() - spent, spent
        try:
            with Progress(round(limit), round(spent), "s") as progress:
                while (
                    spent < limit and not (rounds and self.arguments.replay) and not self.tally.internal_error
                ):
                    before = len(self.tally.findings)
                    self._round(rounds)
                    rounds, spent = rounds + 1, time.monotonic() - start
                    state = {
                        "rounds": rounds,
                        "seconds": spent,
                        "tally": self.tally,
                        "coverage": self.coverage,
                    }
                    self.checkpoints.replace({"seed": self.seed, **state})
                    now = round(min(spent, limit))
                    for finding in filter(is_alarming, self.tally.findings[before:]):
                        progress.reached(now, headline(finding), notable=True)
                    line = f"{self.coverage.pairs} pairs of op and layout; {tally_line(self.tally)}"
                    progress.starting(line)
                    if progress.is_bar or spent - said > _QUIET_SECONDS:
                        progress.reached(now, line, notable=False)
                        said = spent
        finally:
            self.report.data |= {"rounds": rounds, "pairs": self.coverage.pairs}
            self.add(self.command, self.tally)

    def _round(self, number: int) -> None:
        def listen(message: dict[str, Any]) -> None:
            self.coverage = Coverage(**message["coverage"])

        job = {"test": self.command, "round": number, "tally": self.tally, "coverage": self.coverage}
        with self.remote(job, listen) as test:
            if test.interrupted or test.fault:  # then it has this round's findings alone
                seen = {each.identity for each in self.tally.findings}
                self.tally.unwritten += test.tally().unwritten
                self.tally.findings += [each for each in test.tally().findings if each.identity not in seen]
            else:
                self.tally = test.tally()
