"""What the commands that run ranks share: the ranks, the reports, and a clean end however the run stops."""

import argparse
import os
import signal
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from autotest._cli.checkpoints import Checkpoints
from autotest._cli.teams import Crew, Teams, most_teams
from autotest._core.findings import Cause, Conclusion, Tally
from autotest._core.world import world
from autotest._engine import parsing
from autotest._engine.joining import CannotJoin, join_ranks, worker_plan
from autotest._engine.known.entries import add_known, read_known
from autotest._engine.known.hints import hint_lines
from autotest._engine.recovery.loaded_code import Fingerprints, is_installed, loaded_code
from autotest._engine.recovery.resume import RemoteTest
from autotest._engine.settings import Settings
from autotest._proxy.target.errors import PACKAGE
from autotest._ranks.launchers import detect
from autotest._ranks.leader import RanksLost
from autotest._ranks.supervisor import Leading, interrupt
from autotest._ranks.team import Listener, Team
from autotest._ranks.zygote import Zygote
from autotest._report.conclusion import conclude
from autotest._report.exit_status import NOTHING_COMPARED_TEXT, ExitStatus, exit_status
from autotest._report.html.page import write_html
from autotest._report.stored.json_file import JsonReport
from autotest._report.stored.outputs import Outputs
from autotest._report.text.ranks import unsplit_warning
from autotest._report.text.terminal import campaign_text, shortfall_lines, summary_lines

# The options, besides those with fields of their own in the report, that all shards of one run must share.
_DECIDING = "ops ops_from names plan cases reference errors rules graph graph_cases modules device".split()  # noqa: SIM905
_NOT_DECIDING = ("out", "jobs", "resume")  # for the results, so a run may resume with others


class Campaign(ABC):
    """Making one checks the command line, and raises `ValueError` before anything is written."""

    command: str

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.launch = arguments, detect()
        self.mesh = parsing.pinned_mesh("--", arguments.mesh, arguments.replay)
        self.ranks = parsing.world_size("--", arguments.ranks, self.launch, arguments.replay, self.mesh)
        if self.launch and (arguments.jobs or 1) > 1:
            raise ValueError(
                f"--jobs starts its own ranks; under {self.launch.launcher}, use --shard instead"
            )
        self.known = parsing.known_to_read("--", arguments.known, arguments.write_known)
        self._entries = read_known(self.known) if self.known else []
        loaded_code.watch()
        own_code = loaded_code.news()
        inputs = self.choose()
        chosen_code = loaded_code.news()
        self._users_code = [(file, found) for file, found in chosen_code if _is_users(file)]
        self.target = arguments.replay.target if arguments.replay else arguments.target
        parsing.check_device(arguments.device, self.target)
        world.device = arguments.device
        self.tallies: dict[str, Tally] = {}
        self.conclusions: dict[str, Conclusion] = {}
        self._places: dict[str, int] = {}
        self.outputs = Outputs()
        self.checkpoints = Checkpoints(arguments.out, self._identity(inputs), self.outputs)
        self.checkpoints.note_code([*own_code, *chosen_code])

    def _identity(self, inputs: Any) -> Any:
        files = [inputs, self.known and self.known.read_bytes()]
        options = {name: value for name, value in vars(self.arguments).items() if name not in _NOT_DECIDING}
        packages = [PACKAGE, sys.prefix, os.environ.get("PYTHONPATH")]  # where imports find their code
        return [self.command, options, self.ranks, files, packages, list(vars(Tally()))]

    @abstractmethod
    def choose(self) -> Any:
        """Look up what the command line names. Returns what else but code the results depend on."""

    @abstractmethod
    def zygote(self) -> Zygote:
        """What starts this command's workers."""

    def pieces(self) -> int:
        """How many teams could have work."""
        return sys.maxsize

    def busy_cores(self) -> int:
        """How many cores one team keeps busy."""
        return self.ranks

    def effort(self) -> dict[str, Any]:
        """The command's own part of `Settings`."""
        return {}

    @abstractmethod
    def explore(self, earlier: list[Any]) -> None:
        """Do the work, given the checkpoints of an interrupted run."""

    def details(self) -> dict[str, Any]:
        """The command's own part of what workers get."""
        return {}

    def replay_flags(self) -> list[str]:
        """The command's own arguments that a replay needs too."""
        return []

    def closing_lines(self) -> list[str]:
        """The findings and the summary."""
        return [
            campaign_text(self.tallies, self.seed, self.ranks, self.replay_command()),
            *summary_lines(self.tallies, self.seed, self.ranks),
            *shortfall_lines(self.conclusions),
        ]

    def run(self) -> int:
        arguments = self.arguments
        jobs = (
            1
            if self.launch or arguments.replay
            else arguments.jobs or most_teams(arguments.device, self.ranks, self.busy_cores())
        )
        self.jobs = max(min(jobs, self.pieces()), 1)
        zygotes = [self.zygote() for _ in range(self.jobs)]  # before any thread starts
        signal.signal(signal.SIGTERM, interrupt)
        leadings, status = list[Leading](), int(ExitStatus.RANKS_LOST)
        try:
            for zygote in zygotes:
                leadings.append(join_ranks(self.launch, self.ranks, zygote))
            status = self._lead(leadings, [zygote.folder / "journal" for zygote in zygotes])
        except CannotJoin as error:
            for zygote in zygotes[len(leadings) + 1 :]:
                zygote.close()
            status = self._fail(str(error), ExitStatus.RANKS_LOST)
        except OSError as error:
            status = self._fail(str(error), ExitStatus.USAGE_ERROR)
        finally:
            for leading in leadings:
                leading.close(status)
        return int(status)

    def _fail(self, why: str, status: int) -> int:
        print(f"autotest {self.command}: error: {why}", file=sys.stderr, flush=True)
        return status

    def _lead(self, leadings: list[Leading], journals: list[Path]) -> int:
        arguments, earlier = self.arguments, self.checkpoints.resume(self._users_code, self.arguments.resume)
        fixed = arguments.replay.seed if arguments.replay else earlier[0]["seed"] if earlier else None
        self.seed = parsing.seed(arguments.seed) if fixed is None else fixed
        about = {"command": self.command, "complete": False, "dtype": arguments.dtype, "mesh": self.mesh}
        if shard := getattr(arguments, "shard", None):
            options = {name: value for name, value in vars(arguments).items() if name in _DECIDING}
            # Shards may come from other machines, so this leaves the paths out.
            options["code"] = Cause.id_of(*sorted(found for _, found in self._users_code))
            about |= {"shard": shard, "options": options}
        self.report = JsonReport(
            arguments.out / "report.json",
            self.seed,
            self.ranks,
            self.target,
            about=about,
            outputs=self.outputs,
        )
        status = 0
        try:
            self.teams = Teams(list(map(self._crew, range(len(leadings)), leadings, journals)))
            self.explore(earlier)
            self.report.data["complete"] = True
        except KeyboardInterrupt:
            status = ExitStatus.INTERRUPTED
        except RanksLost as lost:
            status = self._fail(str(lost), ExitStatus.RANKS_LOST)
        for number in (signal.SIGINT, signal.SIGTERM):  # a second one must not cut the reports short
            signal.signal(number, signal.SIG_IGN)
        self._put_in_order()
        self._conclude()
        status = status or self.status()
        for name, tally in self.tallies.items():
            if tally.internal_error:
                status = self._fail(f"in {name}, {tally.internal_error}", status)
        for error in self.outputs.errors(self.tallies.values()):
            status = self._fail(error, status or ExitStatus.UNWRITTEN)
        return status

    def status(self) -> ExitStatus:
        """Of a run that has finished."""
        return ExitStatus.OK if self._is_empty_shard() else exit_status(self.report.data["tests"])

    def _is_empty_shard(self) -> bool:
        """Whether the other shards have all the work."""
        return not self.pieces() and getattr(self.arguments, "shard", (1, 1))[0] > 1

    def _crew(self, number: int, leading: Leading, journal: Path) -> Crew:
        leading.leader.await_hellos()
        arguments = self.arguments
        settings = Settings(
            seed=self.seed, target=self.target, timeout=arguments.timeout, exploring=True, **self.effort()
        )
        plan = worker_plan(
            leading,
            settings,
            device=arguments.device,
            mesh=self.mesh,
            known=self.known,
            replay=arguments.replay,
            scripts=(arguments.out / "scripts").resolve(),
            first_device=number * self.ranks,
        )
        plan |= {"command": self.command, **self.details()}
        return Crew(leading, Team(leading.leader, "rank", plan), journal)

    @contextmanager
    def remote(self, job: dict[str, Any], listen: Listener = lambda _: None) -> Iterator[RemoteTest]:
        """The block runs after the job, also when that was interrupted."""
        crew = self.teams.crew
        test = RemoteTest(crew.journal, second_try=True)
        loaded: Fingerprints = []

        def hear(message: dict[str, Any]) -> None:
            if message["what"] == "code":
                loaded.extend(message["files"])
            else:
                listen(message)

        try:
            with self.teams.waiting():
                test.run(crew.team, job, hear, lambda *_: None)
        except (KeyboardInterrupt, RanksLost):
            test.interrupted = True
            yield test
            raise
        self.checkpoints.note_code(loaded)
        yield test

    def add(self, name: str, tally: Tally, place: int = 0) -> None:
        """`place` is that of its piece of work among all. Teams finish them in any order."""
        self._places[name], self.tallies[name] = place, tally
        self.conclusions[name] = conclude(tally, is_generated=True)
        self.report.add(name, self.conclusions[name], tally)

    def _put_in_order(self) -> None:
        self.tallies = dict(sorted(self.tallies.items(), key=lambda each: self._places[each[0]]))
        self.report.sort(self._places)

    def _conclude(self) -> None:
        complete, lines = self.report.data["complete"], self.closing_lines()
        lines += hint_lines(self.known, self._entries, self.tallies) if self.known else []
        print("\n".join(lines), flush=True)  # before any file, so that none can keep it from the terminal
        self._write_files(complete)
        if not complete:
            start = "here" if self.checkpoints.are_saved else "the last point that could be saved"
            print(f"The run did not finish. The same command goes on from {start}.", flush=True)
        elif self._is_empty_shard():
            print("This shard is empty: the shards before it have all the work.", flush=True)
        elif self.status() == ExitStatus.NOTHING_COMPARED:
            print(NOTHING_COMPARED_TEXT, flush=True)
        if warning := unsplit_warning(self.tallies.values(), self.ranks):
            print(f"!!! {warning} !!!", flush=True)

    def _write_files(self, complete: bool) -> None:
        arguments, page = self.arguments, self.arguments.out / "report.html"
        self.report.write()
        if complete:
            self.checkpoints.remove()
        if complete and arguments.write_known:
            with self.outputs.writing(arguments.known):
                added = add_known(arguments.known, self.tallies)
            if not self.outputs.has_failed(arguments.known):
                print(added)
        with self.outputs.writing(page, replaces_report=True):
            write_html(self.report.data, page)
        if not self.outputs.has_failed(page):
            print(f"report: {page}", flush=True)

    def replay_command(self) -> list[str]:
        arguments = self.arguments
        command = ["autotest", self.command, *self.replay_flags()]
        if arguments.device != "cpu":
            command.append(f"--device={arguments.device}")
        command += [f"--import={module}" for module in arguments.imports]
        return [*command, f"--out={arguments.out / 'replay'}"]


def _is_users(file: str) -> bool:
    return file.endswith(".py") and not is_installed(file) and not file.startswith(PACKAGE)
