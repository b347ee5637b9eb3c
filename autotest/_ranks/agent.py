"""The part of every supervisor that starts, inspects and ends its workers, as the leader tells it to."""

import os
import signal
import threading
import time
from contextlib import closing, suppress
from typing import Any

import psutil

from autotest._ranks.channel import Channel, ToLeader
from autotest._ranks.files import WorkerFiles
from autotest._ranks.status import NO_READING, Reading, WorkerStatus
from autotest._ranks.store import Address
from autotest._ranks.zygote import Zygote

HEARTBEAT_SECONDS = 1
SILENCE_SECONDS = 15  # after this long without a heartbeat, a machine counts as dead


class Agent:
    """Carries out the leader's orders for the workers on this supervisor's machine."""

    def __init__(self, number: int, address: Address, zygote: Zygote) -> None:
        self.number = number
        self.status: int | None = None  # the run's exit status, once the leader has sent it
        self.finished = threading.Event()
        self.last_contact = time.monotonic()
        self._address, self._zygote = address, zygote
        self._pids: dict[str, int] = {}
        self._threads = [
            threading.Thread(target=self._guarded, args=(job,), daemon=True)
            for job in (self._obey, self._watch)
        ]
        for thread in self._threads:
            thread.start()

    def join(self) -> None:
        for thread in self._threads:
            thread.join(5)

    def _guarded(self, loop: Any) -> None:
        try:
            loop(self._address.connect())
        except RuntimeError:  # the store is gone, and with it the leader
            pass
        finally:
            self.finished.set()

    def _obey(self, store: Any) -> None:
        orders, leader = Channel(store, f"orders {self.number}"), ToLeader(store, f"agent {self.number}")
        while (order := orders.receive())["do"] != "end":
            if order["do"] == "start":
                plan = {**order["plan"], "folder": str(self._zygote.folder)}
                plan["address"]["host"] = self._address.host  # the leader's name, as this machine knows it
                self._zygote.send(do="start", name=plan["name"], plan=plan)
            elif order["do"] == "kill":
                self._zygote.send(do="kill", name=order["name"])
            else:
                state = self._inspect(order["name"], order["stack"], order["budget"])
                leader.tell("state", **self._whose(order["name"]), round=order["round"], state=state)
        self.status = order["status"]

    def _whose(self, name: str) -> dict[str, Any]:
        team, _, rank = name.rpartition("-")
        return {"team": team, "rank": int(rank)}

    def _watch(self, store: Any) -> None:
        leader = ToLeader(store, f"watcher {self.number}")
        while not self.finished.is_set():
            try:
                news = self._zygote.receive(0.1)
            except (EOFError, OSError):
                if not self.finished.is_set():
                    leader.tell("lost", agent=self.number, why="the process that starts its workers has died")
                self.finished.wait()
                return
            if news and "pid" in news:
                self._pids[news["name"]] = news["pid"]
            elif news:
                del self._pids[news["name"]]
                files = WorkerFiles(self._zygote.folder, news["name"])
                state = self._inspect(news["name"], stack=False) | {
                    kind: files.take(kind) for kind in ("stack", "stdout", "stderr")
                }
                files.remove()
                leader.tell("ended", **self._whose(news["name"]), code=news["code"], state=state)
            if time.monotonic() - self.last_contact > HEARTBEAT_SECONDS:
                store.add(f"heartbeats {self.number}", 1)  # waits for the answer, so it tests both ways
                self.last_contact = time.monotonic()

    def _inspect(self, name: str, stack: bool, budget: tuple[int, float] | None = None) -> dict[str, Any]:
        """`budget` is for the worker: the number of its job, and the share that is used."""
        files = WorkerFiles(self._zygote.folder, name)
        state = {**vars(_read(files, budget)), "cpu": 0.0, "stack": ""}
        if (pid := self._pids.get(name)) is not None:
            with suppress(psutil.Error, OSError):
                state["cpu"] = sum(psutil.Process(pid).cpu_times()[:4])
                if stack:
                    state["stack"] = _dump(pid, files)
        return state


def _read(files: WorkerFiles, budget: tuple[int, float] | None) -> Reading:
    try:
        status = WorkerStatus(files.path("status"))
    except OSError:  # then the worker could not make it either, and has said why
        return NO_READING
    with closing(status):
        if budget:
            status.set_budget_used(*budget)
        return status.read()


def _dump(pid: int, files: WorkerFiles) -> str:
    path = files.path("stack")
    path.touch()
    os.kill(pid, signal.SIGUSR1)
    size = 0
    for _ in range(50):
        time.sleep(0.02)
        if size and size == path.stat().st_size:
            break
        size = path.stat().st_size
    return files.take("stack")
