"""A process that does nothing but fork workers, so that replacing one takes a fraction of a second.

It is forked from the supervisor if that is safe, and started afresh if not. It outlives a killed
supervisor just long enough to end the workers.
"""

import ctypes
import gc
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn

import psutil

from autotest._core.device_types import is_driver_started
from autotest._core.imports import collector_paused
from autotest._core.world import world
from autotest._ranks.files import scratch_folder

Work = Callable[[dict[str, Any]], None]

_PR_SET_PDEATHSIG = 1


class Zygote:
    """The supervisor's handle on the process that forks its workers."""

    def __init__(self, forked: Work, fresh: str, preload: list[str]) -> None:
        """A worker runs `forked`, or else the function that `fresh` names as "module:name"."""
        self.folder = scratch_folder()
        self._lock = threading.Lock()
        gc.freeze()  # or the supervisor would take a second to exit, in walks over all that torch has made
        self._wait = self._fork(forked, preload) or self._start_afresh(fresh, preload)

    def _fork(self, work: Work, preload: list[str]) -> Callable[[], Any] | None:
        """CUDA, OpenMP and the like start threads, and a child would inherit their locks without them.

        Threads are counted after the fork, because OpenBLAS stops its own for it.
        """
        # Even asking whether a GPU is available, as a skip mark does, leaves a child unable to use it.
        if sys.platform != "linux" or world.device != "cpu" or is_driver_started():
            return None
        self._connection, theirs = Pipe()
        sys.stdout.flush()
        sys.stderr.flush()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about the threads that are counted below
            pid = os.fork()
        if pid == 0:
            self._connection.close()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.setsid()
            _serve(theirs, work, preload, self.folder)
        theirs.close()
        if psutil.Process().num_threads() == 1:
            self._pid = pid
            return lambda: os.waitpid(pid, 0)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        self._connection.close()
        return None

    def _start_afresh(self, work: str, preload: list[str]) -> Callable[[], Any]:
        self._connection, theirs = Pipe()
        with theirs:
            plan = json.dumps([theirs.fileno(), work, preload, str(self.folder), sys.path])
            start = "import json, sys; plan = json.loads(sys.argv[1]); sys.path[:] = plan.pop()\n"
            command = [sys.executable, "-c", f"{start}from {__name__} import main; main(*plan)", plan]
            process = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True)
        self._pid = process.pid
        return process.wait

    def send(self, **message: Any) -> None:
        with self._lock:
            self._connection.send_bytes(json.dumps(message).encode())

    def receive(self, timeout: float) -> dict[str, Any] | None:
        """That a worker has started or ended. Raises `EOFError` once the zygote is gone."""
        return json.loads(self._connection.recv_bytes()) if self._connection.poll(timeout) else None

    def close(self) -> None:
        os.kill(self._pid, signal.SIGTERM)  # unlike a message, this also stops it while it imports
        self._wait()
        shutil.rmtree(self.folder, ignore_errors=True)


def main(descriptor: int, work: str, preload: list[str], folder: str) -> None:
    module, _, name = work.partition(":")
    _serve(Connection(descriptor), getattr(importlib.import_module(module), name), preload, Path(folder))


def _serve(connection: Connection, work: Work, preload: list[str], folder: Path) -> NoReturn:
    workers: dict[str, int] = {}

    def end(*_: Any) -> NoReturn:
        try:
            for child in psutil.Process().children():
                _kill(child.pid)
                os.waitpid(child.pid, 0)
        finally:
            os._exit(0)

    try:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # until a worker has its handler for stack dumps
        signal.signal(signal.SIGTERM, end)
        with collector_paused():
            for module in preload:
                importlib.import_module(module)
                signal.signal(signal.SIGTERM, end)  # a framework may have put in a handler of its own
            gc.freeze()  # or each worker's collector would walk, and so copy, all that torch has made
        while True:
            order: Any = json.loads(connection.recv_bytes()) if connection.poll(0.02) else {"do": None}
            if order["do"] == "start":
                workers[order["name"]] = pid = _start(connection, work, order["plan"])
                connection.send_bytes(json.dumps({"name": order["name"], "pid": pid}).encode())
            elif order["do"] == "kill" and order["name"] in workers:
                _kill(workers[order["name"]])
            for name, pid in list(workers.items()):
                if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    _kill(workers.pop(name), reaped=True)
                    connection.send_bytes(
                        json.dumps({"name": name, "code": os.waitstatus_to_exitcode(ended[1])}).encode()
                    )
    except (EOFError, ConnectionError):  # the supervisor is gone
        shutil.rmtree(folder, ignore_errors=True)
    except Exception:
        traceback.print_exc()
    finally:
        end()


def _kill(pid: int, reaped: bool = False) -> None:
    """A worker, and whatever it has started."""
    if not reaped:
        with suppress(psutil.Error):
            for child in psutil.Process(pid).children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
        os.kill(pid, signal.SIGKILL)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _start(connection: Connection, work: Work, plan: dict[str, Any]) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        if pid := os.fork():
            return pid
    try:
        connection.close()
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        work(plan)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
