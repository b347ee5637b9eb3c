"""Decide from one inspection after another whether a job's workers have run out of time, and on what.

A case has the timeout. When that is over, a step that is under way may still take a whole timeout of its own:
if it does, the step hangs, and if the workers move on, it is the body that is too slow. Time in which any
rank traces, compiles or imports counts towards the test's budget instead. Time in which a backend
connects the ranks of a new group counts towards neither.
"""

from collections import defaultdict
from typing import Any

from autotest._ranks import diagnosis
from autotest._ranks.activity import PREPARING, Activity, activity_in
from autotest._ranks.budget import Budget
from autotest._ranks.diagnosis import Fault, State
from autotest._ranks.status import PATIENCE
from autotest._ranks.waits import Waits

_IDLE_SECONDS = 1.5  # how long the peers of a rank that raised may do nothing at all
_UNOBSERVED_SECONDS = 1.5  # after which a worker's own account of its activity is out of date
# A body whose steps each restart the clock, as those of a @globaltest do, has this much for all of them.
_BODY_TIMEOUTS, _LEAST_BODY_SECONDS = PATIENCE, 30
_CONNECTING_SECONDS = 180  # for one group; NCCL has been seen to take 55
_ENDLESS = 2 / 3  # of the budget, for a single compilation, import or choice of layouts in a trace


class Watch:
    """Watches one job on one set of workers. The `budget` lasts for the whole test."""

    def __init__(self, budget: Budget, waits: Waits, overruns: int, now: float) -> None:
        """`overruns` says how often a body of this test has run out of time already."""
        self.budget = budget
        self.wants_stacks = False
        self.is_urgent = False  # only the stacks are missing for a verdict
        self._waits = waits
        # A body that was too slow runs again for its findings, and must then get as far as before.
        self._body_seconds = max(_BODY_TIMEOUTS * budget.timeout, _LEAST_BODY_SECONDS) * (1 + overruns)
        self._now = now
        self._pauses: list[list[float]] = []  # the start and the end of each time off the clock
        self._was_preparing = False
        self._outside_cases = 0.0  # seconds of preparing, as in fixtures
        self._steps: dict[str, int] = {}  # the last that was seen, by run id
        self._in_body: dict[str, float] = defaultdict(float)  # seconds, by run id
        self._idle_since: tuple[float, dict[int, float], Any] | None = None

    def examine(self, states: dict[int, State], now: float) -> Fault | None:
        had_stacks, interval, self._now = self.wants_stacks, now - self._now, now
        for state in states.values():
            state["activity"] = _activity(state)
        preparing = [rank for rank, state in sorted(states.items()) if state["activity"] & PREPARING]
        self._account(states, preparing, interval)
        self._waits.note(states, self.budget, now)
        fault = self._out_of_budget(states, preparing) or self._out_of_time(states)
        idle = self._idle_for(states)
        if fault is None and self._on_clock(idle) > _IDLE_SECONDS:
            fault = diagnosis.stall(states, _IDLE_SECONDS)
        self.is_urgent = fault is not None and not had_stacks
        self.wants_stacks = fault is not None or idle > 0 or any(map(_is_unobserved, states.values()))
        if fault is None or not had_stacks:
            return None
        if fault.budget:
            self.budget.allow_rerun(fault.position["run_id"], self._paused(states[fault.ranks[0]]["unmoved"]))
        return fault

    def _account(self, states: dict[int, State], preparing: list[int], interval: float) -> None:
        """Each inspection stands for the time since the last one."""
        off_the_clock = bool(preparing)
        if preparing:
            self.budget.builds |= any(states[rank]["activity"] & Activity.BUILDING for rank in preparing)
            if (run_id := states[preparing[0]]["position"].get("run_id")) is not None:
                self.budget.charge(run_id, interval)
            else:  # no case can be given up here, so past the budget the clock simply runs again
                self._outside_cases += interval
                off_the_clock = self._outside_cases < self.budget.seconds
        off_the_clock |= any(
            state["position"].get("connecting") and state["unmoved"] < _CONNECTING_SECONDS
            for state in states.values()
        )
        if self._was_preparing:  # it went on for some part of this interval
            self._pauses[-1][1] = self._now
        elif off_the_clock:
            self._pauses.append([self._now - interval, self._now])
        else:
            self._count_body(states[0], interval)
        self._was_preparing = off_the_clock

    def _count_body(self, state: State, interval: float) -> None:
        """Time in one long step is left out, since that step has a clock of its own."""
        run_id, step = state["position"].get("run_id"), state["position"].get("step")
        if run_id is None or step is None or state["activity"] & Activity.JUDGING:
            return
        before, self._steps[run_id] = self._steps.get(run_id, step), step
        if step < before:  # the next of several cases in one run
            self._in_body[run_id] = 0
        elif step > before or state["position"]["phase"] == "body":
            self._in_body[run_id] += interval

    def _paused(self, seconds: float) -> float:
        """How much of the last `seconds` was off the clock."""
        start = self._now - seconds
        return sum(end - max(begin, start) for begin, end in self._pauses if end > start)

    def _on_clock(self, seconds: float) -> float:
        return seconds - self._paused(seconds)

    def _out_of_budget(self, states: dict[int, State], preparing: list[int]) -> Fault | None:
        ranks = [rank for rank in preparing if "run_id" in states[rank]["position"]]
        if not ranks or not self.budget.is_exhausted:
            return None
        state = states[ranks[0]]
        waited = self._paused(state["unmoved"])
        # A sound trace can take minutes, but it moves from one choice of layouts to the next.
        stuck = state["in_one_trace"] if state["activity"] & Activity.TRACING else waited
        endless = stuck >= _ENDLESS * self.budget.seconds
        return diagnosis.out_of_budget(states, ranks, self.budget.seconds, waited, endless)

    def _out_of_time(self, states: dict[int, State]) -> Fault | None:
        position = states[0]["position"]
        if position.get("step") is not None and self._in_body[position.get("run_id")] > self._body_seconds:
            return diagnosis.slow_body(states, sorted(states), self._body_seconds, diagnosis.IN_ALL)
        overdue = [
            (state["allowed"], late)
            for state in states.values()
            if state["allowed"] and (late := self._on_clock(state["elapsed"]) - state["allowed"]) > 0
        ]
        if not overdue:
            return None
        (allowed, late), stuck = min(overdue), diagnosis.stuck_ranks(states)
        if "run_id" not in states[stuck[0]]["position"] or diagnosis.blocking_raisers(states):
            return diagnosis.stall(states, allowed)
        unmoved = {rank: self._on_clock(states[rank]["unmoved"]) for rank in stuck}
        in_step = [rank for rank in stuck if states[rank]["position"].get("phase") in diagnosis.SIDES]
        if any(unmoved[rank] >= allowed for rank in in_step):
            return diagnosis.stall(states, allowed, [rank for rank in in_step if unmoved[rank] > allowed / 2])
        if any(unmoved[rank] > late for rank in in_step):
            return None  # the step began in time, and it is not yet known whether it ends
        if states[stuck[0]]["activity"] & Activity.JUDGING:  # whose first, quick part is on the body's clock
            how = diagnosis.JUDGED if allowed > self.budget.timeout else diagnosis.MOVING
            return diagnosis.slow_body(states, stuck, allowed, how)
        if still := [rank for rank in stuck if unmoved[rank] > allowed / 2]:
            return diagnosis.slow_body(states, still, allowed, diagnosis.STILL)
        return diagnosis.slow_body(states, stuck, allowed, diagnosis.MOVING)

    def _idle_for(self, states: dict[int, State]) -> float:
        """How long some rank has waited with an exception, while those that it waits for used no CPU.

        Peers in a collective learn of the exception by themselves. This is for those blocked elsewhere.
        """
        others = {rank: state["cpu"] for rank, state in states.items() if not state["waiting"]}
        raised = any(state["position"].get("raised") and state["waiting"] for state in states.values())
        positions = [state["position"] for _, state in sorted(states.items())]
        if not raised or not others:
            self._idle_since = None
            return 0
        since = self._idle_since
        if (
            since is None
            or since[2] != positions
            or any(cpu - since[1].get(rank, -1) > 0.05 for rank, cpu in others.items())
        ):
            since = self._idle_since = self._now, others, positions
        return self._now - since[0]


def _is_unobserved(state: State) -> bool:
    return state["unobserved"] > _UNOBSERVED_SECONDS


def _activity(state: State) -> Activity:
    from_dump = _is_unobserved(state) and state["stack"]
    seen = activity_in(state["stack"]) if from_dump else Activity(state["activity"])
    return seen | Activity.COMPILING if state["position"].get("compiling") else seen
