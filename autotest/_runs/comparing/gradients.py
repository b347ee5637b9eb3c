"""Tell which gradients are wrong, also where clipping has hidden it."""

import math
import statistics

from autotest._runs.comparing import differences as kinds
from autotest._runs.comparing import symptoms
from autotest._runs.comparing.rows import What
from autotest._runs.comparing.scales import Scales
from autotest._runs.comparing.weights import ScaleRow, WeightRow, norm_error, rescalings

OTHER_CLIPPING = (
    "the gradients were right before clipping, so the clipping differs, as by a norm of one rank's part alone"
)


def _is_whole(ratio: float) -> bool:
    return round(ratio) >= 1 and abs(ratio / round(ratio) - 1) < 2e-5


class Gradients:
    """Those of one step."""

    def __init__(self, scales: Scales, number: int) -> None:
        self._scales, self._number, self._sides = scales, number, scales.sides(number)

    def _ratios(self, moment: str) -> list[tuple[float | None, float | None]]:
        rows = self._scales.rows(self._number, kinds.GRADIENT)
        return [rescalings(self._sides, row, moment) for row in rows if row.measure.ee]

    def are_final(self) -> bool:
        """Whether both runs' gradients were final after backward, apart from clipping."""
        pairs = zip(self._ratios(kinds.BACKWARD_NORM), self._ratios(kinds.UNCLIPPED_NORM), strict=True)
        moments = [entry for backward, unclipped in pairs for entry in zip(backward, unclipped, strict=True)]
        return bool(moments) and all(
            early and math.isclose(early, late or 1, rel_tol=1e-4) for early, late in moments
        )

    def _both(self, what: What[WeightRow], scale: What[ScaleRow], is_shown: bool = True) -> list[WeightRow]:
        """The wrong rows; or all of them, if only their common scale is wrong."""
        wrong = self._scales.wrong(self._number, what, is_shown)
        rows = self._scales.rows(self._number, what)
        if self._scales.wrong(self._number, scale, is_shown) and len(wrong) < len(rows):
            return rows if symptoms.factor_of(rows) else wrong or rows
        return wrong

    def wrong(self) -> tuple[list[WeightRow], str]:
        """Clipping hides a wrong scale, and spreads one wrong gradient to all. So those before it come first.

        A division by a whole number after a norm that was only logged is no clipping.
        """
        self._undo_rounded_norm()
        at_step, ratios = self._both(kinds.GRADIENT, kinds.SCALE), self._ratios(kinds.UNCLIPPED_NORM)
        clipped = [
            (one, two) for one, two in ratios if (one and not _is_whole(one)) or (two and not _is_whole(two))
        ]
        if not clipped or (
            not at_step and not any(one and two and not _is_whole(two) for one, two in clipped)
        ):
            return at_step, ""
        is_seen_in_both = any(one and two for one, two in clipped)
        early = self._both(kinds.UNCLIPPED, kinds.UNCLIPPED_SCALE, is_shown=is_seen_in_both)
        if not early:
            return at_step, OTHER_CLIPPING if at_step else ""
        if is_seen_in_both or len(early) < len(at_step) or symptoms.factor_of(early):
            return early, "" if at_step else "clipping hides that from the optimizer in this step"
        return at_step, ""

    def _undo_rounded_norm(self) -> None:
        """A norm over shards rounds otherwise than one over wholes, and clipping passes that on."""
        ratios = [
            one / two for one, two in self._ratios(kinds.UNCLIPPED_NORM) if one and two and not _is_whole(two)
        ]
        ratio, rows = statistics.median(ratios or [1.0]), self._scales.rows(self._number, kinds.GRADIENT)
        gap = abs(ratio - 1)
        if self._sides.floor / 4 < gap < 0.02 and gap <= 2 * norm_error(self._sides, rows):
            self._scales.rows(self._number, kinds.UNCLIPPED)  # which are made from these as they are now
            for row in rows:
                row.measure = row.measure.times(ratio)
