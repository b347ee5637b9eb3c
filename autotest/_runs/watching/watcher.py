"""Enter what the checks of one run find into its verdict."""

import copy
import functools
import math
import time
import traceback
from collections.abc import Callable

from autotest._runs.launching.logs import Attempt, Logs
from autotest._runs.launching.run import Run
from autotest._runs.session import Session
from autotest._runs.sightings import Sighting, Stage
from autotest._runs.steps import Step
from autotest._runs.verdict import Verdict
from autotest._runs.watching.checks import Checks
from autotest._runs.watching.curves import add_points

_LEAST_WAIT = 2.0  # seconds after which a step that stays open is checked as far as it has come


class Watcher:
    def __init__(self, verdict: Verdict, session: Session) -> None:
        self._verdict, self._session = verdict, session
        self.doubts: list[str] = []  # what a comparison would decide
        self.fault = ""  # of ours, which ends the checks and not the user's job
        self._checks: dict[Attempt, Checks] = {}
        self._last_step, self._wait = time.monotonic(), _LEAST_WAIT
        self._opened: tuple[int, float] = 0, 0.0  # a step, and since when it has been open
        verdict.curves = {}

    @property
    def has_new(self) -> bool:
        return bool(self._verdict.new)

    def _checks_of(self, attempt: Attempt) -> Checks:
        if attempt not in self._checks:
            self._checks[attempt] = Checks(lambda finding: self._verdict.is_known(finding))
        return self._checks[attempt]

    def _guarded(self, check: Callable[[], list[Sighting]]) -> None:
        try:
            self.enter([] if self.fault else check())
        except Exception:
            self.fault = f"autotest itself failed, and checked no further:\n{traceback.format_exc()}"

    def take(self, run: Run, attempt: Attempt, step: Step) -> None:
        self._verdict.version, now = run.version, time.monotonic()
        self._wait = max(_LEAST_WAIT, 2 * (now - self._last_step) if step.number > 1 else 0)
        self._last_step = now
        if step.has_stepped:
            add_points(self._verdict.curves, step)
            self._verdict.steps = max(self._verdict.steps, step.number)
        if step.ranks:
            self._guarded(lambda: self._checks_of(attempt).check(step))

    def preview(self, logs: Logs) -> None:
        """A step is over only at the next backward pass. A finding should not wait for a long evaluation."""
        for attempt in logs.attempts[-1:]:
            if (step := attempt.open_step()) is None:
                continue
            if self._opened[0] != step.number:
                self._opened = step.number, time.monotonic()
            elif time.monotonic() - self._opened[1] > self._wait:
                self._opened = step.number, math.inf
                self._guarded(functools.partial(copy.deepcopy(self._checks_of(attempt)).check, step))

    def enter(self, sightings: list[Sighting]) -> None:
        for found in sightings:
            if self._verdict.add(found):
                self._session.on_finding(found.finding)

    def finish(self, run: Run, is_cut_short: bool = False, offset: int = 0) -> None:
        verdict, is_whole_run = self._verdict, not (is_cut_short or run.is_halted)
        for checks in self._checks.values():
            if not run.failure:
                self._guarded(functools.partial(checks.finish, is_whole_run))
            verdict.layout = list(dict.fromkeys([*verdict.layout, *checks.layout.sentences()]))
            self.doubts += checks.doubts()
        verdict.leave_undecided(run.notes)
        verdict.version, verdict.is_refused = run.version, run.is_refused and not verdict.steps
        verdict.ranks = verdict.ranks or run.world
        if failure := run.failure:
            failure.optimizer_step = failure.optimizer_step and failure.optimizer_step + offset
            self.enter([Sighting(failure.optimizer_step or offset, Stage.FAILURE, failure)])
