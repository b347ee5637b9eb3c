"""Go through two paired runs in the order of cause and effect."""

import math
from collections.abc import Iterator

import torch

from autotest._recording.script.events import Call
from autotest._runs.comparing import activations, symptoms
from autotest._runs.comparing import differences as kinds
from autotest._runs.comparing.inference import CallRow
from autotest._runs.comparing.measures import Measure
from autotest._runs.comparing.origins import first_wrong_output, output_sighting
from autotest._runs.comparing.passes import PassJudge
from autotest._runs.comparing.refusals import refuse_if_unaligned
from autotest._runs.comparing.rows import What
from autotest._runs.comparing.scales import CannotLineUp, Scales
from autotest._runs.comparing.sides import Sides
from autotest._runs.comparing.stepping import StepJudge
from autotest._runs.comparing.terms import keys_with_terms
from autotest._runs.comparing.weights import WeightRow
from autotest._runs.comparing.wholes import Aspect
from autotest._runs.sightings import Sighting, Stage, also, named, sighting, some
from autotest._runs.steps import RankStep


def sightings(scales: Scales, steps: int) -> Iterator[Sighting]:
    """The caller stops at the first that is not known. Raises `CannotLineUp`."""
    excused: set[str] = set()
    for number in range(1, steps + 1):
        sides = scales.sides(number)
        _check_matching(scales, sides)
        yield from _at_start(scales, sides)
        if not sides.leader.has_stepped:
            yield from _calls(scales, sides)
            return
        if not any(row.measure.ee or row.measure.dd for row in scales.rows(number, kinds.GRADIENT)):
            scales.blank_steps.append(number)
        if keys := keys_with_terms(sides.test):
            scales.notes.append(
                f"the optimizer reduces the gradients of {some(keys)} itself, so whether it takes their sum "
                "or their mean shows only in its state and its update"
            )
        yield from PassJudge(scales, number).sightings()
        yield from StepJudge(scales, number, excused).sightings()
        yield from _buffers(scales, sides, kinds.LATE_BUFFER, f"after step {number}", Stage.UPDATE)


def _check_matching(scales: Scales, sides: Sides) -> None:
    """Each weight that either run trains must have been found in the other."""
    pairing, number = sides.pairing, sides.number
    matchers = {rank: pairing.matcher(number, rank, own.start) for rank, own in sides.follower.ranks.items()}
    found = {
        place
        for matcher in matchers.values()
        for source in matcher.sources.values()
        for unit in source.units
        for place in unit.places
    }
    ours = {
        key: any(held.gradient for held in filter(None, [sides.follower.ranks[rank].before.get(key)]))
        for rank, matcher in matchers.items()
        for key in matcher.unmatched
    }
    theirs = {
        unit.piece.key: any(
            held.gradient for _, held in unit.helds(sides.leader, Aspect("before", "gradient"))
        )
        for unit in pairing.units(number)
        if found.isdisjoint(unit.places) and unit.first.number <= number and not unit.piece.is_idle
    }
    for whose, keys in zip(("the run under test", "the reference"), sides.ordered(theirs, ours), strict=True):
        if trained := [key for key, is_trained in keys.items() if is_trained]:
            raise CannotLineUp(
                f"{whose} trains {some(trained)}, and the other run has no weight that fits by its "
                "values, its name or its shape"
            )
        if keys:
            scales.notes.append(f"only {whose} has {some(list(keys))}")


def _at_start(scales: Scales, sides: Sides) -> Iterator[Sighting]:
    """A resume must bring back what the other run has by itself.

    At the very start only buffers must agree.
    """
    number = sides.number
    if number == sides.pairing.leader.resumes_at:
        when = f"at the start of step {number}"
        if wrong := scales.wrong(number, kinds.WEIGHT):
            head = f"{when}, {named(wrong[0].name)} is the first to diverge: {wrong[0].figures}"
            lost = "the resume has lost this weight: it is not as any step before the stop left it"
            yield sighting(
                number,
                Stage.WEIGHTS,
                "value",
                wrong[0].name,
                wrong[0].ranks,
                head,
                lost,
                also([row.name for row in wrong]),
            )
        yield from _buffers(
            scales, sides, kinds.BUFFER, when, Stage.WEIGHTS, "the resume has lost this buffer"
        )
    elif number == 1:
        yield from _buffers(scales, sides, kinds.BUFFER, "before the first step", Stage.WEIGHTS)


def _why_it_may_differ(sides: Sides, row: WeightRow, phase: str) -> str:
    pairs = row.pairs
    piece, aspect = pairs[0].held.piece, Aspect(phase, "weight")
    seen, versions = pairs[0].held.weight, pairs[0].source.versions(sides.leader, aspect, piece)
    if seen is None or not seen.file:
        return ""
    is_one_layout = len(sides.leader.ranks) == len(sides.follower.ranks)
    if row.what == kinds.BUFFER and sides.number == 1:
        if piece.key in sides.follower.ranks[pairs[0].rank].early:
            return "a call ahead of the step has changed it, so it is compared after the step"
        is_drawn = seen.variety == 2 and all(
            not version.seen or version.seen.variety == 2 for version in versions
        )
        if is_drawn and not sides.pairing.had_same_weights and math.isfinite(row.measure.dd):
            return "it may be drawn at random, as the weights are, and was taken over"
        return (
            "it may be the rank's own number"
            if not seen.shape and seen.norm is None and not is_one_layout
            else ""
        )
    if (
        not seen.shape
        and seen.norm is None
        and symptoms.accumulation(sides.leader) != symptoms.accumulation(sides.follower)
    ):
        return "it counts calls, of which the runs make other numbers"
    if phase == "end" and len(versions) == 1 and not is_one_layout:
        in_order = (
            tensor.flatten().sort().values for tensor in (versions[0].load(), sides.store.get(seen.file))
        )
        if Measure.between(*in_order).error <= (row.allowed or row.floor):
            return "it has the same numbers in another order, as a queue of all ranks' samples does"
    if len(versions) > 1 and not is_one_layout:
        total = torch.stack([version.load().double() * len(version.ranks) for version in versions]).sum(0)
        own = sides.store.get(seen.file)
        ranks = sum(len(version.ranks) for version in versions)
        if any(
            Measure.between(total / divisor, own).error <= (row.allowed or row.floor)
            for divisor in (1, ranks)
        ):
            return "each rank has its own term of the reference's"
    return ""


def _buffers(
    scales: Scales, sides: Sides, what: What[WeightRow], when: str, stage: Stage, *more: str
) -> Iterator[Sighting]:
    wrong = []
    for row in scales.wrong(sides.number, what):
        row.note = _why_it_may_differ(sides, row, "start" if what == kinds.BUFFER else "end")
        if row.note:
            scales.notes.append(f"the buffer {named(row.name)} differs, but {row.note}")
        else:
            wrong.append(row)
    for row in wrong[:1]:
        factor = symptoms.factor_of([row])
        lines = [f"{when}, the buffer {named(row.name)} is the first to diverge: {row.figures}", *more]
        lines += [symptoms.factor_text(factor, sides) if factor else "", also([row.name for row in wrong])]
        yield sighting(sides.number, stage, "value", row.name, row.ranks, *lines, factor=factor)


def _calls(scales: Scales, sides: Sides) -> Iterator[Sighting]:
    """Of a script without an optimizer."""
    rows = scales.rows(1, kinds.CALL_OUTPUT)
    compared = {call for row in rows for call in row.calls[0]}
    recorded = [
        call
        for own in sides.test.ranks.values()
        for call in own.calls
        if any(v.seen and v.seen.file for v in call.layers[-1].outputs)
    ]
    for row in scales.wrong(1, kinds.CALL_OUTPUT):
        found = refuse_if_unaligned(scales, sides, is_forward=True) or _located(scales, sides, row)
        found.finding.optimizer_step = None
        yield found
    missed = {call.number for call in recorded if id(call) not in compared} - {
        call.number for call in recorded if id(call) in compared
    }
    if missed or not rows:
        which = f"the outputs of {len(missed)} call(s)" if missed else "no output of a model"
        raise CannotLineUp(
            f"{which} could {'not ' if missed else ''}be matched with one of the other run, by its "
            "inputs and its shape"
        )


def _located(scales: Scales, sides: Sides, row: CallRow) -> Sighting:
    """The modules inside have no noise of their own here, so the whole call's stands for theirs."""
    in_test, in_reference = row.calls

    def ours(_: int, own: RankStep) -> list[Call]:
        return [call for call in own.calls if id(call) in in_test]

    def theirs(_: int, own: RankStep) -> list[Call]:
        """Several calls of the run may also have samples that the reference has in other calls."""
        return [call for call in own.calls if id(call) in in_reference or len(in_test) > 1]

    inner = activations.output_rows(sides, kinds.OUTPUT, False, False, (ours, theirs))
    for other in inner:
        other.allowed = max(other.floor, other.measure.size * (row.allowed or 0) / (row.measure.size or 1))
    scales.shown[1, kinds.OUTPUT] = inner
    origin = first_wrong_output(inner) or row
    origin.ranks = row.ranks
    return output_sighting(sides, origin, f"in call {row.number} of the model")
