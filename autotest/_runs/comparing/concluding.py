"""From two runs that have been lined up to their verdict."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace

from autotest._recording.script.calls import MOST_INFERENCE_CALLS
from autotest._recording.script.events import ARGUMENTS
from autotest._runs.commands import Command
from autotest._runs.comparing import judging
from autotest._runs.comparing.differences import Differences
from autotest._runs.comparing.forcing import forced_sentences, has_unseen_data, unmatched_draws
from autotest._runs.comparing.lining_up import LinedUp
from autotest._runs.comparing.noise import KeptReference, Perturbation
from autotest._runs.comparing.runner import USE_TMP, Followed, ReferenceFailed, Runner
from autotest._runs.comparing.scales import CannotLineUp, Circumstances, DrawsDiffer, Scales
from autotest._runs.comparing.streams import Loaders, Plan
from autotest._runs.sightings import Sighting, Stage, sighting
from autotest._runs.steps import Step
from autotest._runs.verdict import Verdict

_MOST_ROWS = 20_000  # in the report


@dataclass
class Concluder:
    """`command` is the one that runs again for its noise."""

    verdict: Verdict
    runner: Runner
    command: Command
    test_leads: bool
    kept: KeptReference | None = None

    def conclude(self, lined_up: LinedUp) -> None:
        """Enter what can be judged. Raises `CannotLineUp` if that is neither a finding nor a pass."""
        verdict, followed = self.verdict, lined_up.followed
        leader, follower = followed.pairing.leader, followed.pairing.follower
        verdict.reference_ranks = follower.world if self.test_leads else leader.world
        if not (followed.steps and leader.trains):  # what it has taken over may be why it failed later
            self._refuse_failed(followed)
        self._refuse_unfit(followed)
        verdict.forced += forced_sentences(followed, self.test_leads)
        verdict.leave_undecided(
            f"at {site}, all ranks draw the same random numbers for their own samples, as with one seed"
            for site in sorted(followed.guide.dealer.repeated_sites)
        )
        has_parted = followed.parted_at is not None and (leader.trains or lined_up.finding is not None)
        count = min(len(leader.steps), len(follower.steps) - has_parted)
        scales = self._scales(lined_up, count)
        try:
            self._enter(itertools.chain(judging.sightings(scales, count), filter(None, [lined_up.finding])))
        finally:
            rows = list(scales.table())
            rows = rows if len(rows) <= _MOST_ROWS else [row for row in rows if row.measure.dd][-_MOST_ROWS:]
            verdict.tensors = [row.in_report() for row in rows]
            verdict.steps = max((row.step for row in rows), default=0)
            verdict.leave_undecided(scales.notes)
        if verdict.new:
            return
        self._refuse_failed(followed)
        if lined_up.obstacle:
            raise CannotLineUp(lined_up.obstacle)
        if followed.parted_at is not None:
            raise CannotLineUp(
                f"from step {followed.parted_at} on the runs have other samples, so the rest was not compared"
            )
        self._check_lengths(followed)
        if len(scales.blank_steps) == count:
            raise CannotLineUp("no gradient was compared: both runs have none, or only zeros")
        if not leader.trains:
            verdict.leave_undecided(_limits_of_inference(leader.steps[0]))

    def _refuse_failed(self, followed: Followed) -> None:
        if self.test_leads and followed.failure:
            raise ReferenceFailed(f"the reference failed: {followed.failure.message}")

    def _refuse_unfit(self, followed: Followed) -> None:
        if self.test_leads and followed.blind_spot:
            raise ReferenceFailed(f"in the reference, {followed.blind_spot}\n{USE_TMP}")
        if followed.blind_spot:
            raise CannotLineUp(followed.blind_spot)
        if (
            any("bernoulli_" in ops for ops in followed.guide.draws.unmatched.values())
            and not self.runner.without_dropout
        ):
            raise DrawsDiffer("the masks of dropout could not be matched")

    def _scales(self, lined_up: LinedUp, count: int) -> Scales:
        followed = lined_up.followed
        differences = Differences(followed.pairing, self.test_leads)
        differences.overlaps = followed.overlaps
        circumstances = Circumstances(
            unmatched_draws=unmatched_draws(followed, lined_up.must_draw_alike),
            must_draw_alike=lined_up.must_draw_alike,
            forces_arguments=ARGUMENTS in followed.plan.sources,
            has_own_divisor=followed.guide.has_own_divisor,
            has_unseen_data=has_unseen_data(followed),
            growth=float(followed.guide.shares.growth),
            has_fixed_divisor=lambda: self._has_fixed_divisor(followed),
        )
        precision = differences.sides(1).precision if count else "float32"
        perturbation = Perturbation(self.runner, self.command, followed, precision, count, self.kept)
        return Scales(
            differences, perturbation.thresholds(is_stored=not (self.test_leads or self.kept)), circumstances
        )

    def _enter(self, sightings: Iterable[Sighting]) -> None:
        """Up to the first new one.

        What the run has shown by itself stays, unless a comparison explains it.
        """
        verdict = self.verdict
        shown = [found for found in verdict.sightings if found.stage != Stage.FAILURE]
        new = [found for found in shown if not found.finding.known]
        for found in sightings:
            if new and (found > new[0] or (found == new[0] and found.stage != Stage.GRADIENT)):
                return
            if any(
                old.finding.known and old.stage == found.stage and old.finding.op == found.finding.op
                for old in shown
            ):
                continue
            is_known = verdict.is_known(found.finding)
            for old in () if is_known else new:
                if old.step == found.step or old.finding.kind == "replica":
                    verdict.withdraw(old)
            verdict.add(found)
            if not is_known:
                return

    def _check_lengths(self, followed: Followed) -> None:
        leader, count = followed.pairing.leader, len(followed.steps)
        is_natural_resume = (
            count >= (leader.resumes_at or count + 1) and "samples" not in followed.guide.forced
        )
        if is_natural_resume and (followed.has_more_steps or count < len(leader.steps)):
            how = (
                "ends, and the straight run goes on"
                if followed.has_more_steps
                else "goes on, and the straight run has ended"
            )
            lines = f"after step {count} the resumed run {how}", "the resume has lost its count of steps"
            self._enter([sighting(count + 1, Stage.DATA, "data", None, leader.steps[-1].ranks, *lines)])
        elif count < len(leader.steps) and (self.test_leads or self.kept):
            who = "the reference" if self.test_leads else "the run under test"
            raise CannotLineUp(
                f"{who} ended after {count} step(s), and the other run took {len(leader.steps)}. "
                f"They agree so far; --steps {count} compares only those"
            )
        elif followed.has_more_steps and not leader.resumes_at and _should_end_together(followed):
            raise CannotLineUp(
                f"the run under test ended after {count} step(s), and the reference goes on. "
                f"They agree so far; --steps {count} compares only those"
            )
        elif count < len(leader.steps):
            self.verdict.leave_undecided(
                [f"the run ended after {count} of the recording's {len(leader.steps)} steps"]
            )

    def _has_fixed_divisor(self, followed: Followed) -> bool:
        """Whether the follower's loss has grown with its batch, against a step on its own samples."""
        leader = followed.pairing.leader
        first_step = replace(leader, steps=leader.steps[:1], resumes_at=None)
        natural = self.runner.follow(self.command, "reference", first_step, Plan())
        if not natural.steps or not (own := _total_loss(natural.steps[0])):
            return True
        ratio, growth = _total_loss(followed.steps[0]) / own, float(followed.guide.shares.growth)
        return ratio > growth**0.5 if growth > 1 else ratio < growth**0.5


def _should_end_together(followed: Followed) -> bool:
    """Not if the follower has smaller batches of its own, or the leader has used up its part of the data."""
    passes = Loaders(followed.pairing.leader).passes
    is_used_up = "samples" in followed.guide.forced and passes and passes[-1].ends_before(passes[-1].round(0))
    return followed.guide.shares.growth == 1 and not is_used_up


def _total_loss(step: Step) -> float:
    return sum(loss for own in step.ranks.values() for loss in own.losses)


def _limits_of_inference(step: Step) -> Iterable[str]:
    if (calls := max(len(own.calls) for own in step.ranks.values())) > MOST_INFERENCE_CALLS:
        yield f"only the first {MOST_INFERENCE_CALLS} of {calls} calls were compared"
    if any(own.backwards for own in step.ranks.values()):
        yield "the script calls no optimizer, so its gradients show only in the outputs of later calls"
