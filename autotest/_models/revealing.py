"""Weights and batches that show the faults which the user's own may hide.

A zero matrix hides the gradient of all before it, a bias of zeros may be cut wrongly without harm, and a row
of an embedding that no token uses gets no gradient on either side.
"""

import itertools
import math
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from autotest._compare.rows import Row
from autotest._models.template import Template
from autotest._recording.batches import part_of
from autotest._recording.capture.values import map_tensors, tensors_in
from autotest._recording.capture.work import Lookup
from autotest._recording.format import Recording, Status
from autotest._recording.mesh import Coordinates, Mesh

MOST_BATCHES = 2
SHRINKING = 2.0**-20  # exact in any dtype but float16, and enough to leave clipping idle
_LEAST_MOVE, _MOST_MOVE = 0.1, 0.3
_PADDED_TO = (1, 64, 128)  # a plan may round the rows of each shard up to a multiple of these

NewInputs = dict[str, Any]  # by the path of an input, its new elements as nested lists


def _constant_elements(values: torch.Tensor, is_parameter: bool) -> torch.Tensor | None:
    """Which elements are as an initialiser left them. A buffer with other numbers may be a mask."""
    if not values.is_floating_point() or values.element_size() < 2 or not values.numel():
        return None
    first = values.flatten()[0]
    if (values == first).all():
        is_movable = first.isfinite() if is_parameter else first == 0 or first == 1
        return values == first if is_movable else None
    if not is_parameter:
        return None
    zeros_and_ones = (values == 0) | (values == 1)
    return zeros_and_ones if 3 * int(zeros_and_ones.sum()) >= values.numel() else None


def moved_weights(template: Template, names: Collection[str]) -> dict[str, torch.Tensor]:
    """New values for those of these weights that are constant. Only a zero may change its sign."""
    moved = {}
    for name, values in template.values.items():
        if name in names and (where := _constant_elements(values, name in template.parameters)) is not None:
            generator, shape = np.random.default_rng(zlib.crc32(name.encode())), tuple(values.shape)
            steps = generator.uniform(_LEAST_MOVE, _MOST_MOVE, shape) * generator.choice([-1, 1], shape)
            steps = torch.as_tensor(steps, dtype=torch.float32)
            if values.ndim > 1:  # so that a wide matrix does not blow its input up
                steps *= min(1.0, 5 / math.sqrt(values[0].numel()))
            size = values.abs().float()
            is_small = (size > 0) & (size <= _MOST_MOVE)
            steps = torch.where(is_small, steps.abs() * values.sign(), steps * size.clamp(min=1))
            moved[name] = torch.where(where, (values + steps).to(values.dtype), values)
    return moved


def not_carried_over(
    rows: Sequence[Row], run: Recording, template: Template, moved: Collection[str]
) -> list[str]:
    """The moved weights that the parallel model has as before, since the plan sets or loads them itself.

    One that holds the new numbers in a wrong place is not among them: that is a fault.
    """
    found = []
    for row in rows:
        if (name := template.first_name[row.name]) in moved and row.status != Status.RIGHT:
            seen, old = run.steps[0].tensors[row.phase].get(row.tensor.key), template.values[name].unique()
            pieces = [piece for own in seen.pieces.values() for piece in own] if seen else []
            if all(torch.isin(piece.to(old.dtype), old).all() for piece in pieces):
                found.append(name)
    return found


def _rows_by_interest(lookup: Lookup, mesh: Mesh) -> Iterator[int]:
    """First those at the edges of any shard, and those that are at the padding row's place in theirs."""
    counts = {mesh.size, *(axis.size for axis in mesh.axes)}
    for count, multiple in itertools.product(sorted(counts), _PADDED_TO):
        for size in sorted(
            {lookup.rows // count, math.ceil(lookup.rows / (count * multiple)) * multiple} - {0}
        ):
            for start in range(0, lookup.rows, size):
                yield from (start, start - 1, min(start + size, lookup.rows) - 1)
                yield from () if lookup.padding is None else (start + lookup.padding % size,)
    yield from np.random.default_rng(0).permutation(lookup.rows).tolist()


def _are_positions(ids: torch.Tensor) -> bool:
    return ids.ndim > 0 and ids.shape[-1] > 2 and float((ids.diff() == 1).float().mean()) > 0.5


def unused_tokens(
    batches: Sequence[Any], lookups: Mapping[str, Lookup], mesh: Mesh, places: list[Coordinates]
) -> list[NewInputs]:
    """Changes to the first batch, so that it uses the rows that none of the batches does.

    Each part of the batch gets the same new ids in the same places. So if the model masks some id, the parts
    still have equal numbers of tokens, as a mean of their means needs.
    """
    found: list[NewInputs] = [{} for _ in range(MOST_BATCHES)]
    inputs, generator = dict(tensors_in(batches[0])), np.random.default_rng(0)
    for path, lookup in {
        path: lookups[path] for path in {id(inputs[p]): p for p in lookups}.values()
    }.items():
        if _are_positions(inputs[path]) or not inputs[path].numel():
            continue
        given = (ids for batch in batches for other, ids in tensors_in(batch) if other == path)
        used = {row for ids in given for row in ids.unique().tolist()}
        rows = (row for row in _rows_by_interest(lookup, mesh) if 0 <= row < lookup.rows and row not in used)
        unused = list(dict.fromkeys(rows))
        for tokens in found:
            copy = map_tensors(torch.clone, batches[0])
            parts = [dict(tensors_in(part_of(copy, place)))[path] for place in places]
            is_free = torch.stack(
                [part != (-1 if lookup.padding is None else lookup.padding) for part in parts]
            )
            free = is_free.all(0).flatten().nonzero().flatten()
            now, unused = unused[: len(free)], unused[len(free) :]
            if not now:
                break
            # Twice each if there is room, since a token in the last position may get no gradient.
            spots = free[generator.permutation(len(free))[: 2 * len(now)]]
            for part in parts:
                new = torch.tensor(now * 2, dtype=part.dtype)[: len(spots)]
                part.copy_(part.flatten().index_put((spots,), new).view_as(part))
            tokens[path] = dict(tensors_in(copy))[path].tolist()
    return [tokens for tokens in found if tokens]


def varied_input(batch: Any) -> NewInputs:
    """Random numbers for a first input that is constant. Any other may be a mask or a state."""
    for path, tensor in tensors_in(batch)[:1]:
        if tensor.is_floating_point() and tensor.ndim > 1 and len(tensor.unique()) == 1:
            return {path: np.random.default_rng(0).standard_normal(tuple(tensor.shape)).tolist()}
    return {}


def with_inputs(batch: Any, new: NewInputs) -> Any:
    """Labels that are the very same tensor as the ids change with them."""
    changed = map_tensors(lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad), batch)
    for path, tensor in tensors_in(changed):
        if path in new:
            tensor.detach().copy_(torch.tensor(new[path]))
    return changed


def with_idle_clipping(before_step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Clipping that acts gives the same gradients whatever their scale was, so it hides a wrong one."""

    def shrinking_first(model: Any) -> Any:
        parts = model if isinstance(model, list | tuple) else [model]
        for parameter in dict.fromkeys(parameter for part in parts for parameter in part.parameters()):
            if parameter.grad is not None:
                parameter.grad.mul_(SHRINKING)
        return before_step(model)

    return shrinking_first
