"""One worker for each rank, watched by the leader and replaced together when one of them fails."""

import time
from collections.abc import Callable
from typing import Any

from autotest._ranks import diagnosis
from autotest._ranks.budget import Budget
from autotest._ranks.channel import Channel
from autotest._ranks.diagnosis import Fault, State
from autotest._ranks.leader import Leader, RanksLost
from autotest._ranks.store import STARTUP_SECONDS
from autotest._ranks.waits import Waits, say_on_stderr
from autotest._ranks.watch import Watch

Listener = Callable[[dict[str, Any]], None]

_INSPECTION_SECONDS = 0.5


class Team:
    """The workers of one kind of test. It starts them when a job needs them, and watches each job."""

    def __init__(
        self,
        leader: Leader,
        kind: str,
        plan: dict[str, Any],
        timed: bool = True,
        say: Callable[[str], None] = say_on_stderr,
    ) -> None:
        """`plan` is what each worker gets besides its rank, and `say` shows a line about a long wait.

        Without `timed`, nothing counts as a hang and there is no budget.
        """
        self._leader, self._kind, self._plan, self._timed, self._say = leader, kind, plan, timed, say
        self._job = 0  # how many there have been
        self._name = ""
        self._jobs: list[Channel] = []
        self._alive: set[int] = set()

    @property
    def is_up(self) -> bool:
        return bool(self._alive)

    def run(self, job: dict[str, Any], listen: Listener) -> Fault | None:
        """Have every worker do the job. After a fault, the next job gets new workers.

        A job with "faults" goes on with the test of the last one, and with what is left of its budget.
        """
        if not (faults := job.get("faults", [])):
            self._budget = Budget(self._plan["settings"]["timeout"])
            self._waits = Waits(job.get("test") or job.get("item") or "the run", self._say, time.monotonic())
        if not self._alive:
            self._start()
        self._job += 1
        for jobs in self._jobs:
            jobs.send({**job, "budget": [self._job, self._budget.used]})
        watch = Watch(
            self._budget, self._waits, sum(bool(fault.overran) for fault in faults), time.monotonic()
        )
        return self._supervise(listen, watch if self._timed else None)

    def _start(self) -> None:
        """A worker that is killed while it starts, as for lack of memory, gets a second try."""
        fault = self._try_to_start()
        if fault and fault.kind == "crash":
            fault = self._try_to_start()
        if fault:
            raise RanksLost(fault.ranks, f"the workers did not start: {fault.message}")

    def _try_to_start(self) -> Fault | None:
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

        return self._supervise(listen, None, deadline)

    def _worker(self, rank: int) -> str:
        return f"{self._name}-{rank}"

    def _supervise(
        self, listen: Listener, watch: Watch | None, deadline: float = float("inf")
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
                    order = {"stack": watch.wants_stacks, "budget": [self._job, watch.budget.used]}
                    for rank in self._alive:
                        leader.order(rank, do="inspect", name=self._worker(rank), round=asked, **order)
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
                    if fault := watch.examine(states, time.monotonic()):
                        return self._end_with(fault, listen)
                    due = 0 if watch.is_urgent else due
        if spent:
            self.stop()
        return None

    def _end_with(self, fault: Fault, listen: Listener) -> Fault:
        for rank, message in self.stop(listen).items():
            fault.output[rank] = message["state"]
            # Ranks that died by themselves at the same step, before the order to kill them came.
            same_step = all(
                message["state"]["position"].get(k) == fault.position.get(k)
                for k in ("run_id", "step", "phase")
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
