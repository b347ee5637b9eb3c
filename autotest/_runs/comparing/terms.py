"""An optimizer that reduces the gradients itself gets each rank's own term, and may shard its state."""

import torch

from autotest._recording.script.events import Held
from autotest._recording.script.store import Store
from autotest._runs.comparing.measures import Measure
from autotest._runs.comparing.wholes import Aspect, Source, Version
from autotest._runs.steps import Step


def keys_with_terms(step: Step) -> list[str]:
    digests: dict[tuple[str, object], set[str]] = {}
    for own in step.ranks.values():
        for key, held in own.before.items():
            if held.gradient and own.may_reduce_later(key):
                digests.setdefault((key, (held.piece.box, held.piece.span)), set()).add(held.gradient.digest)
    return list(dict.fromkeys(key for (key, _), own in digests.items() if len(own) > 1))


def versions_for(
    held: Held, rank: int, source: Source, step: Step, aspect: Aspect, store: Store
) -> list[Version]:
    """What the leader has for one rank of the follower.

    Of terms that is their sum, their mean or that rank's own, whichever is nearest. A wrong choice of the
    optimizer's then shows in its state and its update.
    """
    versions, seen = source.versions(step, aspect, aspect.piece(held)), aspect.seen(held)
    if aspect.what == "weight" or len(versions) < 2 or not (seen and seen.file):
        return versions
    if not all(step.ranks[own].may_reduce_later(one.piece.key) for own, one in source.helds(step, aspect)):
        return versions
    of_rank = [version for version in versions if rank in version.ranks]
    if aspect.what != "gradient":
        return of_rank or versions
    own, ranks = store.get(seen.file), sorted(one for version in versions for one in version.ranks)
    total = sum((version.load().double() * len(version.ranks) for version in versions), torch.zeros(()))
    options = [
        *of_rank,
        Version(ranks, lambda: total.to(own.dtype)),
        Version(ranks, lambda: (total / len(ranks)).to(own.dtype)),
    ]
    return [min(options, key=lambda version: Measure.between(version.load(), own).dd)]
