"""`autotest watch`."""

import argparse
import os
import socket
import tempfile

from autotest._cli.scripts import ScriptCommand, say
from autotest._report.exit_status import ExitStatus, exit_status
from autotest._report.stored.reading import read_report
from autotest._report.text.runs import listed
from autotest._runs import recordings
from autotest._runs.commands import TMP
from autotest._runs.watch import watch


class Watch(ScriptCommand):
    name = "watch"

    def __init__(self, arguments: argparse.Namespace) -> None:
        super().__init__(arguments, arguments.steps, arguments.timeout)
        self._folder = self.claim(may_join=arguments.ranks is None)
        self._draft = recordings.begin(arguments.out) if arguments.record and self._folder.is_first else None

    def run(self) -> int:
        return super().run() if self._folder.is_first else self._join()

    def _join(self) -> int:
        out = self.arguments.out
        say(f"another `autotest watch` is using {out}, and will check this command's ranks with its own")
        try:
            with tempfile.TemporaryDirectory(prefix="autotest-") as tmp:
                status = self._folder.join(
                    self.command.filled(TMP, tmp), f"{socket.gethostname()}-{os.getpid()}"
                )
            if status:
                return self._fail(f"the command ended with status {status}", ExitStatus.FAILED)
            tests = read_report(out)["tests"]
        except ValueError as error:
            return self._fail(str(error), ExitStatus.USAGE_ERROR)
        except KeyboardInterrupt:
            return ExitStatus.INTERRUPTED
        count = sum(len(test["findings"]) for test in tests)
        say(f"the run has {count} finding(s); report: {out / 'report.html'}")
        return exit_status(tests)

    def check(self) -> None:
        watch(self.verdict, self.command, self.session, self._draft, self._folder.invite)

    def closing_lines(self) -> list[str]:
        verdict = self.verdict
        undecided = listed("one run cannot decide these, so use `autotest compare`", verdict.undecided)
        return [*undecided, f"watched {verdict.steps} step(s) on {verdict.ranks} rank(s)"]
