"""Judge one backward pass. The gradients of the weights and the inputs decide; the others place the fault."""

import math
from collections.abc import Iterator, Mapping, Sequence

from autotest._compare import origins
from autotest._compare.activations import Activations, Demand
from autotest._compare.divergence import Divergence, divergence, not_compared
from autotest._compare.pairing import StepPair
from autotest._compare.results import StepResults
from autotest._compare.rows import Row
from autotest._compare.symptoms import MissingReduction, scaled
from autotest._compare.weights import Weights
from autotest._core.findings import name_ranks
from autotest._recording.capture.names import in_any_layer
from autotest._recording.format import INPUTS, Driver, Flow, Phase, Status, TensorId

_PHASE = Phase.ACTIVATION_GRADIENT


class Backward:
    """The rows of one backward pass, and what they come to."""

    def __init__(
        self, pair: StepPair, activations: Activations, weights: Weights, results: StepResults
    ) -> None:
        self._pair, self._flow = pair, pair.expected.flow
        self._inner = sorted(self._inner_rows(activations), key=self._time)
        self._inputs = list(self._input_rows(activations))
        weights.axes = activations.axes
        self.early = weights.rows(pair, Phase.EARLY_GRADIENT)
        self._returned = list(results.returned())
        self._final = weights.rows(pair, Phase.GRADIENT)

    def _time(self, row: Row) -> float:
        return self._flow.node(row.tensor).time

    def _inner_rows(self, activations: Activations) -> Iterator[Row]:
        """They only serve to place a fault, so one that was not seen gets no row."""
        for key, calls in self._pair.due(_PHASE):
            seen = self._pair.seen(_PHASE, key)
            for tensor, expected in calls.items() if seen.pieces and not key[1].startswith(INPUTS) else ():
                yield activations.judge(_PHASE, tensor, seen, self._flow.calls[key], expected, Demand.INNER)

    def _input_rows(self, activations: Activations) -> Iterator[Row]:
        pair = self._pair
        for key, calls in pair.due(_PHASE):
            for tensor, expected in calls.items() if key[1].startswith(INPUTS) else ():
                seen = pair.seen(_PHASE, key)
                if seen.pieces or expected.size.peak:
                    row = activations.judge(_PHASE, tensor, seen, 1, expected, Demand.EXACT)
                    if row.status == Status.RIGHT and expected.size.peak:
                        self._check_input(row, activations.scale or 1.0)
                    yield row
        for key, seen in pair.unexpected(_PHASE).items():
            if key[1].startswith(INPUTS) and any(own[0].any() for own in seen.pieces.values()):
                yield pair.row(_PHASE, TensorId(*key), seen).fail(
                    "gradient", "only the parallel model has it"
                )

    def _check_input(self, row: Row, scale: float) -> None:
        """Unless a weight's gradient vouches for the factor, it has to be that of a mean or a sum."""
        pair = self._pair
        parts = math.prod(axis.size for axis in pair.mesh.batch_axes)
        is_explained = any(
            math.isclose(scale, due, rel_tol=max(row.allowed or 0, 1e-6)) for due in (1, parts)
        )
        if lacking := pair.ranks_lacking(pair.seen(_PHASE, row.tensor.key)):
            row.ranks = lacking
            row.fail("gradient", f"it is missing on {name_ranks(lacking)}")
        elif not (is_explained or pair.expected.trained or pair.run.driver == Driver.OWN):
            row.status, row.symptom = Status.WRONG, scaled(scale / parts, pair.mesh.axes)

    def _first_wrong(self) -> tuple[Row | None, Row | None]:
        """The wrong row that decides, and that of `before_step` if the fault began there."""
        wrong = origins.first_wrong_weight(self._final, self.early) or origins.first_wrong(self._inputs)
        if (returned := origins.first_wrong(self._returned)) is None:
            return wrong, None
        if wrong is None:  # clipping may have hidden from the gradients what their norm still shows
            unmended = [row for row in self.early if not isinstance(row.symptom, MissingReduction)]
            wrong = origins.first_wrong(unmended)
            return (wrong, None) if wrong else (returned, returned)
        return wrong, returned if wrong.phase == Phase.GRADIENT else None

    def conclude(self, outputs: Sequence[Row], lost: Mapping[str, str]) -> tuple[list[Row], list[Divergence]]:
        """The rows for the table, and the findings. `lost` says why a parameter was not found."""
        pair, (wrong, origin) = self._pair, self._first_wrong()
        if wrong and origin is None and origins.ends_in_doubt(outputs):
            origin = origins.origin_in_forward(outputs, wrong, self._flow)
        elif wrong and origin is None:
            origin = origins.origin_in_backward(self._inner, wrong, self._flow)
        further = list(_further(self._inner, self._final, self._flow)) if wrong and origin is wrong else []
        for row in self._inner:
            if origin is None or self._time(row) < self._time(origin):
                if row.status != Status.RIGHT and not wrong:
                    row.note = f"{row.note}\nit did no harm to the gradients of the weights".lstrip()
                row.status = {Status.PENDING: Status.RIGHT, Status.WRONG: Status.SUSPECT}.get(
                    row.status, row.status
                )
        for row in self._final:
            if row.status == Status.RIGHT and not row.shows_something and not row.missing:
                row.status = Status.BLANK
                row.note = f"it is {'zero' if row.is_finite else 'not finite'} on both sides"
        early = [row for row in self.early if row is wrong]
        if wrong and wrong.phase == Phase.GRADIENT and self.early and not origins.first_wrong(self.early):
            wrong.note += "\nall gradients were right until before_step changed them"
        rows = [*sorted([*self._inner, *early, *self._final, *self._inputs], key=self._time), *self._returned]
        if origin and wrong:
            others = [divergence(pair, *both, is_first=False) for both in further]
            return [*rows, origin, *(row for row, _ in further)], [divergence(pair, origin, wrong), *others]
        left = [row for row in self._final if row.missing or row.status == Status.UNCOMPARED]
        left = [row for row in left if not pair.layouts.leaves_out(row.name)]
        return rows, [not_compared(left, lost.get(left[0].name, left[0].note))] if left else []


def _further(activations: Sequence[Row], rows: Sequence[Row], flow: Flow) -> Iterator[tuple[Row, Row]]:
    """The origin and the row of each other kind of wrong weight. A wrong backward spoils all after it."""
    kinds: dict[str, Row] = {}
    for row in rows:
        if row.status == Status.WRONG:
            kinds.setdefault(in_any_layer(row.name), row)
    for row in list(kinds.values())[1:]:
        yield (origin := origins.origin_in_backward(activations, row, flow)), row
        if origin is not row:
            return
