"""The loss and the gradient's norm by step and rank, in a bounded number of points."""

import math

from autotest._runs.steps import Step
from autotest._runs.verdict import Curves

_MOST_POINTS = 1000  # of a curve


def add_points(curves: Curves, step: Step) -> None:
    """Beyond the limit every other point goes, but the last and the first that is not finite stay."""
    for rank, own in step.ranks.items():
        norms = [held.gradient.norm or 0 for held in own.before.values() if held.gradient]
        values = {
            "loss": sum(own.losses) if own.losses else None,
            "gradient_norm": math.hypot(*norms) if norms else None,
        }
        for name, value in values.items():
            if value is None:
                continue
            points = curves.setdefault(name, {}).setdefault(rank, [])
            while points and points[-1][0] >= step.number:  # a resumed run repeats it
                points.pop()
            stride = 1 << (step.number // _MOST_POINTS).bit_length()
            if len(points) > 1 and (points[-1][0] - 1) % stride and not _is_turn(points, len(points) - 1):
                points.pop()
            points.append((step.number, float(f"{value:.6g}") if math.isfinite(value) else None))
            if len(points) > _MOST_POINTS + 1:
                last = len(points) - 1
                points[:] = [
                    point
                    for at, point in enumerate(points)
                    if not (point[0] - 1) % stride or at == last or _is_turn(points, at)
                ]


def _is_turn(points: list[tuple[int, float | None]], at: int) -> bool:
    return points[at][1] is None and all(value is not None for _, value in points[:at])
