"""Rule out rounding for a call that keeps state, by replaying the kernels that its reference ran."""

from collections.abc import Hashable, Sequence

import torch

from autotest._oracle.rounding.allowance import StepReference, rule_out_rounding
from autotest._oracle.tensors.assembly import Whole
from autotest._oracle.tensors.closeness import identical
from autotest._oracle.tensors.difference import Difference, Results, Run, Tensors, attempt, still_open
from autotest._program.edges import Key
from autotest._program.replay import is_inexact
from autotest._program.tape import Slot, Tape
from autotest.placement import Layout

Counterparts = Sequence[tuple[torch.Tensor, Whole]]  # tensors of earlier steps on both sides, the last first


def explain_by_tape(tape: Tape, step: int, diffs: dict[Key, Difference], counterparts: Counterparts) -> None:
    """A result that no kernel made, such as one from NumPy, has only the plain allowance."""
    if not (diffs := still_open(diffs)):
        return
    slots = _slots_of(tape, step, {key: diff.expected for key, diff in diffs.items()})
    everywhere = Layout.broadcast(next(iter(diffs.values())).actual.layout.placement)
    inputs: dict[Hashable, Whole] = {
        slot: next(
            (whole for own, whole in counterparts if identical(own, operand)), Whole(operand, everywhere)
        )
        for slot, operand in tape.operands_of(step).items()
    }

    def run(operands: Tensors) -> Results:
        tensors = tape.replay(step, operands)
        return {key: tensors[slot].reshape(diffs[key].wrong.shape) for key, slot in slots.items()}

    rule_out_rounding(StepReference(run, custom=True), inputs, diffs)


def explain_by_new_tape(run: Run, inputs: dict[Hashable, Whole], diffs: dict[Key, Difference]) -> None:
    """Rule out rounding for code that turns out to keep state. One more run stands in for the first."""
    tape = Tape()
    with tape.recording(0, ()):
        again = attempt(run, {key: whole.value for key, whole in inputs.items()})
    moved = {
        key: Difference(
            Whole(again[key] + (diff.actual.value - diff.expected), diff.actual.layout),
            again[key],
            diff.precision,
            diff.strictness,
        )
        for key, diff in diffs.items()
        if key in again and again[key].shape == diff.wrong.shape and is_inexact(diff.precision)
    }
    explain_by_tape(tape, 0, moved, [(whole.value, whole) for whole in inputs.values()])
    for key, diff in moved.items():
        diffs[key].measured = diff.measured
        diffs[key].accept(diffs[key].expected)


def _slots_of(tape: Tape, step: int, results: Results) -> dict[Key, Slot]:
    """The last tensor on the tape that has each result's elements. A Python number has no dtype or shape."""
    replayed = attempt(lambda operands: tape.replay(step, operands), dict(tape.operands_of(step)))  # type: ignore[arg-type, return-value]
    found = {}
    for key, result in results.items():
        for slot, tensor in reversed(replayed.items()):
            is_number = not result.ndim and tensor.numel() == 1 and tensor.is_complex() == result.is_complex()
            if identical(tensor.reshape(()).to(result.dtype) if is_number else tensor, result):
                found[key] = slot
                break
    return found  # type: ignore[return-value]
