"""`check_model`, which compares a parallelised copy of a model with the plain one, step by step."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from autotest._draw.seeds import rewinding
from autotest._models.arguments import check_training, checked_batches, checked_mesh
from autotest._models.batches import check_divisible
from autotest._models.copies import Template, batches_of_rank_0
from autotest._models.layouts import Layouts
from autotest._models.lockstep import Lockstep, Over
from autotest._models.losses import Loss
from autotest._models.mesh import Axis, Mesh, Role
from autotest._models.parallel import Parallel
from autotest._models.run import ModelRun
from autotest._models.training import Training
from autotest._proxy.case import required_case
from autotest._proxy.running import outside_any_case
from autotest._world import world

__all__ = ["check_model"]


def check_model(
    model: torch.nn.Module,
    parallelize: Callable[[Any, DeviceMesh], torch.nn.Module | Sequence[torch.nn.Module] | None],
    inputs: Any = None,
    *,
    mesh: Mapping[str, int] | None = None,
    data_parallel: str | Sequence[str] | None = None,
    loss: Callable[[Any], torch.Tensor] | None = None,
    optimizer: Callable[[Any], torch.optim.Optimizer] | None = None,
    before_step: Callable[[Any], Any] | None = None,
    steps: int = 1,
    layouts: Mapping[str, Any] | None = None,
    batches: Sequence[Any] | None = None,
    micro_batches: int = 1,
    step: Callable[[Any, Any], Any] | None = None,
    parallel_step: Callable[[Any, Any], Any] | None = None,
    context_parallel: str | None = None,
    compute_dtype: torch.dtype | None = None,
) -> None:
    """Compare a parallelised copy of `model` with the plain one, and report the first layer that diverges.

    Call it in a `@globaltest`. It compares each submodule's output, the loss, the gradients, the buffers and
    the parameters after each optimizer step, on every rank. It fails if the gradient of any trainable element
    could not be compared. `model` itself is left as it is.

    parallelize(model, device_mesh): changes the copy in place, or returns this rank's module or a list of
        them. If it renames, fuses or flattens weights, it is called several times, last on the true weights.
    inputs: the model's arguments, as a tuple or a dict.
    batches: a list of such inputs, one for each optimizer step; instead of `inputs` and `steps`.
    mesh: the axes and their sizes, such as {"dp": 2, "tp": 2}. By default one axis has all ranks.
    data_parallel: the axis, or a tuple of axes, that splits the batch on dimension 0.
    context_parallel: the axis that splits each input on dimension 1.
    loss(output): a scalar. By default the output's `loss`, or else its mean under random weights.
    micro_batches: the parallel side runs forward and backward of `loss / N` on each of this many parts.
    step(model, batch): your own forward and backward, on both sides. It returns the loss, or None.
    parallel_step(model, batch): the same for the parallel side alone, as for `no_sync` or a pipeline.
    before_step(model): runs on both sides after backward, for clipping or for an all-reduce.
    optimizer(parameters): makes one for each side. Without it, no weight changes.
    compute_dtype: the parallel side may compute in this dtype, while it keeps its weights in the model's.
    layouts: the sbp of plain local parameters and outputs by name pattern, or None to leave them out.
    """
    required_case("check_model")
    training = Training(Loss(loss), optimizer, before_step, micro_batches, step, parallel_step, compute_dtype)
    check_training(model, parallelize, training)
    given = checked_batches(inputs, batches, steps)
    run_check(
        model,
        parallelize,
        given,
        checked_mesh(mesh, data_parallel, context_parallel),
        training,
        layouts,
        steps,
    )


def run_check(
    model: torch.nn.Module,
    parallelize: Callable[[Any, DeviceMesh], Any],
    given: Sequence[Any],
    own_mesh: Mesh,
    training: Training,
    layouts: Mapping[str, Any] | None = None,
    steps: int = 1,
) -> None:
    """`check_model`, once its arguments are known to be good. Each batch is taken `steps` times."""
    case = required_case("check_model")
    link, stated = case.recorder.link, Layouts({} if layouts is None else layouts, own_mesh)
    with outside_any_case():
        template = Template(model)
        batches = batches_of_rank_0(given, template, link)
    for batch in batches:
        check_divisible(batch, own_mesh.place(0, 0, training.micro_batches))
    device_mesh = _device_mesh(own_mesh.axes, world.device)

    def plan(copy: torch.nn.Module) -> Parallel:
        returned = parallelize(copy.to(world.device), device_mesh)
        return Parallel(copy if returned is None else returned, template)

    run = ModelRun(Lockstep(case.recorder), template, own_mesh, stated, training)
    case.compared, passed = True, False
    with rewinding(), torch.enable_grad(), outside_any_case(), suppress(Over):
        run.start(plan)
        for batch in batches * steps:
            run.step(batch)
        passed = True
    link.status.restart_clock(case.recorder.limits.timeout)
    case.models.append(run.report(passed))


@functools.cache  # its process groups last as long as the worker
def _device_mesh(axes: tuple[Axis, ...], device: str) -> DeviceMesh:
    names = tuple(axis.name for axis in axes)
    mesh = init_device_mesh(device, tuple(axis.size for axis in axes), mesh_dim_names=names)
    return mesh[names[1:]] if axes[0].role == Role.COPIES else mesh
