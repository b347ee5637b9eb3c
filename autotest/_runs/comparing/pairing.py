"""A leading and a following run, with the weights of each following rank found in the leader."""

from collections.abc import Mapping

from autotest._recording.script.events import Held
from autotest._runs.comparing.matching import Matcher, units_of
from autotest._runs.comparing.wholes import Unit
from autotest._runs.recordings import Recorded
from autotest._runs.watching.layout import Layout


class Pairing:
    """A resumed leader has two stretches, which may have other ranks and so are matched apart."""

    def __init__(self, leader: Recorded, follower: Recorded) -> None:
        self.leader, self.follower = leader, follower
        cut = (leader.resumes_at or len(leader.steps) + 1) - 1
        self._stretches = [steps for steps in (leader.steps[:cut], leader.steps[cut:]) if steps]
        self._units = [units_of(steps, leader.store) for steps in self._stretches]
        self._matchers: dict[tuple[int, int], Matcher] = {}

    def _stretch(self, number: int) -> int:
        return len(self._stretches) - 1 if number >= (self.leader.resumes_at or 1) else 0

    def units(self, number: int) -> list[Unit]:
        return self._units[self._stretch(number)][0]

    def layout(self, number: int) -> Layout:
        return self._units[self._stretch(number)][1]

    def matcher(self, number: int, rank: int, helds: Mapping[str, Held] | None = None) -> Matcher:
        stretch = self._stretch(number)
        if (stretch, rank) not in self._matchers:
            is_same_world = len(self._stretches[stretch][0].ranks) == self.follower.world
            self._matchers[stretch, rank] = Matcher(
                *self._units[stretch], rank, is_same_world, self.follower.store
            )
        self._matchers[stretch, rank].match(helds or {})
        return self._matchers[stretch, rank]

    @property
    def matchers(self) -> list[Matcher]:
        return list(self._matchers.values())

    @property
    def had_same_weights(self) -> bool:
        """Whether the follower began with the leader's weights by itself."""
        return not any(matcher.unequal for (stretch, _), matcher in self._matchers.items() if not stretch)
