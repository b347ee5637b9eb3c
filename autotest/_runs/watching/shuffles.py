"""A script that shuffles its data by itself must not do so in the same way again."""

from collections.abc import Iterator

from autotest._recording.script.events import Batch, Call, Shuffle
from autotest._runs.sightings import Sighting, Stage, sighting
from autotest._runs.steps import RankStep, Step
from autotest._runs.watching.layout import data_digests

_FEWEST, _REMEMBERED = 8, 1024  # items, for the same order to be no accident; and steps of each rank


def _orders(own: RankStep) -> list[str]:
    """The permutations that the training data has followed, and not an evaluation or a loader in order."""
    data_calls = {call.number for call in own.data_calls()}
    used, waiting = list[str](), list[str]()
    for event in own.loading:
        if isinstance(event, Shuffle) and event.order.shape[0] >= _FEWEST:
            waiting.append(event.order.digest)
        elif isinstance(event, Batch) and len(indices := event.indices or []) > 1:
            waiting = [] if indices == sorted(indices) else waiting
        elif isinstance(event, Call):
            used += waiting if event.number in data_calls else []
            waiting = []
    return used


class Shuffles:
    """It takes both the same permutation and the same data, since a script may draw one in each step."""

    def __init__(self) -> None:
        self._first: dict[int, dict[object, int]] = {}  # by rank, and by permutation with data: the step
        self._last_data: dict[int, tuple[str, ...]] = {}

    def check(self, step: Step) -> Iterator[Sighting]:
        repeated = {}
        for rank, own in step.ranks.items():
            data, first = data_digests(own), self._first.setdefault(rank, {})
            has_moved_on, self._last_data[rank] = data != self._last_data.get(rank), data
            for order in _orders(own) if has_moved_on else ():
                if first.get((order, data), step.number) < step.number:
                    repeated[rank] = first[order, data]
                elif len(first) < _REMEMBERED:
                    first[order, data] = step.number
        if repeated:
            head = (
                f"in step {step.number}, the data is shuffled as it was for step {min(repeated.values())}, "
                "so the same batches come again"
            )
            advice = "give the generator another seed in each epoch, or seed it only once"
            yield sighting(step.number, Stage.DATA, "data", None, repeated, head, advice)
