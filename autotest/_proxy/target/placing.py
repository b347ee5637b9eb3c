"""Give a new tensor its layout. Each rank cuts its own shard, with no communication."""

import zlib

import numpy as np
import torch

from autotest._draw.layouts import can_hold
from autotest._draw.terms import partial_terms
from autotest._oracle.evidence.trace import raw_bytes
from autotest._oracle.tensors.closeness import identical
from autotest._program.replay import copied, shard
from autotest._program.steps import Place
from autotest._proxy.target.recorder import FAILED, Recorder, describe
from autotest._proxy.tensors.values import Value, frozen, gradient_settings, with_autograd
from autotest.placement import Layout, share_of
from autotest.targets.protocol import Piece

_SHOWN = 100  # elements in a message


def place(
    recorder: Recorder,
    value: Value,
    layout: Layout,
    rng: np.random.Generator | None,
    is_gradient: bool = False,
    terms: list[torch.Tensor] | None = None,
) -> None:
    """`rng` draws the terms of a partial layout, unless they are given."""
    recorder.prepare(layout.placement)
    if value.name is None and not is_gradient:
        recorder.constants = zlib.crc32(raw_bytes(value.reference), recorder.constants)
    whole, requires_grad = frozen(value.reference), value.reference.requires_grad
    if terms is None and layout.pending and can_hold(layout.pending, whole.dtype):
        assert rng is not None
        terms = partial_terms(whole, layout.pending.reduction, layout.count_along("partial"), rng)
    terms, snapshot = terms or [whole], whole
    if value.reference.is_conj():
        whole = whole.conj_physical().conj()
    hidden_leaf, settings = None, gradient_settings(value.reference)
    with with_autograd():
        if requires_grad and value.name is not None and not settings:
            # Autograd forbids writing to a leaf, so a drawn tensor is a copy of a hidden one.
            # One with a `grad_dtype` is not, as the copy would round its gradient to the tensor's dtype.
            hidden_leaf = value.hidden_leaf = recorder.register(
                Value(value.reference, value.owner), layout.placement
            )
            value.reference = copied(value.reference)
        recorder.register(value, layout.placement)
        value.take_snapshot(snapshot)
        step = Place(
            value.placed,
            whole,
            layout,
            terms,
            requires_grad,
            hidden_leaf.var if hidden_leaf else None,
            is_gradient,
            settings,
        )
        index = recorder.begin(step, [describe(tuple(whole.shape), whole.dtype, layout)])
        if recorder.is_skipped(index, []):
            value.lost = True
        else:
            built = recorder.attempt(index, lambda: _build(recorder, index, step, value))
            value.lost = not recorder.agree(index, built is not FAILED)
    recorder.end(index)


def _build(recorder: Recorder, index: int, step: Place, value: Value) -> None:
    target, piece = recorder.target, _own_piece(recorder, step)
    given = Piece(copied(piece.local), piece.shape, piece.dtype, piece.layout)
    value.target = target.place(given, step.value.stride(), step.requires_grad)
    for name, setting in step.settings.items():
        setattr(value.target, name, setting)
    if value.hidden_leaf:
        value.hidden_leaf.target, value.target = value.target, target.copy(value.target)
        recorder.note_edges(index, value.hidden_leaf)
    got = target.read(value.target)
    intact = (got.shape, got.dtype, got.layout) == (piece.shape, piece.dtype, piece.layout)
    intact = intact and identical(got.local, piece.local)
    recorder.observe(index, value, on_all_ranks=False, piece=piece if intact else None)
    if not intact and recorder.holds(index):
        due, read = (
            (each if each.numel() <= _SHOWN else each.reshape(-1)[:_SHOWN]).tolist()
            for each in (piece.local, got.local)
        )
        message = f"expected to read back the shard {due}, actual {read}"
        recorder.note(index, "value", message[:500])


def _own_piece(recorder: Recorder, step: Place) -> Piece:
    """This rank's piece of a new tensor. It may share memory with the step's value."""
    whole, layout, shape = step.value, step.layout, tuple(step.value.shape)
    if layout.pending and not can_hold(layout.pending, whole.dtype):
        raise NotImplementedError(f"{layout.pending} has no meaning for {whole.dtype}")
    if not recorder.target.stripes and any(each.stripes > 1 for each in layout.sbp):
        raise NotImplementedError(f"the target {recorder.target.name} has no striped splits")
    if (share := share_of(layout, shape, recorder.link.rank)) is None:
        local = whole.new_empty(0) if recorder.target.shards else whole
    else:
        local = shard(whole, share.indices)
        if layout.pending:  # `empty_like` keeps the order in which the dimensions lie in memory
            local = torch.empty_like(local).copy_(shard(step.terms[share.term], share.indices))
    if whole.is_conj():
        local = local.resolve_conj().conj_physical().conj()
    return Piece(local, shape, whole.dtype, layout)
