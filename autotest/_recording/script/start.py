"""The probe's start. It hears of the process's end, and hooks torch once that is imported."""

import atexit
import faulthandler
import importlib
import importlib.util
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from autotest._core.imports import users_module
from autotest._recording.script.channel import Channel, place, silenced_file, stack_file
from autotest._recording.script.code_list import CodeList
from autotest._recording.script.encoding import decode
from autotest._recording.script.events import VARIABLE, BadImport, Event, Fault, Goodbye, Orders, Raised

STACK_SIGNAL = signal.SIGRTMAX - 2  # Slurm and trainers use SIGUSR1 and SIGUSR2
_PACKAGE = str(Path(__file__).parent)


class Process:
    """What the command must hear of even if torch is never imported."""

    def __init__(self, orders: Orders) -> None:
        self.orders, self.channel = orders, Channel(Path(orders.folder))
        self.before_exit: Callable[[], None] = lambda: None
        self.after_fork: Callable[[], None] = lambda: None
        self._has_stack_file, self._code = False, CodeList(orders.code_list)

    def tell(self, *events: Event) -> None:
        try:
            self.send(*events)
        except OSError:
            with suppress(OSError):
                silenced_file(self.channel.folder, self.channel.process).touch()

    def send(self, *events: Event) -> None:
        if not self._has_stack_file:
            path, self._has_stack_file = stack_file(self.channel.folder, self.channel.process), True
            file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            faulthandler.register(STACK_SIGNAL, file, all_threads=False)
            if not faulthandler.is_enabled():
                faulthandler.enable(file)  # for all threads, since gloo aborts in one without Python frames
        self._code.update()
        self.channel.send(*events)

    def forked(self) -> None:
        self.channel, self._has_stack_file = Channel(self.channel.folder), False
        self.after_fork()

    def raised(self, error: BaseException, trace: TracebackType | None) -> None:
        """`torch.multiprocessing.spawn` passes its child's exception on, with the child's number."""
        report = traceback.TracebackException(type(error), error, trace)
        report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_PACKAGE)]
        child = getattr(error, "error_index", None)
        text = str(error).strip() if isinstance(child, int) else "".join(report.format()).strip()
        self.tell(Raised(time.time(), type(error).__name__, text, child if isinstance(child, int) else None))

    def exits(self) -> None:
        with suppress(OSError):
            self._code.update()
        if self.channel.hello:
            self.before_exit()
            self.tell(Goodbye(time.time()))

    def hook_torch(self) -> None:
        try:
            if place():
                self.send()
            importlib.import_module("autotest._recording.script.hooks").install(self)
        except Exception:
            self.tell(Fault(traceback.format_exc()))
        path = list(sys.path)
        try:
            for name in self.orders.imports:
                users_module("--import", name)
        except ValueError as error:
            self.tell(BadImport(str(error)))
            os._exit(2)
        sys.path[:] = path


class _AfterTorch:
    """A finder for `sys.meta_path`. The script may set variables that torch reads, so torch must wait."""

    def __init__(self, then: Callable[[], None]) -> None:
        self._then, self._is_searching = then, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != "torch" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_hook(module: ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                self._then()

            spec.loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec


def start() -> None:
    if VARIABLE not in os.environ:
        return
    process, show = Process(decode(Orders, os.environ[VARIABLE])), sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not isinstance(error, KeyboardInterrupt):
            process.raised(error, trace)
        show(kind, error, trace)

    sys.excepthook = excepthook
    atexit.register(process.exits)
    os.register_at_fork(after_in_child=process.forked)
    if "torch" in sys.modules:
        process.hook_torch()
    else:
        sys.meta_path.insert(0, _AfterTorch(process.hook_torch))
