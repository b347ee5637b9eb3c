"""Learn how much the reference rounds, by running it again with each weight moved by about one rounding."""

import math
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from autotest._runs.commands import Command
from autotest._runs.comparing import differences as kinds
from autotest._runs.comparing.differences import Differences
from autotest._runs.comparing.measures import EPSILON, is_half
from autotest._runs.comparing.pairing import Pairing
from autotest._runs.comparing.rows import R, What
from autotest._runs.comparing.runner import Followed, Runner
from autotest._runs.comparing.scales import CannotLineUp
from autotest._runs.comparing.thresholds import Noise, Thresholds
from autotest._runs.recordings import Recorded

# A recording cannot run again, so the live run does. Its noise may excuse only so many floors.
_STORED_CAP = 32


@dataclass
class KeptReference:
    """One reference's recording and noise, for several comparisons that then follow it."""

    folder: Path
    recorded: Recorded | None = None
    noise: dict[tuple[int, bool], Recorded] = field(default_factory=dict)
    failure: str = ""

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.recorded, self.noise = None, {}


@dataclass
class Perturbation:
    """`command` runs again as it did in `followed`, or as the leader did if that is `kept`."""

    runner: Runner
    command: Command
    followed: Followed
    precision: str
    steps: int
    kept: KeptReference | None

    def thresholds(self, is_stored: bool) -> Thresholds:
        cap = _STORED_CAP if is_stored else math.inf
        return Thresholds(self._noise, range(1, self.steps + 1), cap, by_leader_names=self.kept is not None)

    def _noise(self, number: int, with_updates: bool) -> Noise:
        runs, pairing = self.kept.noise if self.kept else {}, self.followed.pairing
        if (number, with_updates) not in runs:
            runs[number, with_updates] = self._run(number, with_updates)
        run, base = runs[number, with_updates], pairing.leader if self.kept else pairing.follower
        run.store.folders += [folder for folder in base.store.folders if folder not in run.store.folders]
        noise = Differences(Pairing(replace(base, resumes_at=None), run), test_leads=False)
        noise.overlaps = self.followed.overlaps

        def rows(step: int, what: What[R]) -> list[R]:
            is_recorded = with_updates or not what.startswith((kinds.STATE, kinds.UPDATE))
            return noise.rows(step, what) if is_recorded else []

        return rows

    def _run(self, number: int, with_updates: bool) -> Recorded:
        runner, leader = self.runner, replace(self.followed.pairing.leader, is_whole=False)
        if self.kept:
            runner = Runner(runner.session, self.kept.folder / f"noise-{number}-{with_updates}")
        else:
            leader.steps = leader.steps[: self.steps]
        runner.session.say("running it again with each weight moved by one rounding, to learn its noise")
        size = EPSILON[self.precision] * (0.5 if is_half(self.precision) else 2)
        orders = {"perturbation": size, "seed": number, "keeps_updates": with_updates}
        again = runner.follow(self.command, "noise", leader, self.followed.plan, None, **orders)
        if again.failure or again.blind_spot or not again.steps:
            raise CannotLineUp(
                "the noise is not known, since the script failed when it ran again. Give it {tmp} for what "
                f"it writes\n{again.failure.message if again.failure else again.blind_spot}"
            )
        return again.pairing.follower
