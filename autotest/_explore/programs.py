"""The fuzzer's body: a short program, in which each step takes an earlier step's result as it lies.

A program has a fixed number of slots, each of which may be off. One that is off, or that the reference
rejects, passes its source on. So the shrinker removes a step by changing one choice.
"""

from dataclasses import dataclass
from typing import Any

import torch

from autotest._api.tensors import random_tensor
from autotest._core.objects.tree import leaves
from autotest._draw.choices import Kind
from autotest._draw.generators import oneof, random
from autotest._draw.values import DTYPES
from autotest._explore.samples import Sample, Samples
from autotest._explore.variation import Variation
from autotest._program.replay import is_inexact
from autotest._proxy.case import Case, required_case
from autotest._proxy.tensors.tensor import DualTensor
from autotest._proxy.tensors.values import address
from autotest.placement import Layout

SLOTS = 12
REDISTRIBUTE, CAST, FIRST_OP = range(3)  # moves; then each subject, out of place and in place
_CASTS = (torch.float32, torch.int64, torch.float64, torch.bool, torch.int32, torch.bfloat16)
_MOST_ELEMENTS = 4096
_TRIES = 3  # samples of an op, until one fits
# torch leaves open whether these return a view or a copy, so a write to either tensor has no right outcome.
_MAY_COPY = frozenset(("reshape", "reshape_as", "flatten", "ravel", "contiguous", "einsum", "meshgrid", "to"))


def move_for(subject: int, in_place: bool) -> int:
    return FIRST_OP + 2 * subject + in_place


@dataclass
class Note:
    """What one step did, for steering."""

    slot: int
    source: int
    move: int
    before: str  # the state of its source
    after: str | None  # of its result; None if it has none on the target
    steps: list[int]  # of the recorded program; none if no sample fitted
    repeats: int  # of a random op


def _layout_state(layout: Layout, shape: Any) -> str:
    kinds = {
        "S striped" if sbp.stripes > 1 else "S" if sbp.kind == "split" else repr(sbp) for sbp in layout.sbp
    }
    return " ".join([*sorted(kinds), *sorted(layout.classes(shape) - {"partial", "broadcast"})])


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _can_take(sample: Sample, source: torch.Tensor) -> bool:
    """An op that does not check its arguments would write out of bounds, given another shape."""
    first = sample.tensors[min(sample.tensors)]
    return first.dtype == source.dtype and (first.shape == source.shape or not sample.is_trusted)


class _Program:
    """One program of the fuzzer, which grows by a step at a time."""

    def __init__(self, case: Case, samples: Samples) -> None:
        self.case, self.samples, self.pick = case, samples, case.choices.pick
        self.tensors: list[Any] = [random_tensor(random(1, 4), dtype=oneof(float, int, possibility=0.85))]
        self.read_only: set[int] = set()  # blocks of memory
        case.laid_out(self.tensors[0])

    def state(self, tensor: DualTensor) -> str | None:
        """What sets a tensor apart for a sharding rule. Only rank 0's word counts, and only for steering."""
        value = self.case.laid_out(tensor)
        if value.lost or value.piece is None:
            return None
        state = _layout_state(value.piece.layout, value.piece.shape)
        block = address(value.reference)
        base = next(member._state for member in (*self.tensors, tensor) if address(member.reference) == block)
        if block and base is not value and base.piece and self._is_writable(tensor):
            return f"{state}, view of {_layout_state(base.piece.layout, base.piece.shape).split()[0]}"
        return state if is_inexact(tensor.dtype) else f"{state}, whole numbers"

    def _is_writable(self, tensor: DualTensor) -> bool:
        return address(tensor.reference) not in self.read_only and not _overlaps_itself(tensor.reference)

    def step(self, slot: int) -> None:
        name, recorder, trace = f"step{slot}.", self.case.recorder, self.case.recorder.trace
        origin = self.pick(f"{name}from", Kind.SUBJECT, slot, lambda: slot - 1)
        source = result = self.tensors[origin]
        if self.pick(f"{name}on", Kind.OPTIONAL, 2, lambda: 0):
            move = self.pick(f"{name}move", Kind.SUBJECT, move_for(len(self.samples.subjects), False))
            before, first, repeats = self.state(source), len(trace.program), recorder.repeats
            made = self._attempt(name, move, source)
            usable = [
                leaf
                for _, leaf in leaves(made)
                if isinstance(leaf, DualTensor)
                and leaf.dtype in DTYPES
                and leaf.reference.layout is torch.strided
                and 0 < leaf.numel() <= _MOST_ELEMENTS
            ]
            if usable:
                result = usable[
                    self.pick(f"{name}result", Kind.SUBJECT, len(usable)) if len(usable) > 1 else 0
                ]
            steps = list(range(first, len(trace.program)))
            if before:
                after = self.state(result) if usable else None
                note = Note(slot, origin, move, before, after, steps, recorder.repeats - repeats)
                self.case.choices.notes.append(vars(note))
        self.tensors.append(result)

    def _attempt(self, name: str, move: int, source: DualTensor) -> Any:
        try:
            if move == REDISTRIBUTE:
                return source.to_global()
            if move == CAST:
                return source.to(_CASTS[self.pick(f"{name}arg0", Kind.ARGUMENT, len(_CASTS))])
            subject, in_place = divmod(move - FIRST_OP, 2)
            return self._call(name, subject, bool(in_place), source)
        except Exception as error:
            if error is not self.case.rejection:
                raise
            return None

    def _call(self, name: str, subject: int, in_place: bool, source: DualTensor) -> Any:
        samples = self.samples.of(subject, source.dtype)
        fitting = [
            sample
            for sample in samples
            if min(sample.tensors) in sample.ranges and (sample.in_place or not in_place)
        ]
        fitting = [sample for sample in fitting if _can_take(sample, source)]
        fitting = [
            sample for sample in fitting if sample.tensors[min(sample.tensors)].ndim == source.ndim
        ] or fitting
        if not fitting or (in_place and not self._is_writable(source)):
            return None
        start = self.pick(f"{name}sample", Kind.SUBJECT, len(fitting))
        for sample in (fitting[start:] + fitting[:start])[:_TRIES]:
            function = sample.in_place if in_place and sample.in_place else sample.function
            variation = Variation(self.case, sample, function, name, {min(sample.tensors): source})
            variation.draw_sizes()
            if variation.accepts(variation.leaves):
                self._reuse(name, sample, variation, source if in_place else None)
                variation.draw_arguments()
                result = variation.call()
                if sample.info.name in _MAY_COPY:
                    touched = [leaf for _, leaf in leaves((source, result)) if isinstance(leaf, DualTensor)]
                    self.read_only.update(address(tensor.reference) for tensor in touched)
                return result
        return None

    def _reuse(self, name: str, sample: Sample, variation: Variation, written: DualTensor | None) -> None:
        """Earlier results as further operands, where their shapes fit."""
        for at in sample.ranges.keys() - variation.given.keys():
            like = variation.leaves[at]
            mates = [
                tensor
                for tensor in dict.fromkeys(self.tensors)
                if (tensor.shape, tensor.dtype) == (like.shape, like.dtype)
                and is_inexact(like.dtype)
                and tensor.requires_grad <= sample.tensors[at].requires_grad
                and (written is None or address(tensor.reference) != address(written.reference))
            ]
            if mates and (choice := self.pick(f"{name}operand{at}", Kind.SPECIAL, len(mates) + 1)):
                variation.given[at] = mates[-choice]


def run_program(samples: Samples) -> Any:
    case = required_case("the fuzzer")
    program = _Program(case, samples)
    for slot in range(1, SLOTS + 1):
        program.step(slot)
    made = [tensor for tensor in dict.fromkeys(program.tensors[1:]) if tensor is not program.tensors[0]]
    return made[-2:] if case.choices.pick("backward.on", Kind.OPTIONAL, 2) else None
