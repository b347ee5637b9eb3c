"""Make the following run see the leader's samples, with as little force as it takes.

It first replaces a loader's indices, then its batches and the data that is drawn at random, and last the
model's arguments. Where two runs should have the same samples by themselves, nothing is forced, and a
difference is a finding.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

from autotest._recording.script.calls import MOST_INFERENCE_CALLS
from autotest._recording.script.events import ARGUMENTS, BATCHES, DRAWN_DATA, DRAWS, INDICES
from autotest._runs.comparing import overlaps, samples
from autotest._runs.comparing.runner import Followed
from autotest._runs.comparing.streams import Loaders, Plan
from autotest._runs.recordings import Recorded
from autotest._runs.sightings import Sighting, Stage, sighting
from autotest._runs.steps import Step, data_in
from autotest._runs.verdict import Verdict

Follow = Callable[[Plan], Followed]
_RESCALED = "they are all shifted or scaled alike, as when each rank normalizes by statistics of its own"


@dataclass
class LinedUp:
    """The best try.

    It is good up to the step at which it parted, and `finding` or `obstacle` says why it did.
    """

    followed: Followed
    finding: Sighting | None = None
    obstacle: str = ""
    must_draw_alike: bool = False  # no draw was forced, since the runs should have the same by themselves


def _data(step: Step) -> list[str]:
    return [
        seen.digest
        for own in step.ranks.values()
        for call in samples.calls_with_data(step, own)
        for _, seen in data_in(call)
    ]


def _rows(step: Step) -> set[str]:
    calls = (call for own in step.ranks.values() for call in samples.calls_with_data(step, own))
    return {
        row for call in calls for _, seen in data_in(call) if seen.variety == 2 for row in seen.rows or ()
    }


def _draws_data(steps: list[Step]) -> bool:
    return any(draw.call is None for step in steps for own in step.ranks.values() for draw in own.draws)


def _next_scale(overlap: overlaps.Overlap, plan: Plan) -> Fraction:
    """From a first step with too many samples or too few. Arguments run out, since they go by the step."""
    if not (overlap.leader and overlap.follower) or (overlap.only_leader and overlap.only_follower):
        return plan.scale
    if ARGUMENTS in plan.sources and 0 < overlap.filled < 1:
        return plan.scale / overlap.filled
    return plan.scale * Fraction(overlap.follower, overlap.leader)


def _rescaled(tries: list[Followed]) -> Followed | None:
    """No augmentation does the same to all samples, so handing them over would hide a fault."""
    return next((own for own in tries if own.parted_at and own.overlaps[own.parted_at].is_rescaled), None)


class Liner:
    def __init__(self, leader: Recorded, follow: Follow, ranks: int | None, test_leads: bool) -> None:
        """`ranks` is the follower's number of ranks, if that is known ahead.

        Only a stored reference leads.
        """
        self._leader, self._follow, self._ranks = leader, follow, ranks
        self._test_leads, self._is_stored = test_leads, not test_leads
        self._passes = Loaders(leader).passes
        self._has_drawn = any(step.has_drawn for step in leader.steps)
        self._is_repeat = self._is_stored or leader.resumes_at is not None  # it should give the same again
        worlds = {len(step.ranks) for step in leader.steps}
        self._must_draw_alike = self._is_repeat and worlds == {ranks or leader.world}

    def _try(self, plan: Plan) -> Followed:
        follows_draws = self._has_drawn and not self._must_draw_alike
        return self._follow(replace(plan, sources=(*plan.sources, DRAWS)) if follows_draws else plan)

    def line_up(self, verdict: Verdict) -> LinedUp:
        """After a known finding about the data it goes on to force the samples."""
        return replace(self._best_try(verdict), must_draw_alike=self._must_draw_alike)

    def _best_try(self, verdict: Verdict) -> LinedUp:
        def is_new(found: Sighting) -> bool:
            if is_known := verdict.is_known(found.finding):
                verdict.add(found)
            return not is_known

        natural = None
        needs_other_batches = self._ranks == 1 and any(len(own.round(0)) > 1 for own in self._passes)
        if self._is_repeat or not (needs_other_batches and self._leader.trains):
            natural = self._natural()
            # What a follower under test has shown by itself, no other try should hide.
            if natural.parted_at is None or (self._is_stored and verdict.new):
                return LinedUp(natural)
            if self.should_match(natural) and is_new(finding := self.data_finding(natural)):
                return LinedUp(natural, finding)
        tries = [natural] if natural else []
        positions = samples.data_positions(natural.steps[0]) if natural else {0: 0}
        for plan in self._plans(Plan(positions=positions)):
            unexplained = _rescaled(tries) or (
                self._unexplained(tries) if ARGUMENTS in plan.sources else None
            )
            if unexplained and is_new(finding := self.data_finding(unexplained)):
                return LinedUp(unexplained, finding)
            for _ in range(3):
                tries.append(followed := self._try(plan))
                if followed.parted_at is None and not (followed.failure and followed.guide.forced):
                    return LinedUp(followed)
                if (
                    followed.parted_at != 1
                    or (scale := _next_scale(followed.overlaps[1], plan)) == plan.scale
                ):
                    break
                plan = replace(plan, scale=scale)
        if not any(followed.parted_at for followed in tries) and (natural := self._natural()).failure:
            return LinedUp(natural)
        best = max(tries, key=lambda followed: followed.parted_at or 0)
        return LinedUp(best, obstacle=self._why_not(best))

    def _natural(self) -> Followed:
        """Draws that differ before a resume, or with other ranks, were never going to match."""
        natural = self._try(Plan())
        first, own = self._leader.steps[0], natural.steps[:1]
        is_other_world = own and len(own[0].ranks) != len(first.ranks)
        is_unseeded = own and not self._is_stored and draws_of(own[0]) != draws_of(first)
        if self._must_draw_alike and self._has_drawn and (is_other_world or is_unseeded):
            self._must_draw_alike = False
            return self._try(Plan())
        return natural

    def _plans(self, plan: Plan) -> Iterator[Plan]:
        steps = self._leader.steps
        if any(batch.indices for current in self._passes for batch in current.round(0)):
            yield replace(plan, sources=(INDICES,))
        if self._passes or _draws_data(steps):
            yield (plan := replace(plan, sources=(INDICES, BATCHES, DRAWN_DATA)))
            has_rounds = any(
                len(samples.calls_with_data(steps[0], own)) > 1 for own in steps[0].ranks.values()
            )
            if _draws_data(steps) and has_rounds and len(samples.data_ranks(steps[0])) > 1:
                yield replace(plan, by_rank=True)
        if self._passes:  # so that epochs are as long, and what only the loss gets belongs to the samples
            yield replace(plan, sources=(INDICES, BATCHES, ARGUMENTS))
        yield replace(plan, sources=(ARGUMENTS,))

    def should_match(self, natural: Followed) -> bool:
        """Whether the runs have shown that they mean to see the same samples, and do so each time."""
        leader, number = self._leader, natural.parted_at or 1
        overlap, step = natural.overlaps[number], leader.steps[number - 1]
        if not leader.trains:
            return self._has_skipped_samples(natural)
        is_same_world = len(step.ranks) == len(natural.steps[-1].ranks)
        if number >= (leader.resumes_at or number + 1):
            before = leader.steps[(leader.resumes_at or 1) - 2]
            if len(step.ranks) == len(before.ranks):
                return True
            store = natural.pairing.follower.store
            repeats = (overlaps.overlap(step, old, store).is_same for old in leader.steps[: before.number])
            return overlap.leader == overlap.follower and (not self._passes or any(repeats))
        is_shuffled = any(current.epoch.is_shuffled for current in self._passes)
        is_alike = is_same_world and overlap.has_same_batches
        if (
            not self._is_stored
            and is_alike
            and (not natural.pairing.had_same_weights or (is_shuffled and number == 1))
        ):
            return False
        has_lost = not overlap.only_leader if self._test_leads else not overlap.only_follower
        is_subset = has_lost and (not self._passes or is_same_world) and self._is_of_one_size(natural)
        if not (is_alike or is_subset):
            return False
        if number > 1 or is_subset:
            return True
        again = self._try(Plan())
        return again.parted_at == number and _data(again.steps[-1]) == _data(natural.steps[-1])

    def _has_skipped_samples(self, natural: Followed) -> bool:
        """In an evaluation. Where inputs grow, as in decoding, a batch may rightly end early on one rank."""
        overlap, steps = natural.overlaps[1], (self._leader.steps[0], natural.steps[0])
        strange, lost = (overlap.only_leader, overlap.only_follower)[:: 1 if self._test_leads else -1]
        owns = [own for step in steps for own in step.ranks.values()]
        shapes = {tuple(seen.shape[1:] for _, seen in data_in(call)) for own in owns for call in own.calls}
        is_whole = all(len(own.calls) <= MOST_INFERENCE_CALLS for own in owns)
        return bool(lost) and not strange and is_whole and len(shapes - {()}) == 1

    def _is_of_one_size(self, natural: Followed) -> bool:
        """A run under test with a smaller batch by design has a whole fraction of the reference's samples."""
        overlap = natural.overlaps[natural.parted_at or 1]
        test, reference = (
            (overlap.leader, overlap.follower) if self._test_leads else (overlap.follower, overlap.leader)
        )
        return test >= reference or bool(reference % (test or 1)) or natural.parted_at != 1

    def _unexplained(self, tries: list[Followed]) -> Followed | None:
        """Replacing the arguments would hide that the script itself has changed or misplaced the samples."""
        for followed in tries if self._leader.trains else ():
            if (number := followed.parted_at) is None:
                continue
            overlap, steps = followed.overlaps[number], self._leader.steps[:number]
            is_unforced = not followed.guide.forced - {"draws"}
            is_drifting = (
                is_unforced and number > 1 and overlap.leader == overlap.follower and not self._passes
            )
            is_altered = (
                overlap.is_altered
                and not _draws_data(steps)
                and (is_unforced or BATCHES in followed.plan.sources)
            )
            if is_drifting or is_altered or (is_unforced and self._trains_on_evaluation(followed, number)):
                return followed
        return None

    def _trains_on_evaluation(self, followed: Followed, number: int) -> bool:
        """Whether the run under test trains on inputs that the reference only evaluates."""
        steps = self._leader.steps[number - 1], followed.steps[-1]
        test, reference = steps if self._test_leads else steps[::-1]
        unused = {
            row
            for own in reference.ranks.values()
            for call in own.calls
            for _, seen in data_in(call)
            for row in seen.rows or ()
        } - _rows(reference)
        return bool(unused & _rows(test))

    def data_finding(self, followed: Followed) -> Sighting:
        number = followed.parted_at or 1
        overlap, leader = followed.overlaps[number], self._leader
        step, reference = leader.steps[number - 1], followed.steps[-1]
        counts = (overlap.leader, overlap.only_leader), (overlap.follower, overlap.only_follower)
        (count, strange), (due, lost) = counts if self._test_leads else counts[::-1]
        lines = [
            f"in step {number}, the run has other samples than the reference: it has {count} and "
            f"the reference {due}"
        ]
        if overlap.is_altered or overlap.is_rescaled:
            lines = [
                f"in step {number}, the run has the reference's samples, but {strange} of the "
                f"{count} have other values"
            ]
            lines += [_RESCALED] if overlap.is_rescaled else []
        else:
            lines.append(
                f"{strange} of its samples are not the reference's, and {lost} of the reference's are lost"
            )
            lines += ["some of its samples are doubled"] if count - strange > due - lost else []
        earlier = followed.steps[:-1] if self._test_leads else leader.steps[: number - 1]
        own = step if self._test_leads else reference
        for other in earlier:
            if overlaps.overlap(own, other, followed.pairing.follower.store).is_same:
                lines.append(f"they are those of step {other.number}")
                break
        if number >= (leader.resumes_at or number + 1):
            lines.append(
                "the resume has lost its place in the data, or a generator that shuffles or alters it"
            )
        return sighting(number, Stage.DATA, "data", None, own.ranks, *lines)

    def _why_not(self, best: Followed) -> str:
        who = "the reference" if self._test_leads else "the run"
        advice = "Give a --reference that reads the same samples in each step"
        if best.parted_at is None:
            return (
                f"{who} fails when it is given the other run's samples. "
                f"{advice}\n{best.failure.message if best.failure else ''}"
            )
        overlap, steps = (
            best.overlaps[best.parted_at],
            (self._leader.steps[best.parted_at - 1], best.steps[-1]),
        )
        if len({max(len(own.skipped) for own in step.ranks.values()) for step in steps}) > 1:
            advice = "Their gradient scalers skipped different batches, so give those a lower init_scale"
        return (
            f"in step {best.parted_at}, {who} could not be given the other run's samples: it has "
            f"{overlap.follower}, of which {overlap.only_follower} are not among that run's "
            f"{overlap.leader}. {advice}"
        )


def draws_of(step: Step) -> list[object]:
    """All that the models of a step have drawn, rank by rank."""
    return [
        [
            *(draw.seen.digest for draw in own.draws if draw.call is not None),
            *(call.random_state for call in own.calls if call.random_state),
        ]
        for own in step.ranks.values()
    ]
