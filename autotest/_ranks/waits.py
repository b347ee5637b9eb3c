"""Tell the user what a test is waiting for, once that has taken long."""

import sys
from collections.abc import Callable

from autotest._core.findings import name_ranks
from autotest._ranks import diagnosis
from autotest._ranks.activity import PREPARING, Activity
from autotest._ranks.budget import Budget
from autotest._ranks.diagnosis import State

_LONG_SECONDS = 10
_AGAIN_SECONDS = 30  # between two lines about one test
_OUTSIDE_CASES = {
    "setup": "the test's fixtures or samples",
    "call": "the test's own code",
    "teardown": "the teardown of the test's fixtures",
}


def say_on_stderr(line: str) -> None:
    from tqdm import tqdm  # which first takes a command's progress bar out of the way

    tqdm.write(line, file=sys.stderr)


class Waits:
    """Follows one test through all its workers. Many quick cases are no wait, however long they take."""

    def __init__(self, test: str, say: Callable[[str], None], now: float) -> None:
        self._test, self._say, self._began = test, say, now
        self._quiet_until = now
        self._shrinking_since: float | None = None
        self._spent_when_said = 0.0

    def note(self, states: dict[int, State], budget: Budget, now: float) -> None:
        """Each state's activity has been decoded already."""
        if not any(state["activity"] & Activity.SHRINKING for state in states.values()):
            self._shrinking_since = None
        elif self._shrinking_since is None:
            self._shrinking_since = now
        if now < max(self._quiet_until, self._began + _LONG_SECONDS):
            return
        what = self._preparing(states, budget) or self._slow(states)
        if self._shrinking_since is not None and (what or now - self._shrinking_since >= _LONG_SECONDS):
            op = states[0]["position"].get("op")
            shrinking = f"has been shrinking a finding for {now - self._shrinking_since:.0f} s"
            what = f"{shrinking}, and {what}" if what else shrinking + (f", now at {op}" if op else "")
        if what:
            self._say(f"autotest: after {now - self._began:.0f} s, {self._test} {what}")
            self._quiet_until, self._spent_when_said = now + _AGAIN_SECONDS, budget.spent

    def _preparing(self, states: dict[int, State], budget: Budget) -> str:
        ranks = [rank for rank, state in sorted(states.items()) if state["activity"] & PREPARING]
        if not ranks:
            return ""
        state = states[ranks[0]]
        if max(state["unmoved"], budget.spent - self._spent_when_said) < _LONG_SECONDS:
            return ""
        return (
            f"is {diagnosis.preparation(state)} {diagnosis.place(state['position'])} ({name_ranks(ranks)}; "
            f"{budget.spent:.0f} s of its budget of {budget.seconds:g} s are used)"
        )

    def _slow(self, states: dict[int, State]) -> str:
        ranks = diagnosis.stuck_ranks(states)
        state = max((states[rank] for rank in ranks), key=lambda each: each["unmoved"])
        position, phase = state["position"], state["position"].get("phase")
        if max(state["unmoved"], state["elapsed"]) < _LONG_SECONDS:
            return ""
        if position.get("connecting"):
            return f"is waiting for the backend to connect a group's ranks ({name_ranks(ranks)})"
        if "run_id" not in position:
            what = _OUTSIDE_CASES.get(phase, "its workers")
        elif state["activity"] & Activity.JUDGING:
            what = "the judging of a case" + (f" that ends in {position['op']}" if "op" in position else "")
        elif phase in diagnosis.SIDES and state["unmoved"] >= _LONG_SECONDS / 2:
            what = f"a slow step, {diagnosis.place(position).removeprefix('in ')}"
        else:
            what = f"its slow body, {diagnosis.progress(position)}"
        limit = f"; the limit is {state['allowed']:g} s" if state["allowed"] else ""
        return f"is waiting for {what} ({name_ranks(ranks)}{limit})"
