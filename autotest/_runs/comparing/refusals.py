"""Differences that the lining up may have caused. They blame no weight."""

import math

from autotest._runs.comparing.matching import looks_fused
from autotest._runs.comparing.origins import first_gradient
from autotest._runs.comparing.samples import data_ranks
from autotest._runs.comparing.scales import CannotLineUp, DrawsDiffer, Scales
from autotest._runs.comparing.sides import Sides
from autotest._runs.comparing.terms import keys_with_terms
from autotest._runs.sightings import Sighting, Stage, sighting, some


def refuse_if_unaligned(scales: Scales, sides: Sides, is_forward: bool) -> Sighting | None:
    """Raises `CannotLineUp` if a difference may be ours. Draws that must match are the finding."""
    circumstances, number = scales.circumstances, sides.number
    if why := circumstances.unmatched_draws.get(number):
        if not circumstances.must_draw_alike:
            raise DrawsDiffer(f"in step {number}, {why}")
        is_resumed = number >= (sides.pairing.leader.resumes_at or math.inf)
        advice = (
            "the resume has lost the state of the random number generators"
            if is_resumed
            else "the script must seed them as it did when it was recorded"
        )
        return sighting(
            number, Stage.OUTPUT, "random", None, sides.test.ranks, f"in step {number}, {why}", advice
        )
    if circumstances.has_unseen_data:
        raise CannotLineUp(
            f"the runs differ in step {number}, but their samples may too: no module was seen to get them, "
            "as inside a compiled function, and no loader or generator of torch gave both runs the same"
        )
    if keys_with_terms(sides.follower) and len(sides.follower.ranks) != len(sides.leader.ranks):
        raise CannotLineUp(
            f"in step {number}, the optimizer reduces the gradients itself. Such a run can only follow one "
            "with as many ranks"
        )
    if number == 1 and not sides.pairing.had_same_weights and not data_ranks(sides.follower):
        raise CannotLineUp(
            "the runs start from other weights, and no module was seen to be called, so those could not be "
            "handed over in time. Let both runs make their weights from one seed"
        )
    matchers = sides.pairing.matchers
    if unmatched := [
        key for matcher in matchers for key, piece in matcher.unmatched.items() if not piece.is_buffer
    ]:
        raise CannotLineUp(
            f"the runs differ in step {number}, but {some(unmatched)} could not be found in the other run"
        )
    guesses = [
        key
        for matcher in matchers
        for key, source in matcher.sources.items()
        if source.is_guess and looks_fused(key)
    ]
    if guesses and is_forward and number == 1:
        raise CannotLineUp(
            "the outputs differ, but the runs start from other weights, so it is not known how the slices "
            f"of {some(guesses)} are fused. Let both runs make the whole weight from one seed"
        )
    return None


def refuse_other_labels(scales: Scales, number: int) -> None:
    """Replacing a model's arguments leaves the labels that only the loss gets as they were."""
    if not scales.circumstances.forces_arguments:
        return
    first = first_gradient(scales, number)
    if first is None or first.excess > 1 or scales.circumstances.has_own_divisor:
        raise CannotLineUp(
            f"in step {number} the two runs' models got the same inputs and gave the same outputs, but their "
            "losses may have other labels, which come from no DataLoader and no generator of torch. Give a "
            "--reference that reads the same samples"
        )


def refuse_fixed_divisor(scales: Scales, sides: Sides, factor: float | None) -> None:
    """A loss that is divided by a constant grows with the batch that the follower was given."""
    growth = scales.circumstances.growth
    due = 1 / growth if sides.test_leads else growth
    if (
        factor
        and growth != 1
        and math.isclose(factor, due, rel_tol=0.02)
        and scales.circumstances.has_fixed_divisor()
    ):
        raise CannotLineUp(
            f"the batch of one run had to be made {growth:g} times as large, and the script does not "
            "divide its loss by the size that a batch really has. Give a --reference with that batch size"
        )
