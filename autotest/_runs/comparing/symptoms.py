"""What a difference looks like, in words."""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from autotest._core.findings import name_ranks
from autotest._runs.comparing import samples
from autotest._runs.comparing.activations import OutputGradientRow
from autotest._runs.comparing.measures import Measure
from autotest._runs.comparing.rows import Row
from autotest._runs.comparing.sides import Sides
from autotest._runs.comparing.weights import GRADIENT, WeightRow
from autotest._runs.steps import Step

_NEAR = 0.02  # a factor equals a count if it is within that share of it


def factor_of(rows: Sequence[Row]) -> float | None:
    """The number that the reference's tensors must be multiplied by to give these, if there is one."""
    total = sum((row.measure for row in rows), Measure())
    factor = total.factor
    if not math.isfinite(total.dd) or not total.ee or abs(factor) < 1e-6:
        return None
    for row in rows:
        if row.measure.times(1 / factor).error > max(
            row.allowed or row.floor, 1e-3 * row.measure.error / abs(factor)
        ):
            return None
    allowed = math.hypot(*(row.allowed or row.floor for row in rows)) / total.size
    whole = round(factor) if abs(factor) >= 1 else 1 / round(1 / factor)
    return (
        float(whole)
        if whole != 1 and abs(factor / whole - 1) <= min(max(allowed, 1e-5), _NEAR)
        else float(f"{factor:.6g}")
    )


def accumulation(step: Step) -> int:
    return max(len(own.losses) for own in step.ranks.values()) or 1


def _counts(step: Step) -> dict[str, int]:
    world, parts, accumulated = len(step.ranks), len(samples.data_ranks(step)) or 1, accumulation(step)
    return {
        "the number of ranks": world,
        "the number of accumulation steps": accumulated,
        "the number of ranks times that of accumulation steps": world * accumulated,
        "the number of data-parallel ranks": parts,
        "the number of ranks that share a sample": world // parts,
        "the number of data-parallel ranks times that of accumulation steps": parts * accumulated,
    }


def factor_text(factor: float, sides: Sides) -> str:
    """What differs between the runs explains a factor best, and one count better than a product."""
    actual, expected = _counts(sides.test), _counts(sides.reference)
    ratios = {
        name if expected[name] == 1 else f"{name}, {count}, over the reference's {expected[name]}": count
        / expected[name]
        for name, count in actual.items()
    }
    text = f"it is {factor:.6g} times the reference's"
    for counts, most in ((ratios, 2), (ratios, None), (actual, 2), (actual, None)):
        meanings = [
            meaning
            for name, count in list(counts.items())[:most]
            for meaning, number in ((name, count), (f"one over {name}", 1 / count))
            if count != 1 and abs(factor / number - 1) < _NEAR
        ]
        if meanings:
            return f"{text}, which is {' or '.join(meanings if most else meanings[:1])}"
    return text


def missing_reduction(sides: Sides, row: WeightRow) -> str:
    """Whether the ranks' gradients add up to the right one, or all ranks have what one had after backward."""
    pairs = row.pairs
    piece, source = pairs[0].held.piece, pairs[0].source
    theirs = source.versions(sides.leader, GRADIENT, piece)
    ours = {
        seen.digest: seen.file
        for pair in pairs
        if (seen := pair.held.gradient)
        and seen.file
        and (pair.held.piece.box, pair.held.piece.span) == (piece.box, piece.span)
    }
    loads: list[Callable[[], torch.Tensor]] = [
        functools.partial(sides.store.get, file) for file in ours.values()
    ]
    terms, due = sides.ordered([version.load for version in theirs], loads)
    if len(terms) > 1 and due:
        total, expected = sum(load().double().flatten() for load in terms), due[0]()
        for name, divisor in (("sum", 1), ("mean", len(terms))):
            if Measure.between(total / divisor, expected).error <= 2 * (row.allowed or 0):  # type: ignore[arg-type]
                return (
                    f"each rank has its own term alone: the terms' {name} is the reference's, so an "
                    "all-reduce is missing"
                )
        return (
            "the ranks have different gradients, as when each has only its own term and an all-reduce "
            "is missing"
        )
    helds = sides.ordered(source.helds(sides.leader, GRADIENT), [(pair.rank, pair.held) for pair in pairs])[0]
    kept = [
        rank
        for rank, held in helds
        if held.gradient
        and held.backward_norm
        and math.isclose(held.backward_norm, held.unclipped_norm or held.gradient.norm or 0, rel_tol=1e-6)
    ]
    if len(kept) == 1 and len(helds) > 1 and not (helds[0][1].piece.box or helds[0][1].piece.span):
        return (
            f"all ranks have the term of {name_ranks(kept)} alone, as after a broadcast in the place of "
            "an all-reduce"
        )
    return ""


def is_weighted_unequally(row: OutputGradientRow) -> bool:
    """Of the gradient that the loss hands to the model."""
    factors = [factor for _, factor, _ in row.weighting.by_call]
    tolerance = max(row.allowed or 0, 2 * row.floor) / (row.measure.size or 1)
    return max(factors) - min(factors) > tolerance * abs(row.weighting.overall)


def weighting_text(row: OutputGradientRow) -> str:
    weighting = row.weighting
    parts = {
        (output.rank, output.call.number): (factor / weighting.overall, count)
        for output, factor, count in weighting.by_call
    }
    shown = list(parts.values())[:8]
    weights = ", ".join(f"{weight:.3g}" for weight, _ in shown)
    by_rank = {(rank, round(weight, 2)) for (rank, _), (weight, _) in parts.items()}
    who = "ranks" if len(by_rank) == len({rank for rank, _ in by_rank}) else "micro-batches"
    text = f"against the reference, the loss weights the samples of its micro-batches by {weights}"
    totals = [sum(count for (other, _), (_, count) in parts.items() if other == rank) for rank, _ in parts]
    for counts in ([count for _, count in parts.values()], totals):
        products = [weight * count for (weight, _), count in zip(parts.values(), counts, strict=True)]
        if len(set(counts)) > 1 and max(products) - min(products) < 0.05 * max(products):
            return (
                f"{text}\nit is a mean of means: the {who} have unequal numbers of tokens or samples. "
                "Divide each sum by the number in the whole batch"
            )
    if len({count for _, count in parts.values()}) == 1:
        return f"{text}\nthe {who} scale their losses unequally, as a mean of means with weights does"
    return (
        f"{text}\nthat is how a mean of means looks, where the {who} have unequal numbers of tokens or "
        "samples"
    )
