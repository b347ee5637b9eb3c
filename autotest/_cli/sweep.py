"""`autotest sweep`: one op after another."""

import argparse
from typing import Any

from autotest._catalog.error_inputs import has_error_inputs
from autotest._catalog.opinfo import Subject
from autotest._cli.ops import OpCampaign
from autotest._cli.progress import Progress
from autotest._core.findings import Tally
from autotest._engine.compile.backends import OFF, find_backend
from autotest._engine.settings import Settings
from autotest._explore.redistribution import with_redistribution
from autotest._report.text.terminal import is_alarming, tally_line

_FEW = 40  # ops, up to which each gets more cases and a longer search for its smallest findings
_DEPTH = 6


class Sweep(OpCampaign):
    """The command `autotest sweep`, as the leader runs it."""

    command = "sweep"

    def __init__(self, arguments: argparse.Namespace) -> None:
        super().__init__(arguments)
        index, count = arguments.shard
        if arguments.errors and arguments.dtype:
            raise ValueError("--errors takes no --dtype: each error input has its own")
        if arguments.errors and arguments.reference != "torch":
            raise ValueError(f"--errors takes no --reference={arguments.reference}: the errors are torch's")
        self.graph = arguments.graph or (arguments.replay and arguments.replay.graph)
        if self.graph not in (None, OFF):
            find_backend(self.graph)
        if arguments.graph_cases and self.graph is None:
            raise ValueError("--graph-cases needs --graph=BACKEND")
        wanted = [
            at
            for at, subject in enumerate(self.subjects)
            if arguments.ops or not arguments.errors or any(map(has_error_inputs, subject.infos))
        ]
        self.numbers = wanted[index - 1 :: count]
        self.thorough = len(wanted) <= _FEW  # whatever the shard, so that shards add up to the whole
        if token := arguments.replay:
            self.numbers = [at for at, subject in enumerate(self.subjects) if subject.name == token.test]
            if not self.numbers:
                raise ValueError(f"--replay: the token is for {token.test}, which is not among the ops")

    def chosen(self) -> list[Subject]:
        return with_redistribution(**self.selection)

    def effort(self) -> dict[str, Any]:
        silent, loud = (150, 24) if self.thorough else (30, 4)
        return {
            "cases": self.arguments.cases,
            "silent_calls": silent,
            "loud_calls": loud,
            "graph": self.graph,
            "graph_cases": self.arguments.graph_cases or Settings.graph_cases,
        }

    def details(self) -> dict[str, Any]:
        dtypes, depth = list(dict.fromkeys(self.arguments.dtype)), _DEPTH if self.thorough else 1
        return super().details() | {
            "dtypes": dtypes,
            "depth": depth,
            "errors": self.arguments.errors,
            "reference": self.arguments.reference,
        }

    def replay_flags(self) -> list[str]:
        flags = super().replay_flags()
        flags += [f"--{flag}" for flag in ("modules", "errors") if getattr(self.arguments, flag)]
        if self.arguments.reference == "numpy":
            flags.append("--reference=numpy")
        return flags

    def pieces(self) -> int:
        return len(self.numbers)

    def explore(self, earlier: list[Any]) -> None:
        numbers = {self.subjects[at].name: at for at in self.numbers}
        for entry in earlier:
            self.add(entry["op"], Tally.from_json(entry["tally"]), numbers.pop(entry["op"]))
        if earlier:
            print(f"resuming after {len(earlier)} of {len(self.numbers)} ops", flush=True)
        with Progress(len(self.numbers), len(earlier), "ops") as progress:
            self.teams.share(numbers.values(), lambda number: self._sweep(number, progress))

    def _sweep(self, number: int, progress: Progress) -> None:
        name = self.subjects[number].name
        progress.starting(name)
        with self.remote({"test": name, "subject": number}) as test:
            tally = test.tally()
            if not test.interrupted:
                self.checkpoints.append({"seed": self.seed, "op": name, "tally": tally})
            if tally.findings or not test.interrupted:
                self.add(name, tally, number)
        line = f"{name}: {tally_line(tally)}"
        progress.reached(len(self.tallies), line, any(map(is_alarming, tally.findings)))
