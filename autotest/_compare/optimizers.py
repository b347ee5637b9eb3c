"""Judge the optimizer itself: which weights it holds, its settings for each, its state and its scheduler.

An update does not show all of that. Adam's first is the same for any betas, and half precision rounds a small
one away.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from autotest._compare.pairing import StepPair
from autotest._compare.rows import LEFT_OUT, Row
from autotest._compare.thresholds import Expected
from autotest._compare.weights import Weights
from autotest._recording.capture.optimizers import NEXT
from autotest._recording.format import GroupSettings, Observation, Phase, Status, TensorId

KIND = "optimizer"
SCHEDULER = "scheduler"
_SETTINGS = "settings"

Held = Sequence[tuple[int, GroupSettings]]  # each group that has one weight, after its rank


def _agree(first: Any, second: Any) -> bool:
    """A setting may be kept in a float32 tensor."""
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_agree, first, second))
    if isinstance(first, int | float) and isinstance(second, int | float):
        return math.isclose(first, second, rel_tol=1e-6)
    return first == second


def _differences(due: GroupSettings, held: Held) -> Iterator[tuple[list[int], str]]:
    """The ranks that have another value, and what it is. Only the same class has to have the same labels."""
    is_same_class = any(group.optimizer == due.optimizer for _, group in held)
    for label in dict.fromkeys([*due.values, *(label for _, group in held for label in group.values)]):
        expected, actual = due.values.get(label), [(r, g.values[label]) for r, g in held if label in g.values]
        if label not in due.values or not actual:
            if not is_same_class or label.removesuffix(NEXT) not in due.declared:
                continue
            actual = actual or [(rank, None) for rank, _ in held]
        odd = [(rank, value) for rank, value in actual if (value or expected) and not _agree(value, expected)]
        if odd:
            yield sorted({rank for rank, _ in odd}), f"{label}: expected {expected}, actual {odd[0][1]}"


def _settings_row(pair: StepPair, name: str, due: GroupSettings | None, held: Held) -> Row | None:
    row = pair.row(Phase.OPTIMIZER, TensorId(name, _SETTINGS), Observation(), KIND)
    foreign = [(rank, group) for rank, own in pair.actual.optimizers.items() for group in own.foreign]
    if pair.layouts.leaves_out(name):
        row.note = LEFT_OUT
        return row
    if due is None or not (held or foreign):
        if name not in pair.expected.trained:
            return None
        return row.fail(KIND, f"only the {'plain' if due else 'parallel'} side's optimizer holds this weight")
    if held:
        found = list(_differences(due, held))
    else:  # it steps tensors of its own, such as flat shards, and one of those must have these settings
        found = min((list(_differences(due, [group])) for group in foreign), key=len)
    if not found:
        row.status = Status.RIGHT
        return row
    row.ranks = found[0][0]
    return row.fail(KIND, "\n".join(text for _, text in found if NEXT not in text) or found[0][1])


def _scheduler_row(pair: StepPair) -> Iterator[Row]:
    due = pair.expected.optimizers[0].scheduler
    states = {rank: own.scheduler for rank, own in pair.actual.optimizers.items()}
    if due is None and all(state is None for state in states.values()):
        return
    row = pair.row(Phase.OPTIMIZER, TensorId(SCHEDULER, "state"), Observation(), KIND)
    if odd := [rank for rank, state in states.items() if (state is None) != (due is None)]:
        row.ranks = odd
        yield row.fail(KIND, f"only the {'parallel' if due is None else 'plain'} side has a scheduler")
        return
    held = [(rank, GroupSettings("", state or {}, [])) for rank, state in states.items()]
    row.status = Status.RIGHT
    for ranks, text in _differences(GroupSettings("", due or {}, []), held):
        row.ranks = ranks
        row.fail(KIND, text)
    yield row


def _state_rows(pair: StepPair, weights: Weights, alike: set[str]) -> Iterator[Row]:
    """`alike` has the weights that the same class of optimizer steps on both sides."""
    for key, calls in pair.due(Phase.OPTIMIZER):
        [(tensor, expected)] = calls.items()
        seen = _under_any_name(pair, tensor)
        # State in a higher precision than the plain model's, as with master weights, is no fault.
        wider = [
            dtype
            for dtype in (torch.float32, torch.float64)
            if dtype.itemsize > expected.noise.dtype.itemsize
        ]
        expected = Expected(expected.value, replace(expected.noise, other_dtypes=wider))
        row = weights.judge(pair, Phase.OPTIMIZER, tensor, seen, expected)
        if not seen.pieces and key[0] in alike and row.note != LEFT_OUT:
            row.fail(KIND, "only the plain side's optimizer has it")
        elif row.error is None and key[0] not in alike and row.note != LEFT_OUT:
            row.status, row.note = (
                Status.UNCOMPARED,
                "the parallel side's optimizer keeps its state in its own way",
            )
        row.kind, row.assembled = KIND, None
        yield row
    due = pair.expected.tensors[Phase.OPTIMIZER]
    for (name, path), seen in pair.unexpected(Phase.OPTIMIZER).items():
        first = pair.reference.first_names.get(name, name)
        is_set = any(piece.any() for own in seen.pieces.values() for piece in own)
        if first in alike and (first, path) not in due and is_set and not pair.layouts.leaves_out(name):
            row = pair.row(Phase.OPTIMIZER, TensorId(name, path), seen)
            yield row.fail(KIND, "only the parallel side's optimizer has it")


def _under_any_name(pair: StepPair, tensor: TensorId) -> Observation:
    names = [tensor.name, *sorted(pair.reference.names_of(tensor.name))]
    found = (pair.seen(Phase.OPTIMIZER, (name, tensor.path)) for name in names)
    return next((seen for seen in found if seen.pieces), Observation())


def optimizer_rows(pair: StepPair, weights: Weights) -> list[Row]:
    if not pair.expected.optimizers:
        return []
    due: Mapping[str, list[GroupSettings]] = pair.expected.optimizers[0].weights
    held: dict[str, list[tuple[int, GroupSettings]]] = {name: [] for name in due}
    for rank, own in pair.actual.optimizers.items():
        for name, groups in own.weights.items():
            held.setdefault(pair.reference.first_names.get(name, name), []).extend((rank, g) for g in groups)
    settings = [_settings_row(pair, name, due[name][0] if name in due else None, held[name]) for name in held]
    alike = {
        name for name in due if any(group.optimizer == due[name][0].optimizer for _, group in held[name])
    }
    return [*filter(None, settings), *_state_rows(pair, weights, alike), *_scheduler_row(pair)]
