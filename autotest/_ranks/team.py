"""One worker for each rank, watched by the leader and replaced together when one of them fails."""

import time
from collections.abc import Callable
from typing import Any

from autotest._ranks import diagnosis
from autotest._ranks.channel import Channel
from autotest._ranks.diagnosis import Fault, State
from autotest._ranks.leader import Leader, RanksLost
from autotest._ranks.store import STARTUP_SECONDS

Listener = Callable[[dict[str, Any]], None]

_INSPECTION_SECONDS = 0.5
_IDLE_SECONDS = 1.5  # how long the peers of a rank that raised may do nothing at all


class Team:
    def __init__(self, leader: Leader, kind: str, plan: dict[str, Any], timed: bool = True) -> None:
        """`plan` is what each worker gets besides its rank. Without `timed`, nothing counts as a hang."""
        self._leader, self._kind, self._plan, self._timed = leader, kind, plan, timed
        self._name = ""
        self._jobs: list[Channel] = []
        self._alive: set[int] = set()

    @property
    def is_up(self) -> bool:
        return bool(self._alive)

    def run(self, job: dict[str, Any], listen: Listener) -> Fault | None:
        """Have every worker do the job. After a fault, the next job gets new workers."""
        if not self._alive:
            self._start()
        for jobs in self._jobs:
            jobs.send(job)
        return self._supervise(listen, _Watch() if self._timed else None)

    def _start(self) -> None:
        leader = self._leader
        self._name = leader.new_team(self._kind)
        self._alive = set(range(leader.size))
        self._jobs = [leader.jobs_of(self._worker(rank)) for rank in self._alive]
        for rank in self._alive:
            own = {"team": self._name, "name": self._worker(rank), "rank": rank, "size": leader.size}
            leader.order(
                rank,
                do="start",
                plan={**self._plan, **own, **leader.local_place(rank), "address": vars(leader.address)},
            )
        deadline = time.monotonic() + STARTUP_SECONDS

        def listen(message: dict[str, Any]) -> None:
            if message["what"] == "unfit":
                raise RanksLost([message["rank"]], f"rank {message['rank']} cannot start: {message['why']}")

        if fault := self._supervise(listen, None, deadline):
            raise RanksLost(fault.ranks, f"the workers did not start: {fault.message}")

    def _worker(self, rank: int) -> str:
        return f"{self._name}-{rank}"

    def _supervise(
        self, listen: Listener, watch: "_Watch | None", deadline: float = float("inf")
    ) -> Fault | None:
        leader, busy, spent = self._leader, set(self._alive), False
        states: dict[int, State] = {}
        asked: float | None = None  # when the open round of inspections began
        due = time.monotonic() + _INSPECTION_SECONDS
        while busy:
            if (now := time.monotonic()) >= due:
                leader.check_heartbeats()
                due = now + _INSPECTION_SECONDS
                if now > deadline:
                    return self._end_with(
                        Fault("hang", sorted(busy), f"not ready after {STARTUP_SECONDS} s", {}), listen
                    )
                if watch and asked is None:
                    asked, states = now, {}
                    for rank in self._alive:
                        leader.order(
                            rank, do="inspect", name=self._worker(rank), stack=watch.wants_stacks, round=asked
                        )
            message = leader.hear(due - now)
            if message is None or message.get("team") != self._name:
                continue
            rank = message["rank"]
            if message["what"] == "done":
                busy.discard(rank)
                spent |= message["spent"]
            elif message["what"] == "ended":
                self._alive.discard(rank)
                crash = diagnosis.crash(rank, message["code"], message["state"])
                crash.output[rank] = message["state"]
                return self._end_with(crash, listen)
            elif message["what"] != "state":
                listen(message)
            elif watch and message["round"] == asked:
                states[rank] = message["state"]
                if len(states) == leader.size:
                    asked = None
                    if fault := watch.examine(states):
                        return self._end_with(fault, listen)
        if spent:
            self.stop()
        return None

    def _end_with(self, fault: Fault, listen: Listener) -> Fault:
        for rank, message in self.stop(listen).items():
            fault.output[rank] = message["state"]
            # Ranks that died by themselves at the same step, before the order to kill them came.
            same_step = all(
                message["state"]["position"].get(k) == fault.position.get(k)
                for k in ("unit", "step", "phase")
            )
            if fault.kind == "crash" and message["code"] != -9 and same_step:
                fault.ranks = sorted([*fault.ranks, rank])
                fault.message += "\n" + diagnosis.crash(rank, message["code"], message["state"]).message
        return fault

    def stop(self, listen: Listener | None = None) -> dict[int, dict[str, Any]]:
        """Kill the workers: nothing else frees one that is blocked in gloo. Returns how each ended."""
        ended = {}
        for rank in self._alive:
            self._leader.order(rank, do="kill", name=self._worker(rank))
        while self._alive:
            if (message := self._leader.hear(_INSPECTION_SECONDS)) is None:
                self._leader.check_heartbeats()
            elif message.get("team") == self._name and message["what"] == "ended":
                self._alive.discard(message["rank"])
                ended[message["rank"]] = message
            elif message.get("team") == self._name and message["what"] not in ("state", "done") and listen:
                listen(message)
        return ended


class _Watch:
    """Decides from one inspection after another whether the workers have stalled."""

    def __init__(self) -> None:
        self.wants_stacks = False
        self._prepared_at = 0.0
        self._idle_since: tuple[float, dict[int, float], Any] | None = None

    def examine(self, states: dict[int, State]) -> Fault | None:
        now, had_stacks = time.monotonic(), self.wants_stacks
        timed = [state for state in states.values() if state["allowed"]]
        if any(diagnosis.is_preparing(state) and state["elapsed"] < STARTUP_SECONDS for state in timed):
            self._prepared_at = now
        overdue = [
            state["allowed"]
            for state in timed
            if min(state["elapsed"], now - self._prepared_at) > state["allowed"]
        ]
        idle = self._idle_for(states, now)
        self.wants_stacks = idle > 0 or any(
            state["elapsed"] > state["allowed"] / 2 - _INSPECTION_SECONDS for state in timed
        )
        if had_stacks and (overdue or min(idle, now - self._prepared_at) > _IDLE_SECONDS):
            return diagnosis.stall(states, min(overdue, default=_IDLE_SECONDS))
        return None

    def _idle_for(self, states: dict[int, State], now: float) -> float:
        """How long some rank has waited with an exception, while those that it waits for used no CPU.

        Peers in a collective learn of the exception by themselves. This is for those blocked elsewhere.
        """
        others = {rank: state["cpu"] for rank, state in states.items() if not state["waiting"]}
        raised = any(state["position"].get("raised") and state["waiting"] for state in states.values())
        positions = [state["position"] for state in states.values()]
        if not raised or not others:
            self._idle_since = None
            return 0
        since = self._idle_since
        if (
            since is None
            or since[2] != positions
            or any(cpu - since[1].get(rank, -1) > 0.05 for rank, cpu in others.items())
        ):
            since = self._idle_since = now, others, positions
        return now - since[0]
