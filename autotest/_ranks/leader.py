"""Rank 0's supervisor: it hears from all workers and agents, and gives all orders."""

import functools
import queue
import threading
import time
from collections import Counter
from dataclasses import replace
from typing import Any

from autotest._ranks.agent import SILENCE_SECONDS
from autotest._ranks.channel import Channel, ToLeader
from autotest._ranks.store import STARTUP_SECONDS, Address


class RanksLost(Exception):
    """The run cannot go on, since some ranks are gone for good or could never start."""

    def __init__(self, ranks: list[int], message: str) -> None:
        super().__init__(message)
        self.ranks = ranks


class Leader:
    """The leader's end of all channels, to the workers and to the agents."""

    def __init__(self, server: Any, address: Address, size: int, agents: int) -> None:
        """With one agent, that runs all `size` ranks. Otherwise each rank has its own."""
        self.address, self.size, self.agents = address, size, agents
        self.hellos: dict[int, dict[str, Any]] = {}
        self._server = server
        self._store = address.connect()
        self._orders = [Channel(self._store, f"orders {agent}") for agent in range(agents)]
        self._inbox: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._beats: dict[int, tuple[int, float]] = {}
        self._lost: set[int] = set()
        self._teams: Counter[str] = Counter()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        notes, store = self.address.connect(), self.address.connect()
        channel = functools.cache(lambda sender: Channel(store, f"from {sender.decode()}"))
        while (message := channel(notes.queue_pop(ToLeader.NOTES)).receive())["what"] != "end":
            self._inbox.put(message)

    def agent_of(self, rank: int) -> int:
        return rank if self.agents > 1 else 0

    def order(self, rank: int, **order: Any) -> None:
        """To the agent that has this rank."""
        self._orders[self.agent_of(rank)].send(order)

    def jobs_of(self, worker: str) -> Channel:
        return Channel(self._store, f"jobs {worker}")

    def new_team(self, kind: str) -> str:
        self._teams[kind] += 1
        return f"{kind}{self._teams[kind]}"

    def hear(self, timeout: float) -> dict[str, Any] | None:
        """The next message, if one comes in time."""
        try:
            message = self._inbox.get(timeout=max(timeout, 0))
        except queue.Empty:
            return None
        if message["what"] == "interrupted":
            raise KeyboardInterrupt(f"rank {message['agent']} was told to stop")
        if message["what"] == "lost":
            raise self._lose(message["agent"], message["why"])
        return message

    def interrupt(self) -> None:
        """From another thread: make the one that hears raise `KeyboardInterrupt`."""
        self._inbox.put({"what": "interrupted", "agent": 0})

    def _lose(self, agent: int, why: str) -> RanksLost:
        self._lost.add(agent)
        ranks = [rank for rank in range(self.size) if self.agent_of(rank) == agent]
        return RanksLost(ranks, f"rank {ranks[0]} is lost: {why}")

    def check_heartbeats(self) -> None:
        now = time.monotonic()
        for agent in range(1, self.agents):
            beats = self._store.add(f"heartbeats {agent}", 0)
            if self._beats.get(agent, (None,))[0] != beats:
                self._beats[agent] = beats, now
            elif now - self._beats[agent][1] > SILENCE_SECONDS:
                raise self._lose(
                    agent, f"its supervisor or its machine has been silent for {SILENCE_SECONDS} s"
                )

    def await_hellos(self) -> None:
        deadline = time.monotonic() + STARTUP_SECONDS
        while missing := [agent for agent in range(self.agents) if agent not in self.hellos]:
            if time.monotonic() > deadline:
                self._lost.update(missing)
                raise RanksLost(missing, f"rank {missing[0]} did not join within {STARTUP_SECONDS} s")
            if (message := self.hear(1)) and message["what"] == "hello":
                self.hellos[message["agent"]] = message
        if all(hello["by_loopback"] for hello in self.hellos.values()):
            self.address = replace(self.address, one_machine=True)

    def local_place(self, rank: int) -> dict[str, Any]:
        """Where the rank stands among those of its machine."""
        hellos = [self.hellos[self.agent_of(rank)] for rank in range(self.size)]
        mates = [mate for mate, hello in enumerate(hellos) if hello["machine"] == hellos[rank]["machine"]]
        return {"local_rank": mates.index(rank), "local_size": len(mates), "machine": hellos[rank]["machine"]}

    def close(self, status: int) -> None:
        """Send the others the exit status, and keep the store open until they have it."""
        for orders in self._orders:
            orders.send({"do": "end", "status": status})
        deadline = time.monotonic() + 4
        followers = set(range(1, self.agents)) - self._lost
        while time.monotonic() < deadline and not self._store.check(
            [f"goodbye {agent}" for agent in followers]
        ):
            time.sleep(0.01)
        ToLeader(self._store, "leader").tell("end")
        self._reader.join(5)
