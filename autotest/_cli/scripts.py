"""What the commands for a user's own script share: their session, their reports and their end."""

import argparse
import shutil
import signal
import sys
from abc import ABC, abstractmethod

from autotest._core.findings import Finding, Tally
from autotest._engine import parsing
from autotest._engine.known.entries import add_known, read_known
from autotest._report.exit_status import ExitStatus, exit_status
from autotest._report.html.page import write_html
from autotest._report.stored.json_file import JsonReport
from autotest._report.stored.outputs import Outputs
from autotest._report.text.runs import listed, script_finding_text
from autotest._runs.commands import Command
from autotest._runs.launching.job import CannotStart
from autotest._runs.launching.terminal import show
from autotest._runs.session import Session
from autotest._runs.sharing import OutFolder
from autotest._runs.verdict import TARGET, Verdict

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def say(text: str) -> None:
    show(f"autotest: {text}")


def check_program(command: Command) -> None:
    program = command.words[0]
    if "{" not in program and not shutil.which(program, path=command.env.get("PATH")):
        advice = f"; put its interpreter first, as in: python {program}" if program.endswith(".py") else ""
        advice = "; give the command as separate words, without quotes" if " " in program else advice
        raise ValueError(f"cannot run {program!r}: there is no such program{advice}")


class ScriptCommand(ABC):
    """Making one checks the command line, and raises `ValueError` before anything runs."""

    name: str

    def __init__(self, arguments: argparse.Namespace, steps: int | None, timeout: float | None) -> None:
        self.arguments, self.command = arguments, Command.of(arguments.words, arguments.ranks)
        check_program(self.command)
        known = parsing.known_to_read("--", arguments.known, arguments.write_known)
        entries, imports = read_known(known) if known else [], tuple(getattr(arguments, "imports", ()))
        self.session = Session(
            arguments.out, steps, timeout, arguments.seed, entries, say, True, imports, self._show
        )
        self.verdict = Verdict(self.name, str(self.command), entries, ranks=arguments.ranks or 0)

    def claim(self, may_join: bool = False) -> OutFolder:
        out = self.arguments.out
        try:
            folder = OutFolder(out)
        except OSError as error:
            raise ValueError(f"cannot write to {out}: {error.strerror}") from None
        if not (folder.is_first or may_join):
            raise ValueError(f"another command of autotest is using {out}; give another --out")
        return folder

    @abstractmethod
    def check(self) -> None:
        """Fill in the verdict."""

    @abstractmethod
    def closing_lines(self) -> list[str]: ...

    def _show(self, finding: Finding) -> None:
        show(f"\n{script_finding_text(finding)}\n")
        self._write(complete=False)

    def run(self) -> int:
        self._outputs, status = Outputs(), ExitStatus.OK
        for number in _ENDING_SIGNALS:
            if number == signal.SIGTERM or signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                signal.signal(number, _interrupt_once)
        try:
            self.check()
        except KeyboardInterrupt:
            status, self.verdict.obstacle = ExitStatus.INTERRUPTED, "the run was interrupted"
        except CannotStart as error:
            return self._fail(str(error), ExitStatus.USAGE_ERROR)
        except OSError as error:
            self._outputs.fail(error.filename or self.arguments.out, error)
            self.verdict.obstacle = f"a file could not be written: {error}"
        _ignore_signals()
        page = self.arguments.out / "report.html"
        show("\n".join(["", *self.summary()]))
        report = self._write(complete=not status)
        if self.arguments.write_known and not status:
            with self._outputs.writing(self.arguments.known):
                show(add_known(self.arguments.known, self.tallies()))
        with self._outputs.writing(page, replaces_report=True):
            write_html(report.data, page)
            show(f"report: {page}")
        status = status or self.status(report)
        for problem in self._outputs.errors([]):
            status = self._fail(problem, status if status == ExitStatus.FAILED else ExitStatus.UNWRITTEN)
        return status

    def tallies(self) -> dict[str, Tally]:
        """For `--write-known`."""
        return {self.verdict.name: self.verdict.tally}

    def status(self, report: JsonReport) -> ExitStatus:
        return exit_status(report.data["tests"])

    def summary(self) -> list[str]:
        """A long run's own output has buried the findings, so they come once more."""
        verdict = self.verdict
        lines = [f"{script_finding_text(finding)}\n" for finding in verdict.findings]
        lines += [*listed("layout", verdict.layout), *self.closing_lines()]
        lines.append(f"findings: {len(verdict.new)} new, {len(verdict.findings) - len(verdict.new)} known")
        if verdict.obstacle and not any(
            finding.kind in ("error", "crash", "hang") for finding in verdict.new
        ):
            lines.append(
                f"{'the check is not complete' if verdict.new else 'it cannot pass'}: {verdict.obstacle}"
            )
        return lines

    def _write(self, complete: bool) -> JsonReport:
        verdict, path = self.verdict, self.arguments.out / "report.json"
        about = {"command": self.name, "complete": complete}
        report = JsonReport(None, self.session.seed, verdict.ranks or 1, TARGET, about=about)
        report.add(verdict.name, verdict.conclusion, verdict.tally)
        if verdict.version != "0":
            report.data["versions"]["torch"] = verdict.version
        report.write_to(path, self._outputs)
        return report

    def _fail(self, why: str, status: ExitStatus) -> ExitStatus:
        print(f"autotest {self.name}: error: {why}", file=sys.stderr, flush=True)
        return status


def _ignore_signals() -> None:
    for number in _ENDING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _interrupt_once(number: int, frame: object) -> None:
    """A second one must not leave processes behind."""
    _ignore_signals()
    raise KeyboardInterrupt
