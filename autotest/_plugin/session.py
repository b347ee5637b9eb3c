"""The supervisor's side of the plugin: decide where each item runs, and report once for all ranks."""

import atexit
import functools
import os
import signal
from collections.abc import Generator
from typing import Any

import pytest

from autotest._core.marks import TARGET
from autotest._engine.compile.backends import OFF, find_backend
from autotest._engine.joining import CannotJoin, join_ranks, slow_imports, worker_plan
from autotest._engine.settings import Settings
from autotest._plugin import XDIST, pytest_internals
from autotest._plugin.items import addresses, difference, is_decorated, test_name
from autotest._plugin.options import RunOptions
from autotest._plugin.remote import RemoteItem
from autotest._plugin.results import SessionResults
from autotest._ranks.launchers import Launch
from autotest._ranks.leader import RanksLost
from autotest._ranks.supervisor import Leading, interrupt
from autotest._ranks.team import Team
from autotest._ranks.zygote import Zygote

HERE, DECORATED, UNDECORATED = "here", "rank", "plain"  # where an item runs; the last two name teams


class Session:
    """The pytest plugin in a supervisor. It takes over the loop over the tests."""

    def __init__(
        self, config: pytest.Config, options: RunOptions, launch: Launch | None, errors: list[str]
    ) -> None:
        self.config, self.options, self.launch, self.errors = config, options, launch, errors
        self.under_xdist = hasattr(config, "workerinput")
        if options.graph not in (None, OFF):  # only now, as a test file may register the backend
            try:
                find_backend(options.graph or "")
            except ValueError as error:
                raise pytest.UsageError(f"--autotest-graph={options.graph}: {error}") from None
        self.results = SessionResults(options)
        self.leading: Leading | None = None
        self.teams: dict[str, Team] = {}
        self.status = int(pytest.ExitCode.INTERNAL_ERROR)

    def select(self, items: list[pytest.Item]) -> None:
        if (token := self.options.replay) is None:
            return
        wanted = [item for item in items if is_decorated(item) and test_name(item) == token.test]
        if not wanted:
            raise pytest.UsageError(
                f"--autotest-replay: the token is for {token.test}, which was not collected"
            )
        self.config.hook.pytest_deselected(items=[item for item in items if item not in wanted])
        items[:] = wanted

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self.under_xdist and is_decorated(item):
            pytest.fail(XDIST, pytrace=False)

    def _venue(self, item: pytest.Item) -> str:
        if is_decorated(item):
            return DECORATED
        on_every_rank = self.launch and self.launch.size > 1 and not item.get_closest_marker("single_rank")
        return UNDECORATED if on_every_rank else HERE

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if self.under_xdist:
            return None
        venues = [self._venue(item) for item in session.items]
        runs = not self.config.option.collectonly and (
            not self.errors or self.config.option.continue_on_collection_errors
        )
        self.results.begin(
            has_file=not (self.launch and self.launch.rank) and not self.config.option.collectonly
        )
        if not self.launch and not (runs and DECORATED in venues):
            return None
        previous = signal.signal(signal.SIGTERM, interrupt)
        try:
            self._join(session, DECORATED in venues and runs)
            if runs:
                self._run_all(session, venues)
        except RanksLost as lost:
            session.testsfailed = session.testsfailed or 1
            raise session.Failed(str(lost)) from None
        finally:
            signal.signal(signal.SIGTERM, previous)
        return True if runs else None

    def _join(self, session: pytest.Session, needs_target: bool) -> None:
        from autotest._plugin import worker  # with the whole engine, which a run without ranks never needs

        named = (getattr(getattr(item, "function", None), TARGET, None) for item in session.items)
        preload = slow_imports([self.options.target, *filter(None, named)])
        pytest_internals.stop_capturing(self.config)
        zygote = Zygote(
            functools.partial(worker.forked, session),
            f"{worker.__name__}:fresh",
            preload if needs_target else [],
        )
        pytest_internals.resume_capturing(self.config)
        hello = {"tests": addresses(session.items), "errors": self.errors}
        try:
            self.leading = join_ranks(self.launch, self.options.ranks, zygote, hello)
        except CannotJoin as error:
            raise pytest.UsageError(str(error)) from error
        self.journal = zygote.folder / "journal"
        self.leading.leader.await_hellos()
        hellos = {agent: greeting["hello"] for agent, greeting in sorted(self.leading.leader.hellos.items())}
        for rank, collected in hellos.items():
            if collected["errors"] and not self.errors:
                raise pytest.UsageError(
                    f"the ranks collected different tests; rank {rank} failed on {collected['errors'][0]}"
                )
        if not self.errors and (text := difference({rank: hello["tests"] for rank, hello in hellos.items()})):
            raise pytest.UsageError(text)

    def _team(self, venue: str) -> Team:
        if venue not in self.teams:
            assert self.leading
            config, options, leader = self.config, self.options, self.leading.leader
            base_temp = pytest_internals.base_temp(config)
            everyone = list(range(options.ranks))
            settings = Settings(
                options.seed,
                options.cases,
                options.target,
                options.timeout,
                graph=options.graph,
                graph_cases=options.graph_cases,
            )
            plan = worker_plan(
                self.leading,
                settings,
                device=options.device,
                mesh=options.mesh,
                known=options.known_to_read,
                replay=options.replay,
                scripts=config.rootpath / ".autotest",
                process_group=venue == DECORATED,
                uncaptured=everyone if config.getoption("capture", "no") == "no" else [self._keyboard()],
                keyboard=self._keyboard(),
            )
            plan |= {
                "base_temp": base_temp and str(base_temp),
                "arguments": [os.fspath(argument) for argument in config.invocation_params.args],
                "folder_of_run": str(config.invocation_params.dir),
            }
            self.teams[venue] = Team(leader, venue, plan, timed=self._keyboard() is None, say=self._say)
        return self.teams[venue]

    def _say(self, line: str) -> None:
        """Print a line at once, in the midst of pytest's progress."""
        if terminal := self.config.pluginmanager.get_plugin("terminalreporter"):
            terminal.ensure_newline()
            if self.config.get_terminal_writer().width_of_current_line:  # the dots of -q
                terminal.line("")
            terminal.line(line)
            terminal.flush()

    def _keyboard(self) -> int | None:
        debugging = self.config.getoption("usepdb", False) or self.config.getoption("trace", False)
        return 0 if self.options.pdb is None and debugging else self.options.pdb

    def _run_all(self, session: pytest.Session, venues: list[str]) -> None:
        """pytest's own loop, except that an item's successor is the next one in the same process."""
        items, names = session.items, addresses(session.items)
        successors: list[int | None] = [None] * len(items)
        upcoming: dict[str, int] = {}
        for at in reversed(range(len(items))):
            successors[at], upcoming[venues[at]] = upcoming.get(venues[at]), at
        for at, (item, venue, successor) in enumerate(zip(items, venues, successors, strict=True)):
            if venue == HERE:
                item.config.hook.pytest_runtest_protocol(
                    item=item, nextitem=None if successor is None else items[successor]
                )
            else:
                job = {
                    "item": names[at],
                    "next": None if successor is None else names[successor],
                    "command": self._command(item),
                }
                self._run_remotely(item, self._team(venue), job)
            if session.shouldfail or session.shouldstop:
                self._tear_down()
                raise (
                    session.Failed(session.shouldfail)
                    if session.shouldfail
                    else session.Interrupted(session.shouldstop)
                )

    def _command(self, item: pytest.Item) -> list[str]:
        options = self.options
        path = os.path.relpath(item.path, self.config.invocation_params.dir)
        command = ["pytest", f"{path}::{item.nodeid.partition('::')[2]}", f"--autotest-ranks={options.ranks}"]
        if options.device != "cpu":
            command.append(f"--autotest-device={options.device}")
        if options.timeout != Settings.timeout:
            command.append(f"--autotest-timeout={options.timeout:g}")
        return command

    def _run_remotely(self, item: pytest.Item, team: Team, job: dict[str, Any]) -> None:
        remote = RemoteItem(item, self.options.ranks, self.journal)
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        try:
            remote.run_on(team, job)
        except KeyboardInterrupt:
            self.results.add_interrupted(item, remote.tally())
            raise
        except RanksLost:
            self._report(item, remote)
            raise
        self._report(item, remote)

    def _report(self, item: pytest.Item, remote: RemoteItem) -> None:
        reports = remote.merged_reports()
        if is_decorated(item):
            self.results.add(item, reports, remote.tally())
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        remote.record_warnings()
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)

    def _tear_down(self) -> None:
        """The run stops early, so the workers still hold fixtures."""

        def show(message: dict[str, Any]) -> None:
            if message["what"] == "error":
                self.results.notes.append(
                    f"a fixture's teardown failed on rank {message['rank']}:\n{message['text']}"
                )

        for team in self.teams.values():
            if team.is_up and (fault := team.run({"item": None}, show)):
                self.results.notes.append(fault.message)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        # A second signal, such as the launcher's after a Ctrl-C, must not cut the report short.
        if self.leading:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        yield
        self.status = int(session.exitstatus)
        if terminal := self.config.pluginmanager.get_plugin("terminalreporter"):
            self.results.warn_if_unsplit(terminal)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.results.hear(report)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        self.results.summarise(terminalreporter)

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        if self.leading and self.launch:
            # The launcher kills this process once another rank exits, and pytest may yet print an error.
            atexit.register(self.leading.close, self.status)
        elif self.leading:
            self.leading.close(self.status)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
