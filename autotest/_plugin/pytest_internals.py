"""Every private pytest API that the plugin needs, mostly to turn a copy of the session into one rank."""

import logging
import sys
from pathlib import Path
from typing import TextIO

import pytest
from _pytest.capture import CaptureManager


def stop_capturing(config: pytest.Config) -> None:
    """The files of pytest's capture would be shared by all forked processes."""
    if manager := config.pluginmanager.get_plugin("capturemanager"):
        manager.stop_global_capturing()


def resume_capturing(config: pytest.Config) -> None:
    if manager := config.pluginmanager.get_plugin("capturemanager"):
        manager.start_global_capturing()
        manager.suspend_global_capture()


def capture_for_fixtures_only(config: pytest.Config) -> None:
    """A worker's output goes to files that outlast it. `capsys` and `capfd` still need a manager."""
    stop_capturing(config)
    if config.pluginmanager.has_plugin("capturemanager"):
        config.pluginmanager.unregister(name="capturemanager")
    config.pluginmanager.register(CaptureManager("no"), "capturemanager")
    resume_capturing(config)
    # torch's loggers were made during collection, and hold the capture's stream, which is closed now.
    for logger in logging.root.manager.loggerDict.values():
        for handler in getattr(logger, "handlers", ()):
            if type(handler) is logging.StreamHandler and getattr(handler.stream, "closed", False):
                handler.stream = sys.__stderr__


def base_temp(config: pytest.Config) -> Path | None:
    factory = getattr(config, "_tmp_path_factory", None)
    return factory and factory.getbasetemp()


def use_base_temp(config: pytest.Config, path: Path) -> None:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    config._tmp_path_factory._basetemp = path.resolve()  # type: ignore[attr-defined]


def tear_down_everything(session: pytest.Session) -> None:
    session._setupstate.teardown_exact(None)


def redirect_terminal(config: pytest.Config, file: TextIO) -> TextIO:
    """Send pytest's own report to `file`, and return where it went before."""
    writer = config.get_terminal_writer()
    before, writer._file = writer._file, file
    return before
