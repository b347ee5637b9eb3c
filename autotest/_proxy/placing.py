"""Give a new tensor its layout. Each rank cuts its own shard, with no communication."""

import zlib

import numpy as np
import torch

from autotest._draw.layouts import can_hold
from autotest._draw.terms import partial_terms
from autotest._oracle.closeness import identical
from autotest._oracle.trace import raw_bytes
from autotest._program.replay import copied, shard
from autotest._program.steps import Place
from autotest._proxy.recorder import FAILED, Recorder, describe
from autotest._proxy.values import Value, frozen
from autotest.placement import Layout, members
from autotest.targets.protocol import Piece, shards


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
    terms = terms or [whole]
    if value.reference.is_conj():
        whole = whole.conj_physical().conj()
    holder = None
    with torch.inference_mode(False), torch.enable_grad():
        if requires_grad and value.name is not None:
            # Autograd forbids writing to a leaf, so a drawn tensor is a copy of a hidden one.
            holder = value.holder = recorder.register(Value(value.reference, value.owner), layout.placement)
            value.reference = copied(value.reference)
        recorder.register(value, layout.placement)
        value.take_snapshot()
        step = Place(
            value.placed, whole, layout, terms, requires_grad, holder.var if holder else None, is_gradient
        )
        index = recorder.begin(step, [describe(tuple(whole.shape), whole.dtype, layout)])
        if recorder.is_skipped(index, []):
            value.lost = True
        else:
            built = recorder.attempt(index, lambda: _build(recorder, index, step, value))
            value.lost = not recorder.agree(index, built is not FAILED)
    recorder.end(index)


def _build(recorder: Recorder, index: int, step: Place, value: Value) -> None:
    whole, layout, rank, target = step.value, step.layout, recorder.link.rank, recorder.target
    if layout.pending and not can_hold(layout.pending, whole.dtype):
        raise NotImplementedError(f"{layout.pending} has no meaning for {whole.dtype}")
    local = whole.new_empty(0) if shards(target) else whole
    if rank in members(layout.placement):
        held = layout.indices(whole.shape, rank)
        # `empty_like` keeps the order in which the dimensions lie in memory.
        local = torch.empty_like(shard(whole, held)).copy_(
            shard(step.terms[layout.index_along("partial", rank)], held)
        )
    if whole.is_conj():
        local = local.resolve_conj().conj_physical().conj()
    piece = Piece(local, tuple(whole.shape), whole.dtype, layout)
    value.target = target.place(
        Piece(copied(local), piece.shape, piece.dtype, layout), whole.stride(), step.requires_grad
    )
    if value.holder:
        value.holder.target, value.target = value.target, target.copy(value.target)
        recorder.edges.note(index, value.holder.placed, value.holder.target)
    recorder.observe(index, value, on_all_ranks=False)
    got = value.piece
    assert got is not None
    if recorder.holds(index) and not (
        got.shape == piece.shape and got.layout == layout and identical(got.local, local)
    ):
        message = f"expected to read back the shard {local.tolist()}, actual {got.local.tolist()}"
        recorder.note(index, "value", message[:500])
