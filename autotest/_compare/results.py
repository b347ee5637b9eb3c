"""Judge what the user gets to see: the model's outputs, and what it leaves in arguments and attributes.

Unlike an inner activation, each of these must be there on both sides, and must match as it is.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

import torch

from autotest._compare.activations import Activations, Demand
from autotest._compare.pairing import StepPair
from autotest._compare.rows import LEFT_OUT, Row
from autotest._compare.thresholds import Expected
from autotest._core.findings import name_ranks
from autotest._program.replay import is_inexact
from autotest._recording.format import (
    Driver,
    Key,
    Observation,
    Phase,
    Size,
    Status,
    TensorId,
    is_absent,
)

Calls = dict[TensorId, Expected]


def _is_accepted(rows: list[Row]) -> bool:
    return all(row.status in (Status.RIGHT, Status.PENDING) or row.note == LEFT_OUT for row in rows)


def _over_all_calls(calls: Calls) -> Expected | None:
    """What one call on all the micro-batches would have given."""
    parts = list(calls.values())
    values = [part.value for part in parts]
    if len({value.shape[1:] for value in values}) > 1 or len({value.ndim for value in values}) > 1:
        return None
    if values[0].ndim:
        value = torch.cat(values)
    else:
        value = torch.stack(values).mean() if values[0].is_floating_point() else torch.stack(values).sum()

    def joined(sizes: list[Size]) -> Size:
        return Size(math.hypot(*(size.norm for size in sizes)), max(size.peak for size in sizes))

    own, perturbed = joined([part.noise.own for part in parts]), joined([p.noise.perturbed for p in parts])
    return Expected(value, replace(parts[0].noise, own=own, perturbed=perturbed))


class StepResults:
    """Those of one step."""

    def __init__(self, pair: StepPair, activations: Activations) -> None:
        self._pair, self._activations = pair, activations
        self._demand = Demand.ANY_ORDER if pair.run.driver == Driver.OWN else Demand.EXACT

    @property
    def _has_same_call(self) -> bool:
        """Whether both sides have called the whole model, and with the same kinds of arguments."""
        pair = self._pair
        if pair.actual.arguments is None:
            return False
        return pair.run.driver != Driver.OWN or pair.actual.arguments == pair.expected.arguments

    @property
    def _has_same_outputs(self) -> bool:
        """A stage of a pipeline, or another call in a `parallel_step`, need not return the same parts."""
        pair = self._pair
        if pair.run.driver == Driver.SHARED and any(
            not name for name, _ in pair.actual.tensors[Phase.OUTPUT]
        ):
            return True
        return pair.run.driver == Driver.OURS or self._has_same_call

    def _judge(self, phase: Phase, calls: Calls, seen: Observation, demand: Demand) -> list[Row]:
        """Call by call. Where a step cuts each rank's rows again, only all calls together match."""
        pair, count = self._pair, max(tensor.call for tensor in calls) + 1
        rows = [self._judge_one(phase, tensor, seen, count, due, demand) for tensor, due in calls.items()]
        may_cut_otherwise = pair.mesh.batch_axes or pair.run.driver == Driver.OWN
        if _is_accepted(rows) or count == 1 or not may_cut_otherwise:
            return rows
        if (whole := _over_all_calls(calls)) is None:
            return rows
        row = self._judge_one(phase, next(iter(calls)), seen, 1, whole, demand)
        row.assembled = None
        return [row] if _is_accepted([row]) else rows

    def _judge_one(
        self,
        phase: Phase,
        tensor: TensorId,
        seen: Observation,
        count: int,
        expected: Expected,
        demand: Demand,
    ) -> Row:
        pair, pieces = self._pair, [piece for own in seen.pieces.values() for piece in own]
        if sibling := self._measured_by(phase, tensor, seen, expected):
            row = pair.row(phase, tensor, seen)
            row.status, row.note, row.error = Status.RIGHT, f"it is a size of {sibling} on each rank", 0.0
            return row
        row = self._activations.judge(phase, tensor, seen, count, expected, demand)
        if row.status == Status.WRONG and pieces and all(map(is_absent, pieces)):
            row.fail("shape", "only the plain model has it")
        elif row.status == Status.WRONG and pieces and is_absent(expected.value):
            row.fail("shape", "only the parallel model has it")
        elif row.status == Status.RIGHT and not tensor.name and (lacking := pair.ranks_lacking(seen)):
            row.ranks = lacking
            row.fail("replica", f"it is missing on {name_ranks(lacking)}")
        return row

    def _measured_by(self, phase: Phase, tensor: TensorId, seen: Observation, expected: Expected) -> str:
        """The tensor in the same object whose local size this number is, as a cache's number of heads is."""
        owner, dot, _ = tensor.path.rpartition(".")

        def at_call(own: list[torch.Tensor], otherwise: int = -1) -> torch.Tensor:
            is_by_call = self._pair.expected.generates and phase != Phase.ATTRIBUTE and tensor.call < len(own)
            return own[tensor.call if is_by_call else otherwise]

        numbers = {rank: at_call(own) for rank, own in seen.pieces.items()}
        if not dot or any(n.ndim or n.dtype != torch.int64 for n in (expected.value, *numbers.values())):
            return ""
        if all(number == expected.value for number in numbers.values()):
            return ""
        for key, due in self._pair.expected.tensors.get(phase, {}).items():
            shards = self._pair.seen(phase, key).pieces
            if key[0] != tensor.name or key[1].rpartition(".")[0] != owner or shards.keys() != numbers.keys():
                continue
            for dim, size in enumerate(at_call(due.pieces[0], 0).shape):
                sizes = {rank: at_call(own).shape[dim : dim + 1] for rank, own in shards.items()}
                if size == int(expected.value) and sizes == {rank: (int(n),) for rank, n in numbers.items()}:
                    return key[1]
        return ""

    def _only_parallel(self, phase: Phase, key: Key, seen: Observation, note: str) -> Iterator[Row]:
        if not self._pair.layouts.leaves_out(*key):
            yield self._pair.row(phase, TensorId(*key), seen).fail("value", note)

    def output(self, key: Key, calls: Calls) -> list[Row]:
        """One part of what the model itself returns."""
        pair, seen = self._pair, self._pair.seen(Phase.OUTPUT, key)
        if self._has_same_outputs:
            return self._judge(Phase.OUTPUT, calls, seen, self._demand)
        rows = self._judge(Phase.OUTPUT, calls, seen, Demand.INNER)
        spare = [other for (name, _), other in pair.unexpected(Phase.OUTPUT).items() if not name]
        for other in (
            () if seen.pieces else spare
        ):  # as the logits are that a last stage returns by themselves
            if _is_accepted(matched := self._judge(Phase.OUTPUT, calls, other, Demand.INNER)):
                return matched
        return rows

    def extra_outputs(self) -> Iterator[Row]:
        for key, seen in self._pair.unexpected(Phase.OUTPUT).items():
            if not key[0] and self._has_same_outputs:
                for row in self._only_parallel(Phase.OUTPUT, key, seen, "only the parallel model has it"):
                    row.kind = "shape"
                    yield row

    def arguments(self) -> Iterator[Row]:
        pair, demand = self._pair, self._demand if self._has_same_call else Demand.INNER
        for key, calls in pair.due(Phase.ARGUMENT):
            seen = pair.seen(Phase.ARGUMENT, key) if self._has_same_call else Observation()
            yield from self._judge(Phase.ARGUMENT, calls, seen, demand)
        for key, seen in pair.unexpected(Phase.ARGUMENT).items() if self._has_same_call else ():
            yield from self._only_parallel(Phase.ARGUMENT, key, seen, "only the parallel model writes to it")

    def loss(self) -> Iterator[Row]:
        """Without a `step`, the plain loss is of our making, and a `parallel_step` need not return it."""
        pair, key = self._pair, (Phase.LOSS.value, "")
        seen, both_return_it = pair.seen(Phase.LOSS, key), pair.reference.driver != Driver.OURS
        for tensor, expected in pair.calls_of(Phase.LOSS, key).items():
            demand = Demand.EXACT if seen.pieces or both_return_it else Demand.INNER
            row = self._activations.judge(Phase.LOSS, tensor, seen, 1, expected, demand)
            row.note = (
                row.note if seen.pieces else "no rank's step has returned a loss, and the plain one has"
            )
            yield row
        if key in pair.unexpected(Phase.LOSS) and both_return_it:
            row = pair.row(Phase.LOSS, TensorId(*key), seen)
            yield row.fail(
                "shape", "the parallel model's step has returned a loss, and the plain one has not"
            )

    def returned(self) -> Iterator[Row]:
        """What `before_step` returns is about the whole batch, so no sum or mean may be left to take."""
        pair = self._pair
        for key, calls in pair.due(Phase.RETURNED):
            seen = pair.seen(Phase.RETURNED, key)
            yield from self._judge(Phase.RETURNED, calls, seen, Demand.EXACT)
        for key, seen in pair.unexpected(Phase.RETURNED).items():
            yield from self._only_parallel(Phase.RETURNED, key, seen, "only the parallel side returns it")

    def generated(self) -> Iterator[Row]:
        pair = self._pair
        for key, calls in pair.due(Phase.GENERATED):
            yield from self._judge(Phase.GENERATED, calls, pair.seen(Phase.GENERATED, key), Demand.EXACT)
        for key, seen in pair.unexpected(Phase.GENERATED).items():
            yield from self._only_parallel(Phase.GENERATED, key, seen, "only the parallel side returns it")

    def attributes(self) -> Iterator[Row]:
        pair, logs = self._pair, self._logs()
        for key, calls in pair.due(Phase.ATTRIBUTE):
            if _attribute_of(key) in logs:
                row = pair.row(Phase.ATTRIBUTE, TensorId(*key), Observation())
                row.note = (
                    "it grows with each call of the model, and the sides make different numbers of calls"
                )
                yield row
            else:
                yield self._attribute(key, calls)
        for key, seen in pair.unexpected(Phase.ATTRIBUTE).items():
            # A plan may well keep its local sizes and its switches up to date.
            has_floats = any(is_inexact(own[-1].dtype) for own in seen.pieces.values())
            if has_floats and _attribute_of(key) not in logs:
                yield from self._only_parallel(
                    Phase.ATTRIBUTE, key, seen, "only the parallel model changes it"
                )

    def _logs(self) -> set[Key]:
        """The attributes that count the calls, or keep an entry for each, if those numbers differ."""
        calls = self._pair.actual.model_calls
        if calls == self._pair.expected.model_calls or calls < 2:
            return set()

        def grows(snapshots: list[torch.Tensor]) -> bool:
            if len(snapshots) <= calls or snapshots[0].numel() < snapshots[-1].numel():
                return True
            is_integer = all(value.dtype == torch.int64 and not value.ndim for value in snapshots)
            return is_integer and bool((torch.stack(snapshots[:calls]).diff() == 1).all())

        return {
            _attribute_of(key)
            for key, seen in self._pair.actual.tensors[Phase.ATTRIBUTE].items()
            if all(map(grows, seen.pieces.values()))
        }

    def _attribute(self, key: Key, calls: Calls) -> Row:
        """As the step leaves it. One that each micro-batch overwrites is put together from all of them."""
        pair, seen = self._pair, self._pair.seen(Phase.ATTRIBUTE, key)
        *after_calls, (_, final) = calls.items()
        is_due = seen.pieces or (self._has_same_call and not key[1].startswith("._"))
        last = replace(seen, pieces={rank: own[-1:] for rank, own in seen.pieces.items()})
        demand = self._demand if is_due else Demand.INNER
        row = self._judge_one(Phase.ATTRIBUTE, TensorId(*key), last, 1, final, demand)
        is_cut_otherwise = pair.actual.model_calls != pair.expected.model_calls or (
            len(after_calls) > 1 and pair.mesh.batch_axes
        )
        if row.status == Status.WRONG and after_calls and is_cut_otherwise:
            earlier = replace(seen, pieces={rank: own[:-1] for rank, own in seen.pieces.items() if own[:-1]})
            if _is_accepted(rows := self._judge(Phase.ATTRIBUTE, dict(after_calls), earlier, demand)):
                rows[-1].tensor, rows[-1].assembled = row.tensor, None
                return rows[-1]
        return row


def _attribute_of(key: Key) -> Key:
    """The module and the attribute, without the path into it."""
    return key[0], re.split(r"[.\[]", key[1][1:])[0]
