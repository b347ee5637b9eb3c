"""What pytest loads in every project. It imports no torch and does nothing until a run needs ranks."""

import io
import sys
from collections.abc import Generator
from typing import Any

import pytest

from autotest._core.disk import is_full
from autotest._core.world import world
from autotest._plugin import SESSION, WORKER, XDIST
from autotest._plugin.items import is_decorated
from autotest._plugin.options import add_options, any_given, read_options
from autotest._plugin.pytest_internals import redirect_terminal
from autotest._ranks.launchers import detect
from autotest._report.stored.earlier import EarlierReports

_NORMAL_ENDS = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "single_rank: under a launcher, run this undecorated test on rank 0 only"
    )
    if not config.pluginmanager.has_plugin(WORKER):
        config.pluginmanager.register(_Waiting(config))


class _Waiting:
    """Until collection shows whether the run uses autotest."""

    def __init__(self, config: pytest.Config) -> None:
        self.config, self.launch = config, detect()
        self.options = read_options(config, self.launch)
        self.wanted = any_given(config)
        self.errors: list[str] = []
        world.size, world.device, world.mesh = self.options.ranks, self.options.device, self.options.mesh
        self.earlier = EarlierReports([])
        # Only rank 0 reports, if the run does use autotest. So the others hold their output back.
        self.held: tuple[Any, io.StringIO] | None = None
        if self.launch and self.launch.rank and config.pluginmanager.has_plugin("terminalreporter"):
            buffer = io.StringIO()
            self.held = redirect_terminal(config, buffer), buffer

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self.wanted |= is_decorated(item)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.errors.append(f"{report.nodeid}: {report.longreprtext[-1500:]}")
            self.wanted |= "autotest._api.decorators" in sys.modules

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        yield
        if not self.wanted:
            self.pytest_unconfigure()
            return
        from autotest._plugin.session import Session  # only now, as it imports torch

        self.held = None
        session = Session(self.config, self.options, self.launch, self.errors)
        self.config.pluginmanager.register(session, SESSION)
        session.select(items)

    def pytest_sessionstart(self) -> None:
        files = self.options.json or self.options.html or self.options.replay or self.options.write_known
        if self.config.pluginmanager.has_plugin("dsession") and (files or (self.launch and self.wanted)):
            raise pytest.UsageError(XDIST)
        if not (self.launch and self.launch.rank) and not self.config.option.collectonly:
            self.earlier = EarlierReports(filter(None, [self.options.json, self.options.html]))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> Generator[None, Any, Any]:
        """pytest prints the failures after this hook, and not at all if it raises, as its cache may."""
        run = self.config.pluginmanager.get_plugin(SESSION)
        if exitstatus == pytest.ExitCode.USAGE_ERROR:
            self.earlier.restore()
        if not run:
            self.earlier.discard()
            return (yield)
        due = [item.nodeid for item in session.items if is_decorated(item)]
        run.results.finish(due, exitstatus in _NORMAL_ENDS and not self.errors)
        self.earlier.discard()
        results = []
        try:
            results = yield
        except OSError as error:
            if not is_full(error):
                raise
            run.results.outputs.fail(error.filename or "pytest's cache, or another plugin's file", error)
        if run.results.errors and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        is_dry_run = self.config.getoption("setuponly", False)
        if session.exitstatus == pytest.ExitCode.OK and run.results.has_compared_nothing and not is_dry_run:
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
        return results

    def pytest_unconfigure(self) -> None:
        if self.held:
            redirect_terminal(self.config, self.held[0])
            self.held[0].write(self.held[1].getvalue())
            self.held = None
