"""All checks of one run, step by step."""

from collections.abc import Callable, Iterable, Iterator

from autotest._core.findings import Finding
from autotest._runs.sightings import Sighting, Stage
from autotest._runs.steps import Step
from autotest._runs.watching.data import SharedSamples, parted_inputs
from autotest._runs.watching.epochs import Epochs
from autotest._runs.watching.finite import first_not_finite
from autotest._runs.watching.layout import Layout
from autotest._runs.watching.replicas import Replicas
from autotest._runs.watching.settings import unequal_settings
from autotest._runs.watching.shuffles import Shuffles
from autotest._runs.watching.updates import Updates
from autotest._runs.watching.workers import Workers


class Checks:
    """A finding ends the checks that would only show its effects. After a known one they go on."""

    def __init__(self, is_known: Callable[[Finding], bool]) -> None:
        self._is_known = is_known
        self.layout = layout = Layout()
        self._replicas, self._updates = Replicas(layout), Updates(layout)
        self._shared, self._epochs, self._shuffles = SharedSamples(layout), Epochs(layout), Shuffles()
        self._workers = Workers()
        self._ended: set[str] = set()

    def _until_new(self, check: str, sightings: Iterable[Sighting], *effects: str) -> Iterator[Sighting]:
        if check in self._ended:
            return
        for found in sightings:
            yield found
            if not self._is_known(found.finding):
                self._ended |= {check, *effects}
                return

    def check(self, step: Step) -> list[Sighting]:
        return sorted(self._check(step))

    def _check(self, step: Step) -> Iterator[Sighting]:
        replicas, not_finite = self._replicas, None if "finite" in self._ended else first_not_finite(step)
        if step.number == 1 and not step.has_stepped:
            self.layout.learn(step)
            yield from self._until_new("replicas", replicas.at_start(step))
            yield from self._until_new("samples", parted_inputs(step))
        if step.has_stepped:
            self.layout.learn(step)
            yield from self._until_new("samples", self._shared.check(step), "epochs")
            yield from self._until_new("epochs", self._epochs.check(step))
            yield from self._until_new("epochs", self._shuffles.check(step))
            yield from self._until_new("epochs", self._workers.check(step))
            if not_finite is None or not_finite.stage > Stage.WEIGHTS:
                yield from self._until_new("replicas", replicas.at_start(step))
        if not_finite:
            yield from self._until_new("finite", [not_finite], "replicas", "updates")
        if not step.has_stepped:
            return
        yield from self._until_new("replicas", replicas.gradients(step))
        yield from self._until_new("settings", self._settings(step), "replicas")
        yield from self._until_new("replicas", replicas.state(step))
        yield from self._until_new("replicas", replicas.updated(step))
        yield from self._until_new("updates", self._updates.check(step))

    def _settings(self, step: Step) -> Iterator[Sighting]:
        for found, keys in unequal_settings(step, self.layout):
            self._replicas.parted |= {self.layout.whole((key, rank)) for key in keys for rank in step.ranks}
            yield found

    def finish(self, is_whole_run: bool) -> list[Sighting]:
        return list(self._until_new("updates", self._updates.finish(is_whole_run)))

    def doubts(self) -> list[str]:
        updates = [] if "updates" in self._ended else self._updates.doubts()
        return [*self.layout.doubts(), *self._replicas.doubts(), *self._shared.doubts(), *updates]
