"""Check the arguments of `check_model`, and put them into the form that a run needs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from autotest._core.world import world
from autotest._models.drawn import Unfit
from autotest._models.training import Training
from autotest._proxy.tensors.running import UsageError
from autotest._recording.batches import has_sequence, rows_of
from autotest._recording.capture.values import tensors_in
from autotest._recording.mesh import COPIES, Axis, Coordinates, Mesh, Role

MOST_STEPS = 10_000


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise UsageError(f"check_model: {message}")


def _check_count(name: str, count: Any) -> None:
    _require(type(count) is int and count > 0, f"{name} must be a positive integer, got {name}={count!r}")


def checked_batches(inputs: Any, batches: Any, steps: Any) -> list[Any]:
    """The distinct batches, each of which is used for `steps` steps."""
    _check_count("steps", steps)
    _require(steps <= MOST_STEPS, f"steps may be at most {MOST_STEPS:,}, got steps={steps:,}")
    _require(inputs is None or batches is None, "give either inputs or batches, not both")
    _require(inputs is not None or batches is not None, "give the model's arguments as inputs, or as batches")
    if batches is not None:
        _require(steps == 1, f"there is one step for each of the batches, so leave out steps={steps}")
        _require(
            isinstance(batches, list | tuple) and batches,
            f"batches must be a list with the inputs of each step, got {batches!r:.80}",
        )
    for at, batch in enumerate(batches or [inputs]):
        name = f"batches[{at}]" if batches else "inputs"
        _require(
            isinstance(batch, tuple | list | Mapping | torch.Tensor),
            f"{name} must be a tuple or a dict of the model's arguments, got {batch!r:.80}",
        )
    return list(batches or [inputs])


def check_training(model: Any, parallelize: Any, training: Training) -> None:
    _require(isinstance(model, torch.nn.Module), f"model must be a torch.nn.Module, got {model!r:.80}")
    optional = {
        name: getattr(training, name) for name in ("optimizer", "before_step", "step", "parallel_step")
    }
    for name, function in {"parallelize": parallelize, "loss": training.loss.function, **optional}.items():
        is_left_out = function is None and name != "parallelize"
        _require(callable(function) or is_left_out, f"{name} must be a function, got {name}={function!r:.80}")
    _check_count("micro_batches", training.micro_batches)
    _require(
        training.micro_batches == 1 or not training.own_step,
        f"{training.own_step_name} gets this rank's whole part of the batch and cuts it itself, so leave out "
        f"micro_batches={training.micro_batches}",
    )
    _require(not (training.step and training.loss.function), "step computes its own loss, so leave out loss")
    dtype = training.compute_dtype
    _require(
        dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize > 1),
        f"compute_dtype must be a floating-point dtype such as torch.bfloat16, got compute_dtype={dtype!r}",
    )


def checked_mesh(mesh: Any, data_parallel: Any, context_parallel: Any) -> Mesh:
    """Ranks that the mesh leaves over run copies of it."""
    data: Sequence[Any] = data_parallel if isinstance(data_parallel, tuple | list) else [data_parallel]
    named = [("data_parallel", name, Role.DATA) for name in data if name is not None]
    if context_parallel is not None:
        named.append(("context_parallel", context_parallel, Role.CONTEXT))
    for argument, name, _ in named:
        _require(isinstance(name, str), f"{argument} must name an axis of the mesh, got {name!r}")
    roles = {name: role for _, name, role in named}
    _require(len(roles) == len(named), "data_parallel and context_parallel name an axis twice")
    _require(mesh is not None or len(roles) < 2, f"the axes {list(roles)} need a mesh that gives their sizes")
    mesh = {next(iter(roles), "tp"): world.size} if mesh is None else mesh
    _require(
        isinstance(mesh, Mapping)
        and mesh
        and all(isinstance(name, str) and name != COPIES for name in mesh)
        and all(type(size) is int and size > 0 for size in mesh.values()),
        f"mesh must be like {{'dp': 2, 'tp': 2}}, got mesh={mesh!r}",
    )
    for argument, name, _ in named:
        _require(name in mesh, f"{argument}={name!r} is not among the axes {list(mesh)}")
    ranks = math.prod(mesh.values())
    _require(
        world.size % ranks == 0,
        f"mesh={dict(mesh)} needs {ranks} ranks or a multiple, and the run has {world.size}; "
        f"@globaltest(min_ranks={ranks}) skips the test on fewer",
    )
    copies = [Axis(COPIES, world.size // ranks, Role.COPIES)] if ranks < world.size else []
    return Mesh([*copies, *(Axis(name, size, roles.get(name, Role.MODEL)) for name, size in mesh.items())])


def _sharers(axis: Axis) -> str:
    if axis.role == Role.MICRO:
        return f"{axis.size} micro-batches"
    return f"the {axis.size} ranks of axis {axis.name}"


def check_divisible(batch: Any, place: Coordinates) -> None:
    rows, whose = rows_of(batch), "the batch"
    for axis, _ in place:
        if axis.role == Role.CONTEXT:
            _check_sequences(batch, axis)
        elif axis.splits_batch and axis.size > 1:
            if not rows or rows % axis.size:
                raise Unfit(
                    f"check_model: {whose} has {rows or 'no'} rows, which {_sharers(axis)} cannot share "
                    "evenly; the mean of their means would not be the batch's mean"
                )
            rows, whose = rows // axis.size, "each rank's part of the batch"


def _check_sequences(batch: Any, axis: Axis) -> None:
    lengths = {path: leaf.shape[1] for path, leaf in tensors_in(batch) if has_sequence(leaf)}
    if not lengths:
        raise Unfit(f"check_model: no input has a dimension 1 for axis {axis.name} to split")
    for path, length in lengths.items():
        if length % axis.size:
            raise Unfit(
                f"check_model: inputs{path} has length {length} on dimension 1, which {_sharers(axis)} "
                "cannot share evenly; context_parallel needs a length that divides"
            )
