"""What a following run was forced to do, and which draws could not be forced."""

from autotest._recording.script.events import ARGUMENTS, BATCHES, DRAWS, Batch
from autotest._runs.comparing.lining_up import draws_of
from autotest._runs.comparing.runner import Followed
from autotest._runs.comparing.samples import data_ranks
from autotest._runs.steps import Step


def _random_states(step: Step) -> list[str]:
    return [call.random_state for own in step.ranks.values() for call in own.calls if call.random_state]


def _first_site(step: Step) -> str:
    return next((draw.site for own in step.ranks.values() for draw in own.draws if draw.call is not None), "")


def unmatched_draws(followed: Followed, must_draw_alike: bool) -> dict[int, str]:
    """By step. A model that draws in one run alone simply differs, as when it is left in evaluation mode."""
    found = {}
    for theirs, ours in zip(followed.pairing.leader.steps, followed.steps, strict=False):
        if not (theirs.has_drawn and ours.has_drawn):
            continue
        has_other_states = _random_states(theirs) != _random_states(ours)
        is_unmatched = has_other_states or followed.guide.draws.unmatched.get(ours.number)
        if must_draw_alike and draws_of(theirs) != draws_of(ours):
            found[ours.number] = "the model draws other random numbers than the reference's"
        elif DRAWS in followed.plan.sources and is_unmatched:
            found[ours.number] = (
                "the runs differ, but their models' random numbers could not be matched"
                f"{f', as those drawn at {site}' if (site := _first_site(ours)) else ''}. Switch that noise "
                "off in both runs, or give the reference as many ranks"
            )
    return found


def has_unseen_data(followed: Followed) -> bool:
    """Whether the runs may have other samples that no module was seen to get."""
    leader, follower = followed.pairing.leader.steps[:1], followed.steps[:1]
    if all(data_ranks(step) for step in (*leader, *follower)):
        return False

    def sources(steps: list[Step]) -> set[object]:
        owns = [own for step in steps for own in step.ranks.values()]
        batches = [event for own in owns for event in own.loading if isinstance(event, Batch)]
        indices = {index for batch in batches for index in batch.indices or ()}
        return {*indices, *(draw.seen.digest for own in owns for draw in own.draws if draw.call is None)}

    return not sources(leader) or sources(leader) != sources(follower)


def _samples_text(followed: Followed) -> str:
    how = "through its loaders' indices"
    if ARGUMENTS in followed.plan.sources:
        how = "as its models' arguments"
    elif BATCHES in followed.plan.sources:
        how = "in the place of its own batches and random data"
    growth = followed.guide.shares.growth
    return how if growth == 1 else f"{how}, in batches {float(growth):g} times as large as its own"


def forced_sentences(followed: Followed, test_leads: bool) -> list[str]:
    names = "the reference", "the run under test"
    who, other = names if test_leads else reversed(names)
    pairing, forced = followed.pairing, followed.guide.forced
    leader = pairing.leader
    sentences = [
        (not pairing.had_same_weights, f"{who} started from the weights of {other}, not from its own"),
        (leader.trains, f"in each step, {who} went on from the weights, gradients and state of {other}"),
        ("samples" in forced, f"{who} got the samples of {other} {_samples_text(followed)}"),
        ("labels" in forced, f"the loss functions of {who} got the targets of {other}"),
        ("length" in forced, f"len() of its loaders gave {who} the number of batches that {other} has"),
        ("draws" in forced, f"{who} got the random numbers that {other} drew in forward, as for dropout"),
        (leader.resumes_at, f"by its weights, the --then command goes on with step {leader.resumes_at}"),
    ]
    return [sentence for holds, sentence in sentences if holds]
