"""Judge single calls of the target's ops, below the steps of a program, to find the one that went wrong."""

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

import torch

from autotest._core.objects.tree import leaves, leaves_of_type, map_leaves
from autotest._draw.layouts import PARTIALS
from autotest._oracle.evidence.trace import piece_from_json, piece_to_json, tensor_from_json, tensor_to_json
from autotest._oracle.rounding.allowance import StepReference, Unrepeatable, rule_out_rounding
from autotest._oracle.rules import rule_for, without_out
from autotest._oracle.tensors.assembly import Malformed, Whole, assemble, check_declared
from autotest._oracle.tensors.closeness import Strictness, coarsest
from autotest._oracle.tensors.difference import Difference, Results, Tensors, attempt, still_open
from autotest._oracle.tensors.results import as_tensor, is_number
from autotest._program.edges import Key
from autotest.placement import Layout
from autotest.targets._rules import OpCall
from autotest.targets.protocol import Piece

_RESULT, _ARGUMENT = "result", "argument "


class Flaw(Enum):
    """How a call went wrong."""

    RAISES = "raises"
    RESULT = "result"
    ARGUMENT = "argument"  # one that it writes to, or should have left alone
    DRAW = "draw"  # it is random, so one call can only be a suspect


@dataclass
class Seen:
    """What one rank saw of one call, as it travels to rank 0."""

    name: str
    inputs: list[Piece]
    received: list[torch.Tensor]
    outputs: dict[str, Piece]  # the results, and the arguments afterwards
    raised: str
    written_copy: int | None  # see `OpCall`; the number of that call
    numbers: list[str] = field(default_factory=list)  # the outputs that are Python numbers

    @classmethod
    def of(cls, call: OpCall, written_copy: int | None) -> "Seen":
        inputs = leaves_of_type(Piece, (call.args, call.kwargs))
        outputs = {f"{_ARGUMENT}{at}": piece for at, piece in enumerate(call.after)}
        seen = cls(call.name, inputs, call.received, outputs, call.raised, written_copy)
        for path, leaf in leaves(call.result, _RESULT):
            if is_number(leaf):
                number = as_tensor(leaf)
                leaf = Piece(number, (), number.dtype, Layout.broadcast(inputs[0].layout.placement))
                seen.numbers.append(path)
            outputs |= {path: leaf} if isinstance(leaf, Piece) else {}
        return seen

    def to_json(self, large: list[torch.Tensor]) -> dict[str, Any]:
        return vars(self) | {
            "inputs": [piece_to_json(piece, large) for piece in self.inputs],
            "received": [tensor_to_json(tensor, large) for tensor in self.received],
            "outputs": {key: piece_to_json(piece, large) for key, piece in self.outputs.items()},
        }

    @classmethod
    def from_json(cls, data: dict[str, Any], large: list[torch.Tensor]) -> "Seen":
        parts: dict[str, Any] = {
            "inputs": [piece_from_json(piece, large) for piece in data["inputs"]],
            "received": [tensor_from_json(tensor, large) for tensor in data["received"]],
            "outputs": {key: piece_from_json(piece, large) for key, piece in data["outputs"].items()},
        }
        return cls(**data | parts)


class GatheredCall:
    """One call with what each rank of its mesh saw. It is judged on the target's own inputs."""

    def __init__(self, call: OpCall, seen: Mapping[int, Seen], strictness: Strictness) -> None:
        self.call, self.seen, self.strictness = call, seen, strictness.automatic
        self.first, self._draws = next(iter(seen.values())), False
        self._rule = rule_for(f"torch.ops.{call.name}" if call.name.count(".") == 2 else call.name)

    @functools.cached_property
    def _inputs(self) -> dict[Hashable, Whole]:
        """Empty if an earlier call has left one malformed."""
        try:
            return {
                at: assemble({rank: seen.inputs[at] for rank, seen in self.seen.items()}, self.strictness)
                for at in range(len(self.first.inputs))
            }
        except Malformed:
            return {}

    def _arguments(self, tensors: Tensors) -> tuple[list[torch.Tensor], Any, dict[str, Any]]:
        copies = [_with_stride(tensors[at], stride) for at, stride in enumerate(self.call.strides)]
        given = iter(copies)
        nests = map_leaves(
            lambda x: next(given) if isinstance(x, Piece) else x, (self.call.args, self.call.kwargs)
        )
        args, kwargs = map_leaves(lambda x: torch.device("cpu") if isinstance(x, torch.device) else x, nests)
        return copies, args, kwargs

    def _run(self, tensors: Tensors) -> Results:
        (copies, args, kwargs), state = self._arguments(tensors), torch.get_rng_state()
        results = leaves(self.call.function(*args, **kwargs), _RESULT)
        self._draws = not torch.equal(state, torch.get_rng_state())
        found: Results = {path: as_tensor(leaf) for path, leaf in results if is_number(leaf)}
        found |= {path: leaf for path, leaf in results if isinstance(leaf, torch.Tensor)}
        return found | {f"{_ARGUMENT}{at}": piece for at, piece in enumerate(copies)}

    @functools.cached_property
    def flaw(self) -> Flaw | None:
        """None if the call is right, and also if plain torch cannot tell."""
        values = {at: whole.value for at, whole in self._inputs.items()}
        if not values or not (expected := attempt(self._run, values)):
            return None
        if any(seen.raised for seen in self.seen.values()):
            return Flaw.RAISES
        strictness = replace(self.strictness, check_values=not self._rule.uninitialised)
        diffs: dict[Key, Difference] = {}
        for key, due in expected.items():
            try:
                diffs |= self._differences(str(key), due, strictness)
            except Malformed:
                return _flaw_in(key)
        if self._draws or self._rule.uninitialised:
            return Flaw.DRAW if self._draws else None
        try:
            self._accept_other_answers(values, expected, diffs)
        except (TypeError, ValueError):  # that rule is for a function with other parameters
            return None
        reference = StepReference(self._run, custom=not self.call.name.startswith("aten."))
        try:
            for key, diff in still_open(diffs).items():
                rule_out_rounding(reference, self._inputs, {str(key).partition("@")[0]: diff})
        except Unrepeatable:
            return None
        return next(map(_flaw_in, still_open(diffs)), None)

    def _differences(self, key: str, due: torch.Tensor, strictness: Strictness) -> dict[Key, Difference]:
        """Each rank's Python number is a result of its own."""
        pieces = {rank: seen.outputs[key] for rank, seen in self.seen.items() if key in seen.outputs}
        if len(pieces) < len(self.seen):
            return {}  # a backward op may leave out a gradient that nobody asked for
        check_declared(pieces, due, strictness)
        if key not in self.first.numbers:
            whole = assemble(pieces, strictness, due)
            return {key: Difference(whole, due, coarsest(whole.value.dtype, due.dtype), strictness)}
        precision = coarsest(due.dtype, *(piece.dtype for piece in self.first.inputs))
        precision = precision if due.is_floating_point() or due.is_complex() else due.dtype
        return {
            f"{key}@{rank}": Difference(Whole(piece.local, piece.layout), due, precision, strictness)
            for rank, piece in pieces.items()
        }

    def _accept_other_answers(self, values: Tensors, expected: Results, diffs: dict[Key, Difference]) -> None:
        """An op with several right answers is wrong only if the oracle's rule for it says so."""
        rule, keys = self._rule, [key for key in expected if str(key).startswith(_RESULT) and key in diffs]
        if not (rule.compare or rule.nearest or rule.undefined) or not still_open(diffs):
            return
        _, args, kwargs = self._arguments(values)
        kwargs, actual = without_out(self.call.function, kwargs), [diffs[key].actual.value for key in keys]
        got, due = (
            side[0] if len(keys) == 1 else tuple(side) for side in (actual, [expected[k] for k in keys])
        )
        try:
            if rule.compare:
                rule.compare(got, due, *args, **kwargs)
            if rule.nearest and keys:
                due = rule.nearest(got, due, *args, **kwargs)
                diffs[keys[0]].accept(due)
            masks = rule.undefined(due, *args, **kwargs) if rule.undefined else ()
            for key, mask in zip(keys, masks, strict=False):
                diffs[key].wrong &= True if mask is None else ~mask
        except AssertionError:
            return
        # Written arguments are results too, under another key.
        if rule.compare or not any(diffs[key].wrong.any() for key in keys):
            for key in diffs if self.call.function._schema.is_mutable and not rule.undefined else keys:  # type: ignore[attr-defined]
                diffs[key].wrong.zero_()

    def wrong_move(self) -> tuple[Layout, Layout] | None:
        """The layouts before and after a redistribution that has changed the value of an input."""
        for at, layout in enumerate(self.call.decision().inputs or ()):
            whole, first = self._inputs.get(at), self.first.inputs[at]
            is_readable = all(sbp.kind != "partial" or sbp in PARTIALS for sbp in layout.sbp)
            was_seen = all(len(seen.received) == len(seen.inputs) for seen in self.seen.values())
            if whole is None or whole.layout == layout or not (is_readable and was_seen):
                continue
            pieces = {
                r: replace(first, local=seen.received[at], layout=layout) for r, seen in self.seen.items()
            }
            try:
                moved = assemble(pieces, self.strictness)
            except Malformed:
                return whole.layout, layout
            diff = Difference(moved, whole.value, first.dtype, self.strictness)
            rule_out_rounding(StepReference(lambda given: {"": given[0]}), {0: whole}, {"": diff})
            if diff.wrong.any():
                return whole.layout, layout
        return None


def _flaw_in(key: Key) -> Flaw:
    return Flaw.ARGUMENT if str(key).startswith(_ARGUMENT) else Flaw.RESULT


def _with_stride(tensor: torch.Tensor, stride: tuple[int, ...]) -> torch.Tensor:
    """A copy whose dimensions lie in memory in the same order, which decides whether a view is possible."""
    order = sorted(range(tensor.ndim), key=lambda dim: -stride[dim]) if all(stride) else range(tensor.ndim)
    return torch.empty_permuted(tensor.shape, list(order), dtype=tensor.dtype).copy_(tensor)
