"""Tell after which step a resumed run goes on. It repeats the steps since its checkpoint."""

import math

from autotest._recording.script.store import Store
from autotest._runs.comparing.matching import units_of
from autotest._runs.comparing.measures import Measure
from autotest._runs.comparing.overlaps import overlap
from autotest._runs.comparing.wholes import Aspect
from autotest._runs.steps import Step


def steps_before(first: list[Step], resumed: Step, store: Store) -> int:
    """How many steps of the first run its weights have behind them.

    If they are those of no step, the nearest counts. If they are the initial ones, and yet it has later
    samples, it has lost its weights, and goes on where it has the samples of, or else at the end.
    """
    old = {
        unit.piece.key: unit
        for unit in units_of(first, store)[0]
        if not (unit.piece.is_buffer or unit.piece.is_idle)
    }
    pairs = [(old[key], unit) for unit in units_of([resumed], store)[0] if (key := unit.piece.key) in old]
    moments = [(first[0], Aspect("start", "weight")), *((step, Aspect("end", "weight")) for step in first)]

    def distance(step: Step, aspect: Aspect) -> float:
        total = 0.0
        for earlier, unit in pairs:
            versions = earlier.versions(step, aspect) or earlier.versions(step, Aspect("after", "weight"))
            own = unit.versions(resumed, Aspect("start", "weight"))
            if versions and own and not (versions[0].seen and versions[0].seen == own[0].seen):
                measure = Measure.between(own[0].load(), versions[0].load())
                total += min(measure.relative, 1e3) ** 0.25 if math.isfinite(measure.dd) else 0
        return total

    distances = [distance(*moment) for moment in moments]
    nearest = max(range(len(distances)), key=lambda steps: (-distances[steps], steps))
    if nearest and distances[nearest] < 0.5 * distances[0]:
        return nearest
    repeated = [at for at, step in enumerate(first) if overlap(step, resumed, store).is_same]
    has_state = any(
        held.counter or held.state for own in resumed.ranks.values() for held in own.before.values()
    )
    return next((at for at in reversed(repeated) if at or not (has_state or distances[0])), len(first))
