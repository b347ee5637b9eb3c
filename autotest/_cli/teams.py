"""Several teams of ranks for one command. Each takes the next piece of work as soon as it is free."""

import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

from autotest._ranks.supervisor import Leading
from autotest._ranks.team import Team

T = TypeVar("T")


def most_teams(device: str, ranks: int, busy_cores: int) -> int:
    """As many as have a device for each of their ranks, and the cores that one team keeps busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    teams = cores // busy_cores
    if device != "cpu":
        teams = min(teams, torch.get_device_module(device).device_count() // ranks)
    return max(teams, 1)


@dataclass(frozen=True)
class Crew:
    """One team, with a store, a zygote and a journal of its own."""

    leading: Leading
    team: Team
    journal: Path


class Teams:
    """Several teams are each led by a thread. Only one of those runs the command's own code at a time."""

    def __init__(self, crews: list[Crew]) -> None:
        self._crews, self._own = crews, threading.local()
        self._turn = threading.Lock()  # held by a thread, except while it waits for its team

    @property
    def crew(self) -> Crew:
        return getattr(self._own, "crew", self._crews[0])

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """A context in which the other threads may go on."""
        self._turn.release()
        try:
            yield
        finally:
            self._turn.acquire()

    def share(self, pieces: Iterable[T], work: Callable[[T], None]) -> None:
        """The first error, such as an interrupt, stops the other teams too, and is raised once they have."""
        remaining, endings = iter(pieces), queue.SimpleQueue[BaseException | None]()
        errors: list[BaseException] = []

        def lead(crew: Crew) -> None:
            self._own.crew = crew
            with self._turn:
                for piece in remaining:
                    if not errors:
                        work(piece)

        def in_thread(crew: Crew) -> None:
            try:
                lead(crew)
            except BaseException as error:
                endings.put(error)
            else:
                endings.put(None)

        if len(self._crews) == 1:
            return lead(self._crews[0])
        threads = [threading.Thread(target=in_thread, args=(crew,), daemon=True) for crew in self._crews]
        for thread in threads:
            thread.start()
        running = len(threads)
        while running:
            try:
                error, running = endings.get(), running - 1
            except KeyboardInterrupt as interrupt:
                error = interrupt
            if error is not None:
                errors.append(error)
                for crew in self._crews:
                    crew.leading.leader.interrupt()
        if errors:
            raise errors[0]
