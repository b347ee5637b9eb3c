"""`autotest compare`."""

import argparse
from dataclasses import replace
from pathlib import Path

from autotest._cli.scripts import ScriptCommand, check_program, say
from autotest._report.text.runs import listed
from autotest._runs import recordings
from autotest._runs.commands import TMP, Command
from autotest._runs.comparing.comparison import Comparison
from autotest._runs.comparing.runner import Script
from autotest._runs.recordings import Recorded
from autotest._runs.session import DEFAULT_TIMEOUT


class Compare(ScriptCommand):
    name = "compare"

    def __init__(self, arguments: argparse.Namespace) -> None:
        super().__init__(arguments, arguments.steps, arguments.timeout or DEFAULT_TIMEOUT)
        then = (
            None
            if arguments.then is None
            else Command.parse(arguments.then, arguments.then_ranks or arguments.ranks)
        )
        if then:
            check_program(then)
        elif arguments.then_ranks:
            raise ValueError("--then-ranks needs --then")
        if then and arguments.stop_after and arguments.steps and arguments.steps <= arguments.stop_after:
            raise ValueError(
                "--steps counts the steps after the resume too, so it must be more than --stop-after"
            )
        if arguments.stop_after and not then:
            self.session = replace(
                self.session, steps=min(arguments.stop_after, arguments.steps or arguments.stop_after)
            )
        self._test = Script(self.command, then, arguments.stop_after if then else None)
        self._reference = self._chosen_reference()
        self._folder = self.claim()

    def _chosen_reference(self) -> Command | Recorded:
        text, ranks = self.arguments.reference, self.arguments.reference_ranks
        if text is None:
            return replace(self.command, ranks=ranks or 1)
        if not (text.strip() and Path(text).expanduser().is_dir()):
            reference = Command.parse(text, ranks)
            try:
                check_program(reference)
            except ValueError as error:
                raise ValueError(
                    f"--reference is no folder with a recording, and as a command: {error}"
                ) from None
            return reference
        if ranks or self._test.then:
            raise ValueError(
                "a recording goes with neither --reference-ranks nor --then; give --reference a command"
            )
        return recordings.load(Path(text).expanduser())

    def check(self) -> None:
        advice = (
            ""
            if self.command.mentions(TMP)
            else f" If it writes checkpoints or resumes from them, give it {TMP} as their folder."
        )
        say(f"compare runs the script several times.{advice}")
        Comparison(self.verdict, self._test, self._reference, self.session).run()

    def closing_lines(self) -> list[str]:
        verdict = self.verdict
        lines = [
            *listed("forced, to line the runs up", verdict.forced),
            *listed("not decided", verdict.undecided),
        ]
        if verdict.tensors:
            count = sum(entry["status"] != "not compared" for entry in verdict.tensors)
            steps = max(entry["step"] for entry in verdict.tensors)
            lines.append(
                f"compared {count} tensors in {steps} step(s), on {verdict.ranks} rank(s) against "
                f"{verdict.reference_ranks}"
            )
        return lines
