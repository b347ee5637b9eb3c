"""Tell whether two runs had the same samples in a step, however they were dealt out, batched and padded."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import torch

from autotest._recording.script.store import Store
from autotest._runs.comparing.batches import Tensors, has_same_elements, loaded
from autotest._runs.comparing.samples import (
    Pool,
    Sample,
    calls_with_data,
    data_ranks,
    layer_with_data,
    names_with_data,
    precision_of,
    samples_of,
)
from autotest._runs.steps import Step, digests_in

_LOOKED_AT = 16  # samples that the other run does not have
_FEWEST_TO_FIT, _LEFT_OVER = 4, 0.1  # samples for a line through them, and the share that it may not explain


@dataclass
class Overlap:
    """How the samples of one step of two runs relate."""

    leader: int  # how many each run had
    follower: int
    only_leader: int  # and how many of those the other run never had
    only_follower: int
    is_same: bool
    is_exact: bool = False  # row for row, with the same padding
    is_altered: bool = False  # each sample is there, but with other numbers
    is_rescaled: bool = False  # by a shift and a factor that all of a rank's samples share
    has_same_batches: bool = False  # as many, of the same sizes
    filled: Fraction = Fraction(1)  # the share of the follower's batches that have only the leader's samples


def _shared_once(step: Step, samples: list[Sample]) -> list[Sample]:
    """Beside its own part, each rank may have the same input, such as the prompts of all classes."""
    ranks = data_ranks(step)
    digests = {
        (rank, call.number): digests_in(call)
        for rank in ranks
        for call in calls_with_data(step, step.ranks[rank])
    }
    holders = Counter(data for _, data in {(rank, data) for (rank, _), data in digests.items()})
    return [
        one for one in samples if one.rank == ranks[0] or holders[digests[one.rank, one.call]] < len(ranks)
    ]


def _batches(step: Step, store: Store, names: set[str]) -> list[Tensors]:
    """All data of each call, also what has no row for each sample."""
    calls = (call for rank in data_ranks(step) for call in calls_with_data(step, step.ranks[rank]))
    layers = filter(None, (layer_with_data(call, names) for call in calls))
    return [loaded(layer.inputs, store) for layer in layers]


def _is_rescaled(pairs: Sequence[tuple[Sample, Sample]]) -> bool:
    """Whether one shift and one factor for each feature lead from a rank's samples to the other run's."""
    by_ranks = defaultdict(list)
    for pair in pairs:
        rows = [next((own for own in one.fields.values() if own.is_floating_point()), None) for one in pair]
        if rows[0] is not None and rows[1] is not None:
            by_ranks[pair[0].rank, pair[1].rank, rows[0].shape].append(
                torch.stack([rows[0], rows[1]]).double()
            )
    verdicts = []
    for own in (own for own in by_ranks.values() if len(own) >= _FEWEST_TO_FIT):
        ours, theirs = torch.stack(own, 1)
        centred, gaps = ours - ours.mean(0), theirs - ours
        slopes = ((centred * gaps).sum(0) / centred.square().sum(0)).nan_to_num(0)
        verdicts.append(bool((gaps - gaps.mean(0) - slopes * centred).norm() < _LEFT_OVER * gaps.norm()))
    return bool(verdicts) and all(verdicts)


def overlap(leader: Step, follower: Step, store: Store) -> Overlap:
    names = names_with_data(leader) & names_with_data(follower)
    theirs, ours = samples_of(leader, store, names), samples_of(follower, store, names)
    if len(theirs) != len(ours):
        theirs, ours = _shared_once(leader, theirs), _shared_once(follower, ours)
    pool, used, known, strangers = Pool(theirs, precision_of(leader)), set[Sample](), set[Sample](), []
    for sample in ours:
        known.update(equal := pool.equal_to(sample))
        used.update([one for one in equal if one not in used][:1])
        strangers += [] if equal else [sample]
        if len(strangers) > 64 and not known:
            strangers = ours
            break
    is_same = len(used) == len(theirs) == len(ours)
    found = Overlap(
        len(theirs),
        len(ours),
        len(theirs) - len(known),
        len(strangers),
        is_same,
        is_same and not pool.was_padded,
    )
    found.has_same_batches = Counter(one.rows for one in theirs) == Counter(one.rows for one in ours)
    if not is_same:
        found.is_same = not (theirs and ours) or has_same_elements(
            *(_batches(step, store, names) for step in (leader, follower))
        )
        batches, strange = ({(one.rank, one.call) for one in samples} for samples in (ours, strangers))
        found.filled = Fraction(len(batches - strange), len(batches) or 1)
        looked_at = strangers[:_LOOKED_AT] if len(theirs) == len(ours) > 1 else []
        pairs = [(one, other) for one in looked_at for other in pool.near(one)]
        found.is_altered = 0 < len(pairs) == len(looked_at)
        found.is_rescaled = 2 * len(pairs) > len(looked_at) and _is_rescaled(pairs)
    return found
