"""`check_model`: its arguments, the mesh, and the table of layers that it leaves for the reports."""

import copy
import functools
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from autotest._draw.seeds import rewinding
from autotest._engine.transport import take_from_rank_0
from autotest._models.comparison import Row
from autotest._models.layers import plain_names
from autotest._models.lockstep import Lockstep, Over
from autotest._models.losses import Axis, Loss, batch_of_rank
from autotest._models.plain import Plain, Training
from autotest._models.readings import COPIES, Layouts
from autotest._models.run import ModelRun
from autotest._program.modules import named_tensors, with_tensors
from autotest._program.tree import leaves, map_leaves
from autotest._proxy.case import required_case
from autotest._proxy.running import UsageError, outside_any_case
from autotest._ranks.link import Level, Link
from autotest._world import world

__all__ = ["check_model"]


def check_model(
    model: torch.nn.Module,
    parallelize: Callable[[Any, DeviceMesh], torch.nn.Module | None],
    inputs: Any,
    *,
    mesh: Mapping[str, int] | None = None,
    data_parallel: str | None = None,
    loss: Callable[[Any], torch.Tensor] | None = None,
    optimizer: Callable[[Any], torch.optim.Optimizer] | None = None,
    before_step: Callable[[Any], Any] | None = None,
    steps: int = 1,
    layouts: Mapping[str, Any] | None = None,
) -> None:
    """Compare a parallelised copy of `model` with the plain one, and report the first layer that diverges.

    Call it in a `@globaltest`. It compares each submodule's output, the loss, the gradients, the buffers and
    the parameters after each optimizer step, on every rank. `model` itself is left as it is.

    parallelize(model, device_mesh): changes the copy in place, or returns the parallel model.
    inputs: the model's arguments, as a tuple or a dict.
    mesh: the axes and their sizes, such as {"dp": 2, "tp": 2}. By default one axis has all ranks.
    data_parallel: the axis that splits the batch, on dimension 0.
    loss(output): a scalar. By default the output's `loss`, or else its mean under random weights.
    optimizer(parameters): makes one for each side. Without it, no weight changes.
    before_step(model): runs on both sides after backward, for clipping or for an all-reduce.
    layouts: the sbp of plain local parameters and outputs by name pattern, or None to leave them out.
    """
    case = required_case("check_model")
    _check_arguments(
        model, inputs, steps, parallelize=parallelize, loss=loss, optimizer=optimizer, before_step=before_step
    )
    link, sizes = case.recorder.link, _mesh_sizes(mesh, data_parallel)
    axes = _axes(sizes, data_parallel, link.rank)
    stated = Layouts({} if layouts is None else layouts, axes, plain_names(model))
    with outside_any_case():
        model, inputs = _own_copies(model, inputs, link)
    batch = batch_of_rank(inputs, next((axis for axis in axes if axis.splits_batch), None))
    batch = map_leaves(lambda leaf: leaf.to(world.device) if isinstance(leaf, torch.Tensor) else leaf, batch)
    device_mesh = _device_mesh(tuple(sizes.items()), world.device)

    def parallelized() -> torch.nn.Module:
        returned = parallelize(model.to(world.device), device_mesh)
        if not isinstance(returned, torch.nn.Module | None):
            raise UsageError(f"check_model: parallelize must return a module or None, got {returned!r}")
        return model if returned is None else returned

    training = Training(Loss(loss), optimizer, before_step)
    run = ModelRun(Lockstep(case.recorder), model, axes, stated, training)
    case.compared = True
    with rewinding(), torch.enable_grad(), suppress(Over):
        run.start(lambda alive: Plain(copy.deepcopy(model), inputs, training, alive), parallelized)
        for _ in range(steps):
            run.step(batch)
    link.status.restart_clock(case.recorder.limits.timeout)
    mesh_of_user = {name: size for name, size in sizes.items() if name != COPIES}
    case.models.append(
        {"model": run.title, "mesh": mesh_of_user, "layers": list(map(_reported, run.rows.values()))}
    )


def _reported(row: Row) -> dict[str, Any]:
    def number(value: float | None) -> float | str | None:
        return value if value is None else float(f"{value:.3g}") if math.isfinite(value) else "inf"

    fields = {name: getattr(row, name) for name in ("name", "what", "step", "status", "layout", "note")}
    return fields | {"error": number(row.error), "allowed": number(row.allowed)}


def _check_arguments(model: Any, inputs: Any, steps: Any, **functions: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"check_model: model must be a torch.nn.Module, got {model!r}")
    if not isinstance(inputs, tuple | list | Mapping | torch.Tensor):
        raise UsageError(
            f"check_model: inputs must be a tuple or a dict of the model's arguments, got {inputs!r}"
        )
    if type(steps) is not int or steps < 1:
        raise UsageError(f"check_model: steps must be a positive integer, got steps={steps!r}")
    for name, function in functions.items():
        if not callable(function) and (function is not None or name == "parallelize"):
            raise UsageError(f"check_model: {name} must be a function, got {name}={function!r:.80}")


def _mesh_sizes(mesh: Any, data_parallel: str | None) -> dict[str, int]:
    """Ranks that the mesh leaves over run copies of it."""
    mesh = {data_parallel or "tp": world.size} if mesh is None else mesh
    named = isinstance(mesh, Mapping) and all(isinstance(name, str) and name != COPIES for name in mesh)
    if not (mesh and named and all(type(size) is int and size > 0 for size in mesh.values())):
        raise UsageError(f"check_model: mesh must be like {{'dp': 2, 'tp': 2}}, got mesh={mesh!r}")
    if data_parallel is not None and data_parallel not in mesh:
        raise UsageError(f"check_model: data_parallel={data_parallel!r} is not among the axes {list(mesh)}")
    ranks = math.prod(mesh.values())
    if world.size % ranks:
        raise UsageError(
            f"check_model: mesh={dict(mesh)} needs {ranks} ranks or a multiple, and the run has "
            f"{world.size}; @globaltest(min_ranks={ranks}) skips the test on fewer"
        )
    return ({COPIES: world.size // ranks} if ranks < world.size else {}) | dict(mesh)


def _axes(sizes: dict[str, int], data_parallel: str | None, rank: int) -> list[Axis]:
    place = torch.unravel_index(torch.tensor(rank), tuple(sizes.values()))
    return [
        Axis(name, sizes[name], int(at), name == data_parallel) for name, at in zip(sizes, place, strict=True)
    ]


@functools.cache  # its process groups last as long as the worker
def _device_mesh(sizes: tuple[tuple[str, int], ...], device: str) -> DeviceMesh:
    names, shape = zip(*sizes, strict=True)
    mesh = init_device_mesh(device, shape, mesh_dim_names=names)
    return mesh[names[1:]] if names[0] == COPIES else mesh


def _own_copies(model: torch.nn.Module, inputs: Any, link: Link) -> tuple[torch.nn.Module, Any]:
    """Plain CPU copies with rank 0's numbers, since a model made on import differs on each rank."""

    def plain(leaf: Any) -> Any:
        return (
            getattr(leaf, "reference", leaf).detach().cpu().clone()
            if isinstance(leaf, torch.Tensor)
            else leaf
        )

    originals, tensors = named_tensors(model), dict[int, torch.Tensor]()
    for name, each in originals.items():
        if type(each).__name__ == "DTensor" or torch.nn.parameter.is_lazy(each) or each.is_meta:
            raise UsageError(f"check_model: model must be plain and have its weights, unlike {name}")
        is_parameter = isinstance(each, torch.nn.Parameter)
        tensors[id(each)] = (
            torch.nn.Parameter(plain(each), each.requires_grad) if is_parameter else plain(each)
        )
    shell = with_tensors(model, {name: tensors[id(each)] for name, each in originals.items()})
    model = copy.deepcopy(shell, {id(each): each for each in tensors.values()})
    inputs = (inputs,) if isinstance(inputs, torch.Tensor) else inputs
    inputs = map_leaves(plain, dict(inputs) if isinstance(inputs, Mapping) else tuple(inputs))
    shared = [*tensors.values(), *(leaf for _, leaf in leaves(inputs) if isinstance(leaf, torch.Tensor))]
    shapes = link.exchange(Level.STEP, "check_model", [f"{each.dtype} {each.shape}" for each in shared])
    if other := [rank for rank, each in shapes.items() if each != shapes[0]]:
        raise UsageError(
            f"check_model: the model or the inputs have other shapes on rank {other[0]} than on rank 0"
        )
    for tensor in shared:
        take_from_rank_0(link, tensor)
    return model, inputs
