"""What OneFlow's dual objects have and ours lack. It is there only while a body in this dialect runs."""

import unittest
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from autotest._core.objects.tree import map_leaves
from autotest._core.world import world
from autotest._draw.generators import resolve
from autotest._oracle.evidence.trace import piece_from_json, piece_to_json
from autotest._oracle.tensors.assembly import Malformed, assemble
from autotest._oracle.tensors.closeness import identical
from autotest._proxy.case import Case, required_case, running_case
from autotest._proxy.modules import DualModule
from autotest._proxy.patches import patched
from autotest._proxy.tensors.running import UsageError
from autotest._proxy.tensors.tensor import Default, DualTensor, one_side
from autotest._ranks.link import Level
from autotest.compat.oneflow._layouts import CallableSbp, FlowPlacement
from autotest.placement import Layout, Placement, members

_call_torch, _module_to_global = Case.call_torch, DualModule.to_global


class _DualTuple(tuple[Any, ...]):
    """Several results of one call, which OneFlow wraps as one dual object."""

    @property
    def oneflow(self) -> tuple[Any, ...]:
        return tuple(self)

    @property
    def pytorch(self) -> tuple[Any, ...]:
        return map_leaves(_reference, tuple(self))


def _call_with_results(case: Case, function: Any, args: Any, kwargs: Any, name: str | None = None) -> Any:
    def plain(argument: Any) -> Any:
        return tuple(argument) if isinstance(argument, _DualTuple) else argument

    kwargs = {key: plain(value) for key, value in kwargs.items()}
    result = _call_torch(case, function, tuple(map(plain, args)), kwargs, name)
    return _DualTuple(result) if type(result) is tuple else result


def _reference(thing: Any) -> Any:
    return (
        one_side(thing, "reference")
        if isinstance(thing, torch.Tensor)
        else getattr(thing, "reference", thing)
    )


def _keep_reference(tensor: torch.Tensor, new: torch.Tensor) -> None:
    if not identical(_reference(tensor).detach(), _reference(new).detach()):
        raise UsageError("assigning to x.pytorch would change one side alone; write x = ... with dual calls")


def _rebind(tensor: DualTensor, new: torch.Tensor) -> None:
    tensor._bind(required_case("x.oneflow = ...").value_of(new))


def _layout(placement: Any, sbp: Any) -> tuple[Any, Any]:
    """The layout in the core's own types, which are the ones that repro scripts can name."""
    placement, sbp = resolve((placement, sbp))
    if isinstance(placement, Placement):
        if placement.type not in ("cpu", world.device):
            raise unittest.SkipTest(f"{placement!r} needs a run with --autotest-device={placement.type}")
        placement = Placement(placement.type, placement.ranks)
    return placement, map_leaves(lambda each: each() if isinstance(each, CallableSbp) else each, sbp)


def _to_global(
    tensor: torch.Tensor,
    placement: Any = None,
    sbp: Any = None,
    *,
    grad_sbp: Any = None,
    check_meta: bool = False,
    copy: bool = False,
) -> DualTensor:
    """A tensor in use keeps what is left out. The last three arguments have no effect on the values."""
    case = required_case("to_global")
    value = case.value_of(tensor)
    if sbp is None and value.piece is not None:
        sbp = value.piece.layout.sbp
    return case.to_global(case.handle(value), *_layout(placement, sbp))


def _placement(tensor: DualTensor) -> FlowPlacement:
    placement = required_case("x.placement").laid_out(tensor).placement
    assert placement is not None
    return FlowPlacement(placement.type, placement.ranks)


def _to_local(tensor: DualTensor, *, copy: bool = False) -> torch.Tensor:
    """A broadcast tensor stays dual. A shard or a term exists on the target alone, so it is plain."""
    piece = required_case("to_local").peek(tensor).piece
    assert piece is not None
    return tensor if _is_everywhere(piece.layout) else piece.local.clone()


def _is_everywhere(layout: Layout) -> bool:
    return layout == Layout.broadcast(layout.placement) and len(members(layout.placement)) == world.size


def _on_target(tensor: DualTensor) -> torch.Tensor:
    """The target's elements, put together without a collective of the target's.

    Where it has none that fit together, the step that made them is reported, and the reference stands in.
    """
    case = running_case()
    if case is None:
        return tensor.reference
    value = case.value_of(tensor)
    value = value.laid_out_as or value
    if value.placement is None or value.lost:
        return value.reference
    piece = None if value.target is None else value.piece
    if piece and _is_everywhere(piece.layout) and piece.local.shape == value.reference.shape:
        return piece.local
    replies = case.recorder.link.exchange(
        Level.STEP, f"numpy() of {value.key}", piece and piece_to_json(piece)
    )
    held = {rank: replies[rank] for rank in members(value.placement)}
    if not all(held.values()):
        return value.reference
    pieces = {rank: piece_from_json(piece) for rank, piece in held.items()}
    try:
        return assemble(pieces, replace(case.recorder.strictness, check_values=False)).value
    except Malformed:
        return value.reference


_ATTRIBUTES: tuple[tuple[type, str, Any], ...] = (
    # On the plain class, as `torch.Tensor(data)` gives a plain tensor, which turns dual when it is used.
    (torch.Tensor, "pytorch", property(_reference, _keep_reference)),
    (torch.Tensor, "oneflow", property(lambda self: self, _rebind)),
    (torch.Tensor, "to_global", _to_global),
    (DualTensor, "to_global", _to_global),
    (DualTensor, "to_local", _to_local),
    (DualTensor, "placement", Default(_placement)),
    (DualTensor, "is_global", True),
    (DualTensor, "is_local", False),
    (DualTensor, "numpy", lambda self, force=False: _on_target(self).numpy(force=True).copy()),
    (DualModule, "pytorch", DualModule.reference),
    (DualModule, "oneflow", property(lambda self: self)),
    (
        DualModule,
        "to_global",
        lambda self, placement=None, sbp=None: _module_to_global(self, *_layout(placement, sbp)),
    ),
    (Case, "call_torch", _call_with_results),
)


def dialect_attributes() -> AbstractContextManager[None]:
    return patched(_ATTRIBUTES)
