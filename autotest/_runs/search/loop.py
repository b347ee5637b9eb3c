"""The order of a search: every pair of values, then shrinking, then the other combinations."""

import itertools
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait

from autotest._runs.search.covering import Covering
from autotest._runs.search.results import Results
from autotest._runs.search.shrinking import shrinking_steps, smallest_sightings
from autotest._runs.search.space import Combination
from autotest._runs.verdict import Verdict


def next_combination(
    results: Results, running: Collection[Combination], seed: int, has_time: bool
) -> Combination | None:
    """Without time, only what has been found is followed up."""

    def in_order() -> Iterator[Combination | None]:
        yield from results.doubted_references()
        covering = Covering(results, running, seed)
        if has_time:
            yield covering.for_new_pairs()
        yield from shrinking_steps(results)
        if has_time:
            yield covering.for_the_rest([fault.combination for fault in smallest_sightings(results)])

    return next(itertools.filterfalse(lambda own: own is None or own in running, in_order()), None)


def search(
    results: Results,
    start: Callable[[Combination], Future[Verdict]],
    has_time: Callable[[], bool],
    seed: int = 0,
    jobs: int = 1,
) -> Iterator[Combination]:
    """Add to `results`, and yield each combination when its verdict is there. `start` begins a comparison."""
    running: dict[Combination, Future[Verdict]] = {}
    while True:
        while len(running) < jobs:
            is_first = not (results.verdicts or running)
            combination = next_combination(results, running, seed, is_first or has_time())
            if combination is None:
                break
            running[combination] = start(combination)
        if not running:
            return
        done, _ = wait(running.values(), return_when=FIRST_COMPLETED)
        for combination in [own for own, future in running.items() if future in done]:
            results.verdicts[combination] = running.pop(combination).result()
            yield combination
