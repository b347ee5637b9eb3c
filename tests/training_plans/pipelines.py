"""Pipelines of `torch.distributed.pipelining`."""

import copy

import torch
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe, ScheduleInterleaved1F1B

from autotest import check_model
from training_plans.accumulation import whole_step
from training_plans.nets import Lm, adam, batch, both_ways, cross_entropy, fsdp, summed, tensor_parallel
from training_plans.registry import fault, mistake, right


def cut_down(model, at, count):
    """A stage as torchtitan makes one: a copy of the model without the other stages' layers."""
    stage, each = copy.deepcopy(model), len(model.blocks) // count
    for name in list(stage.blocks):
        if int(name) // each != at:
            del stage.blocks[name]
    stage.embed = stage.embed if at == 0 else None
    stage.norm, stage.head = (stage.norm, stage.head) if at == count - 1 else (None, None)
    return stage


def in_a_row(model, at, count):
    """A stage in which every layer has a new name."""
    layers = [model.embed, *model.blocks.values(), model.norm, model.head]
    return nn.Sequential(*layers[at * len(layers) // count : (at + 1) * len(layers) // count])


def pipeline(dtype, kind, stage_of=cut_down, each=1, change=None, model=None, schedule=(), **options):
    made = {}

    def plan(model, mesh):
        axis, count = mesh["pp"], each * mesh["pp"].size()
        indices = range(axis.get_local_rank(), count, axis.size())
        modules = [stage_of(model, at, count) for at in indices]
        for module in modules if change else ():
            change(module, mesh)
        made["stages"] = stages = [
            PipelineStage(module, at, count, torch.device("cpu"), group=axis.get_group())
            for module, at in zip(modules, indices, strict=True)
        ]
        made["schedule"] = kind(stages if each > 1 else stages[0], 4, cross_entropy, **dict(schedule))
        return modules

    def step(modules, given):
        first, last, losses = made["stages"][0].is_first, made["stages"][-1].is_last, []
        made["schedule"].step(*given[:first], **{"target": given[1], "losses": losses} if last else {})
        return torch.stack(losses).mean() if last else None

    options = {"mesh": {"pp": 2}, "batches": [batch(), batch()], "optimizer": adam} | options
    check_model((model or Lm(4)).to(dtype), plan, step=whole_step, parallel_step=step, **options)


@right(words="micro-batches: S(0), on rank 1")
def gpipe(dtype):
    pipeline(dtype, ScheduleGPipe)


@right()
def one_forward_one_backward_on_renamed_stages(dtype):
    pipeline(dtype, Schedule1F1B, in_a_row)


@right()
def interleaved(dtype):
    pipeline(dtype, ScheduleInterleaved1F1B, each=2)


@right(words="micro-batches: S(0)")
def pipeline_with_dropout(dtype):
    pipeline(dtype, Schedule1F1B, model=Lm(4, residual=0.2, attention=0.1))


@fault("gradient", "head.weight", "4.00 times the reference, the number of micro-batches")
def gradients_are_not_scaled(dtype):
    pipeline(dtype, ScheduleGPipe, schedule={"scale_grads": False})


def in_block(name, hook):
    return lambda stage, mesh: name in stage.blocks and stage.blocks[name].mlp.register_forward_hook(hook)


@fault("value", "blocks.2.mlp", "1.25 times the reference")
def wrong_layer_in_a_later_round(dtype):
    pipeline(
        dtype, ScheduleInterleaved1F1B, each=2, change=in_block("2", lambda _, __, output: output * 1.25)
    )


@fault("gradient", "blocks.1.mlp")
def wrong_backward_in_the_first_stage(dtype):
    pipeline(
        dtype, Schedule1F1B, change=in_block("1", lambda _, __, output: both_ways(output, backward=torch.neg))
    )


@fault("gradient", "embed.weight", "ties it to head.weight")
def tied_weights_on_two_stages(dtype):
    pipeline(dtype, Schedule1F1B, model=Lm(4, tied=True))


@right()
def tied_weights_are_summed_over_the_stages(dtype):
    def sync(stages):
        if isinstance(stages, list):
            weight = (stages[0].embed or stages[0].head).weight
            weight.grad = summed(weight.grad)

    pipeline(dtype, Schedule1F1B, model=Lm(4, tied=True), before_step=sync)


@right(ranks=4, words="micro-batches: S(0), tp: S(2), on ranks 2, 3")
def pipeline_and_tensor_parallel(dtype):
    pipeline(
        dtype,
        Schedule1F1B,
        change=lambda stage, mesh: tensor_parallel(stage, mesh["tp"]),
        mesh={"pp": 2, "tp": 2},
    )


@fault("gradient", "head.weight", "4.00 times the reference", ranks=4)
def gradients_are_not_scaled_under_tensor_parallel(dtype):
    change = lambda stage, mesh: tensor_parallel(stage, mesh["tp"])  # noqa: E731
    pipeline(dtype, ScheduleGPipe, change=change, mesh={"pp": 2, "tp": 2}, schedule={"scale_grads": False})


def three_ways(dtype, hook):
    def change(stage, mesh):
        tensor_parallel(stage, mesh["tp"])
        fsdp(stage, mesh["dp"])
        in_block("2", hook)(stage, mesh)

    pipeline(dtype, Schedule1F1B, change=change, mesh={"pp": 2, "dp": 2, "tp": 2}, data_parallel="dp")


@right(ranks=8)
def pipeline_fsdp_and_tensor_parallel(dtype):
    three_ways(dtype, lambda *_: None)


@fault("gradient", "blocks.2.mlp", ranks=8)
def wrong_backward_on_three_axes(dtype):
    three_ways(dtype, lambda _, __, output: both_ways(output, backward=lambda each: each * 2))


@mistake("a list of modules, which needs a parallel_step")
def stages_without_a_schedule(dtype):
    check_model(Lm(), lambda model, mesh: list(model.blocks.values()), batch())
