"""`check_model`, which compares a parallelised copy of a model with the plain one, step by step."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from autotest._compare.assembling.layouts import Layouts
from autotest._core.objects.modules import move_to
from autotest._core.world import world
from autotest._models.arguments import check_divisible, check_training, checked_batches, checked_mesh
from autotest._models.checking import ModelCheck
from autotest._models.drawn import described_inputs, drawn_text, rejecting_unfit, with_values_drawn
from autotest._models.lockstep import Lockstep, Over
from autotest._models.losses import Loss, Reach
from autotest._models.parallel.locating import Locator
from autotest._models.parallel.model import ParallelModel
from autotest._models.reference.host import Host
from autotest._models.run import CheckParts
from autotest._models.summary import Summary
from autotest._models.template import Template, batches_of_rank_0
from autotest._models.training import Training
from autotest._proxy.case import required_case
from autotest._proxy.tensors.running import outside_any_case
from autotest._recording.mesh import Axis, Mesh, Role
from autotest._recording.storage import save

__all__ = ["check_model"]


@with_values_drawn
def check_model(
    model: torch.nn.Module,
    parallelize: Callable[[Any, DeviceMesh], torch.nn.Module | Sequence[torch.nn.Module] | None],
    inputs: Any = None,
    *,
    mesh: Mapping[str, int] | None = None,
    data_parallel: str | Sequence[str] | None = None,
    loss: Callable[[Any], torch.Tensor] | None = None,
    optimizer: Callable[[Any], torch.optim.Optimizer | tuple[torch.optim.Optimizer, Any]] | None = None,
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

    On every rank it compares each submodule's output, all that the model returns or changes, the loss, the
    gradients, the optimizer, and the weights after each step. It then runs again with constant weights moved
    and with unused token ids, since zeros hide faults. It fails if it could not compare what it should have,
    or if the plan splits nothing. `model` itself is left as it is.

    In a `@globaltest` it runs once. In an `@autotest` body it runs for each case, any argument may be drawn,
    and a finding is shrunk.

    parallelize(model, device_mesh): changes the copy in place, or returns this rank's module or a list of
        them. It may be called several times. The steps that follow a call are on the model of that call.
    inputs: the model's arguments, as a tuple or a dict.
    batches: a list of such inputs, one for each optimizer step; instead of `inputs` and `steps`.
    mesh: the axes and their sizes, such as {"dp": 2, "tp": 2}. By default one axis has all ranks.
    data_parallel: the axis, or a tuple of axes, that splits the batch on dimension 0.
    context_parallel: the axis that splits each input on dimension 1.
    loss(output): a scalar. By default the output's `loss`, plus the other outputs under random weights.
    micro_batches: the parallel side runs forward and backward of `loss / N` on each of this many parts.
    step(model, batch): your own forward and backward, on both sides. It returns the loss, or None.
        Or it generates, and returns the tokens. The plain side then follows the parallel one's tokens.
    parallel_step(model, batch): the same for the parallel side alone, as for `no_sync` or a pipeline.
    before_step(model): runs on both sides after backward, as for clipping. Its result is compared.
    optimizer(parameters): makes one for each side, or the pair (optimizer, scheduler). Without it, no weight
        changes.
    compute_dtype: the parallel side may compute in this dtype, while it keeps its weights in the model's.
    layouts: the sbp of plain local parameters and outputs by name pattern, or None to leave them out.
    """
    training = Training(Loss(loss), optimizer, before_step, micro_batches, step, parallel_step, compute_dtype)
    check_training(model, parallelize, training)
    given = checked_batches(inputs, batches, steps)
    own_mesh = checked_mesh(mesh, data_parallel, context_parallel)
    with rejecting_unfit(required_case("check_model")):
        run_check(model, parallelize, given, own_mesh, training, layouts, steps)


def run_check(
    model: torch.nn.Module,
    parallelize: Callable[[Any, DeviceMesh], Any],
    given: Sequence[Any],
    mesh: Mesh,
    training: Training,
    layouts: Mapping[str, Any] | None = None,
    steps: int = 1,
    *,
    reports_all: bool = False,
    record_in: Path | None = None,
) -> None:
    """`check_model`, once its arguments are known to be good. Each batch is taken `steps` times.

    Rank 0 saves the recordings of the run as it was given under `record_in`, as `expected` and `actual`.
    """
    case = required_case("check_model")
    ranks, stated = Lockstep(case.recorder), Layouts({} if layouts is None else layouts, mesh)
    with outside_any_case():
        template = Template(model)
        host, batches = Host(model, template), batches_of_rank_0(given, template, ranks.link)
        for batch in batches:
            check_divisible(batch, mesh.place(0, 0, training.micro_batches))
        if not case.recorder.limits.lockstep:  # which only a @globaltest has
            ranks.inputs, ranks.drawn = described_inputs(batches[0], mesh), drawn_text(template, case.choices)
    device_mesh = _device_mesh(mesh.axes, world.device)
    if training.parallel_step:  # which computes the model's own loss, and knows nothing of ours
        training = replace(training, loss=replace(training.loss, reach=Reach.OWN_LOSS))

    def plan(copy: torch.nn.Module) -> ParallelModel:
        returned = parallelize(move_to(copy, world.device), device_mesh)
        return ParallelModel(copy if returned is None else returned, template)

    locator, summary = Locator(ranks, plan, stated, bool(training.step)), Summary(template, mesh)
    parts = CheckParts(ranks, mesh, stated, host, locator, summary, reports_all, record_in is not None)
    check, case.compared, passed = ModelCheck(parts, template, training, batches), True, False
    with torch.enable_grad(), outside_any_case(), suppress(Over):
        check.run_as_given(steps)
        if training.adds_inputs:
            check.run_with_revealing_inputs()
        check.require_coverage()
        passed = True
    ranks.link.status.restart_clock(case.recorder.limits.timeout)
    case.models.append(summary.in_report(passed))
    if record_in is not None and ranks.link.rank == 0:
        for name, recording in zip(("expected", "actual"), check.recordings, strict=True):
            save(recording, record_in / name)


@functools.cache  # its process groups last as long as the worker
def _device_mesh(axes: tuple[Axis, ...], device: str) -> DeviceMesh:
    names = tuple(axis.name for axis in axes)
    mesh = init_device_mesh(device, tuple(axis.size for axis in axes), mesh_dim_names=names)
    return mesh[names[1:]] if axes[0].role == Role.COPIES else mesh
