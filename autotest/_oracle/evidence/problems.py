"""What went wrong in one step, in words: from wrong elements, or from the errors that the ranks met."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from autotest._core.findings import KINDS, name_ranks
from autotest._oracle.evidence.kinds import NO_EVIDENCE, Evidence, PoorCorrelation, WrongTensor
from autotest._oracle.evidence.trace import Event
from autotest._oracle.tensors.closeness import distance, in_blocks
from autotest._oracle.tensors.difference import Difference
from autotest._oracle.tensors.results import is_number_key
from autotest._program.edges import Key


@dataclass
class Problem:
    """A finding, before it gets its op and inputs. `kind` may also be "unsupported"."""

    kind: str
    ranks: list[int]
    message: str
    cause: str = ""
    blame: int | None = None
    evidence: Evidence = NO_EVIDENCE
    diff: Difference | None = None  # the wrong elements, for a picture
    label: str = ""  # what the message calls the wrong tensor


def problem_in(events: Mapping[int, list[Event]], ranks: Sequence[int]) -> Problem | None:
    """`events` has those of one step for each of the placement's `ranks`."""
    stops = {
        rank: event
        for rank in ranks
        for event in events[rank][::-1]
        if event.kind in ("raised", "refused", "blocked")
    }
    if stops:
        return _stopped(stops, ranks)
    noted = [(rank, event) for rank in events for event in events[rank] if event.kind in KINDS]
    if not noted:
        return None
    first = noted[0][1]
    where = first.ranks or sorted({rank for rank, event in noted if event.kind == first.kind})
    return Problem(first.kind, where, first.message, first.cause, first.blame, first.evidence)


def _stopped(stops: dict[int, Event], ranks: Sequence[int]) -> Problem:
    raisers = [rank for rank, event in stops.items() if event.kind != "blocked"]
    if len(raisers) == len(ranks):
        event = next((event for event in stops.values() if event.kind == "raised"), stops[ranks[0]])
        if event.kind == "refused":
            return Problem("unsupported", raisers, event.message.partition("\n")[0][:200], blame=event.blame)
        return Problem("error", raisers, f"the target raised {event.message}", event.cause, event.blame)
    # Ranks that have no part in the refused collectives have no vote on who is wrong.
    involved = {rank for event in stops.values() for rank in event.ranks or ranks}
    doings: dict[str, list[int]] = {}
    for rank in sorted(involved):
        stop = stops.get(rank)
        doing = (
            "went on"
            if stop is None
            else stop.message
            if stop.kind == "blocked"
            else f"raised {stop.message}"
        )
        doings.setdefault(doing, []).append(rank)
    groups = sorted(doings.values(), key=len)
    has_majority = len(groups) > 1 and len(groups[-1]) > len(groups[-2])
    blamed = raisers or sorted(rank for group in (groups[:-1] if has_majority else groups) for rank in group)
    lines = [f"{name_ranks(group)} {doing}" for doing, group in doings.items()]
    headline = "only some ranks raised" if raisers else "the ranks did not enter the same collective"
    event = stops[raisers[0]] if raisers else next(iter(stops.values()))
    message = "\n".join([headline, *sorted(lines, key=lambda line: "\n" in line)])
    return Problem("desync", blamed, message, event.cause, event.blame)


def worst_element(diff: Difference) -> tuple[int, ...]:
    gaps = in_blocks(distance, diff.actual.value, diff.expected).masked_fill_(~diff.wrong, -1)
    return tuple(map(int, np.unravel_index(int(gaps.argmax()), gaps.shape)))


def wrong_elements(kind: str, label: str, key: Key, diff: Difference) -> Problem:
    actual, expected, allowance = diff.actual, diff.expected, diff.allowance
    at = worst_element(diff)
    gap = distance(actual.value[at], expected[at]).item()
    message = (
        f"{label} is wrong in {int(diff.wrong.sum())} of {diff.wrong.numel()} elements, in layout "
        f"{list(actual.layout.sbp)}\nworst at index {at}: expected {show(expected[at])}, actual "
        f"{show(actual.value[at])} (allowed difference {allowance[at].item():.2g})"
    )
    # A script has one tolerance for all elements. It should pass any rounding, and fail the worst element.
    atol = min(max(allowance.max().item(), 2 * diff.spread), (allowance[at].item() + gap) / 2)
    return Problem(
        kind,
        actual.holders(diff.wrong),
        message,
        evidence=WrongTensor(key=key, atol=atol, is_tensor=not is_number_key(key)),
        diff=diff,
        label=label,
    )


def poor_correlation(problem: Problem, found: float, least: float, key: Key | None) -> Problem:
    """`problem` is what the automatic allowance finds."""
    message = f"expected a correlation of pcc={least} or more, actual {found:.7g}"
    message += f"\nbeyond rounding, {problem.message}"
    old = problem.evidence if isinstance(problem.evidence, WrongTensor) else WrongTensor()
    evidence = PoorCorrelation(key=key, least=least, numpy=old.numpy, lost_graph=old.lost_graph)
    return replace(problem, message=message, evidence=evidence)


def show(element: torch.Tensor) -> str:
    """The element as text, with as many digits as tell it from its neighbours in its dtype."""
    return str((element.float() if element.dtype is torch.bfloat16 else element).resolve_conj().numpy())
