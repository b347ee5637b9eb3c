"""Enter what the checks of one run find into its verdict."""

from autotest._runs.launching.logs import Attempt
from autotest._runs.launching.run import Run
from autotest._runs.session import Session
from autotest._runs.sightings import Sighting, Stage
from autotest._runs.steps import Step
from autotest._runs.verdict import Verdict
from autotest._runs.watching.checks import Checks
from autotest._runs.watching.curves import add_points


class Watcher:
    def __init__(self, verdict: Verdict, session: Session) -> None:
        self._verdict, self._session = verdict, session
        self.doubts: list[str] = []  # what a comparison would decide
        self._checks: dict[Attempt, Checks] = {}

    @property
    def has_new(self) -> bool:
        return bool(self._verdict.new)

    def take(self, run: Run, attempt: Attempt, step: Step) -> None:
        self._verdict.version = run.version
        checks = self._checks.get(attempt) or self._checks.setdefault(attempt, Checks(self._verdict.is_known))
        if step.has_stepped:
            add_points(self._verdict.curves, step)
            self._verdict.steps = max(self._verdict.steps, step.number)
        if step.ranks:
            self.enter(checks.check(step))

    def enter(self, sightings: list[Sighting]) -> None:
        for found in sightings:
            if self._verdict.add(found):
                self._session.on_finding(found.finding)

    def finish(self, run: Run, is_cut_short: bool = False, offset: int = 0) -> None:
        verdict, is_whole_run = self._verdict, not (is_cut_short or run.is_halted or run.failure)
        for checks in self._checks.values():
            self.enter(checks.finish(is_whole_run))
            verdict.layout = list(dict.fromkeys([*verdict.layout, *checks.layout.sentences()]))
            self.doubts += checks.doubts()
        verdict.leave_undecided(run.notes)
        verdict.version, verdict.is_refused = run.version, run.is_refused and not verdict.steps
        verdict.ranks = verdict.ranks or run.world
        if failure := run.failure:
            failure.optimizer_step = failure.optimizer_step and failure.optimizer_step + offset
            self.enter([Sighting(failure.optimizer_step or offset, Stage.FAILURE, failure)])
