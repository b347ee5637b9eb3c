"""`autotest search`."""

import argparse
import hashlib
import os
import re
import shutil
import time
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotest._cli.checkpoints import Checkpoints
from autotest._cli.progress import Progress
from autotest._cli.scripts import ScriptCommand, check_program, say
from autotest._core.findings import Finding, Tally
from autotest._engine.recovery.loaded_code import Fingerprints, fingerprint, loaded_code
from autotest._recording.script.code_list import read_code_list
from autotest._report.exit_status import ExitStatus
from autotest._report.stored.json_file import JsonReport
from autotest._runs.commands import TMP, Command
from autotest._runs.search.comparer import Comparer, comparisons
from autotest._runs.search.loop import search
from autotest._runs.search.results import Results
from autotest._runs.search.space import Combination, Space
from autotest._runs.search.summary import Summary
from autotest._runs.session import DEFAULT_TIMEOUT
from autotest._runs.verdict import TARGET, Verdict

_ENVIRONMENT = "the environment"  # in the place of a file, among the fingerprints
# Variables that differ between two terminals, or two jobs of a scheduler.
_INCIDENTAL = re.compile(
    "_|OLDPWD|SHLVL|TERM|COLORTERM|COLUMNS|LINES|DISPLAY|WINDOWID|TMUX|STY|HOSTNAME"
    "|(TERM|TMUX|SSH|XDG|DBUS|VSCODE|GPG|SLURMD?|PYTEST)_.*"
)
_BETWEEN_REPORTS = 5.0  # seconds


class Search(ScriptCommand):
    name = "search"

    def __init__(self, arguments: argparse.Namespace) -> None:
        super().__init__(arguments, arguments.steps, arguments.timeout or DEFAULT_TIMEOUT)
        self._space = space = Space([*arguments.vary, *arguments.both], self.command)
        for combination in space.single_changes():
            check_program(space.command_of(combination))
        self._folder, self._results = self.claim(), Results(space)
        self._has_finished = False

    def check(self) -> None:
        arguments, results = self.arguments, self._results
        spent = self._resume()
        if not results.verdicts:
            shutil.rmtree(arguments.out / "combinations", ignore_errors=True)
        advice = (
            "" if self.command.mentions(TMP) else f" If it writes checkpoints, give it {TMP} as their folder."
        )
        say(f"search runs the script several times for each of {self._space.size:,} combinations.{advice}")
        session = replace(self.session, say=lambda _: None, shows_output=False, on_finding=lambda _: None)
        comparer, began = Comparer(self._space, session), time.monotonic() - spent
        started: dict[Combination, float] = {}
        reported, is_late = time.monotonic(), False

        def has_time() -> bool:
            return time.monotonic() - began < arguments.time

        with (
            comparisons(comparer, arguments.jobs) as start_comparison,
            Progress(self._space.size, len(results.verdicts), "combinations") as progress,
        ):

            def start(combination: Combination) -> Future[Verdict]:
                nonlocal is_late
                if results.verdicts and not (has_time() or is_late):
                    is_late = True
                    say("the time is up, so only what has failed is followed up; Ctrl-C reports it as it is")
                progress.starting(self._space.name(combination))
                started[combination] = time.time()
                return start_comparison(combination)

            for combination in search(results, start, has_time, self.session.seed, arguments.jobs):
                code = self._code_of(combination, comparer.code_list(combination), started[combination])
                self._save(combination, code, time.monotonic() - began)
                line = Summary(results).progress_line(combination)
                progress.reached(len(results.verdicts), line, notable=bool(results.findings(combination)))
                if time.monotonic() - reported > _BETWEEN_REPORTS or results.findings(combination):
                    self._write(complete=False)
                    reported = time.monotonic()
        self._has_finished = True
        self._checkpoints.remove()

    def _resume(self) -> float:
        """Takes over what an unfinished search has judged, and returns its seconds."""
        arguments, session, results = self.arguments, self.session, self._results
        known = arguments.known.read_bytes() if session.known else None
        options = [session.steps, session.timeout, session.imports, known, list(vars(self.verdict))]
        identity = [self.name, self._space, os.getcwd(), options]
        self._checkpoints = Checkpoints(arguments.out, identity, self._outputs)
        entries = self._checkpoints.resume([], arguments.resume, {_ENVIRONMENT: _environment()})
        loaded_code.watch()
        self._checkpoints.note_code([*loaded_code.news(), (_ENVIRONMENT, _environment())])
        for entry in entries:
            saved = entry["verdict"]
            findings = list(map(Finding.from_json, saved["findings"]))
            verdict = Verdict(**saved | {"findings": findings, "matched": set(saved["matched"])})
            results.verdicts[tuple(entry["combination"])] = verdict
        results.verdicts = {
            own: verdict for own, verdict in results.verdicts.items() if results.is_judged(own)
        }
        if results.verdicts:
            say(f"resuming after {len(results.verdicts)} combination(s)")
        return entries[-1]["seconds"] if entries else 0.0

    def _code_of(self, combination: Combination, listing: Path, started: float) -> Fingerprints:
        """A file that was edited while the comparison ran gets no fingerprint that it could have later."""
        files = read_code_list(listing)
        listing.unlink(missing_ok=True)
        for own in (combination, self._space.reference_of(combination)):
            files |= _named_files(self._space.command_of(own))
        code = []
        for file in filter(os.path.isfile, files):
            found = fingerprint(file)
            code.append((file, found if found and os.path.getmtime(file) < started else "edited"))
        return code

    def _save(self, combination: Combination, code: Fingerprints, seconds: float) -> None:
        verdict = self._results.verdicts[combination]
        saved: dict[str, Any] = vars(verdict) | {"matched": sorted(verdict.matched)}
        self._checkpoints.note_code(code)
        self._checkpoints.append({"combination": combination, "verdict": saved, "seconds": seconds})

    def _summarized(self) -> Summary:
        arguments, session = self.arguments, self.session
        given = {"steps": arguments.steps, "timeout": arguments.timeout, "seed": session.seed}
        options = [f"--{name}={str(value).removesuffix('.0')}" for name, value in given.items() if value]
        options += [f"--known={arguments.known}"] if session.known else []
        options += [f"--import={module}" for module in session.imports]
        return Summary(self._results, options)

    def closing_lines(self) -> list[str]:
        lines, results = list(self._summarized().lines()), self._results
        if not self._has_finished:
            lines.append("The search did not finish. The same command goes on from here.")
        elif any(results.open_combinations()):
            lines.append(f"The time was up after {self.arguments.time:g} s; --time gives it more.")
        if self._has_finished and self._summarized().status == ExitStatus.NOTHING_COMPARED:
            lines.append("It cannot pass, since the combinations above were not compared.")
        return lines

    def summary(self) -> list[str]:
        return self.closing_lines()

    def tallies(self) -> dict[str, Tally]:
        """With every sighting of a finding, so that all of them become known."""
        results = self._results
        return {
            own.name: own.tally
            for combination, own in results.verdicts.items()
            if results.findings(combination)
        }

    def status(self, report: JsonReport) -> ExitStatus:
        return self._summarized().status

    def _write(self, complete: bool) -> JsonReport:
        summary, verdicts = self._summarized(), self._results.verdicts.values()
        about = {"command": self.name, "complete": self._has_finished, "search": summary.about()}
        ranks = max((verdict.ranks for verdict in verdicts), default=0) or 1
        report = JsonReport(None, self.session.seed, ranks, TARGET, about=about)
        for test in summary.tests():
            report.add(*test)
        if version := next((verdict.version for verdict in verdicts if verdict.version != "0"), None):
            report.data["versions"]["torch"] = version
        report.write_to(self.arguments.out / "report.json", self._outputs)
        return report


def _environment() -> str:
    """A digest, since variables may hold secrets."""
    variables = sorted(item for item in os.environ.items() if not _INCIDENTAL.fullmatch(item[0]))
    return hashlib.sha256(ascii(variables).encode()).hexdigest()


def _named_files(command: Command) -> set[str]:
    """Such as the program, a shell script, or the configuration in `--config=run.yaml`."""
    program = shutil.which(command.words[0], path=command.env.get("PATH")) or ""
    texts = [program, *command.typed, *(word.partition("=")[2] for word in command.typed)]
    return {os.path.abspath(text) for text in texts if os.path.isfile(text)}
