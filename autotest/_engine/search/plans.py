"""Which cases a test runs. A plan yields each case's recipe, and is sent what came of it."""

import itertools
import random
from collections.abc import Generator

from autotest._draw.choices import Kind, Recipe
from autotest._engine.outcome import Outcome

Plan = Generator[Recipe, Outcome, None]


def default_plan() -> Plan:
    """The first cases go to the kinds of layout. After them, up to a third are echoes."""
    counted = echoed = 0
    for attempt in itertools.count():
        outcome = yield Recipe(attempt)
        counted += outcome.counts
        if outcome.is_clean and attempt >= 5 and 3 * echoed < counted - 2:
            for echo in echoes(attempt, outcome, 3)[::-1]:
                echoed += 1
                counted += (yield echo).counts


def echoes(attempt: int, outcome: Outcome, most: int) -> list[Recipe]:
    """The same case again with one argument changed, which is what shows a cache with a wrong key."""
    counts = {name: choice.values for name, choice in outcome.options.items() if choice.kind == Kind.ARGUMENT}
    if not (names := [name for name, count in counts.items() if count > 1]):
        return []
    made, rng = outcome.choices[0], random.Random(attempt)
    return [
        Recipe(attempt, made | {name: (made[name] + rng.randrange(1, counts[name])) % counts[name]})
        for name in rng.sample(names, min(len(names), most))
    ]
