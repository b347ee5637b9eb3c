"""Mixed precision with master weights, and blocks that are compiled whole."""

import torch
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy

from autotest import check_model
from training_plans.accumulation import ddp, whole_step
from training_plans.masks import seeded_by_rank, with_dropout
from training_plans.nets import DP, Lm, adam, batch, fsdp, tensor_parallel, two_steps
from training_plans.registry import fault, mistake, right
from training_plans.weights import flattened


def low(dtype):
    """The weights are in float32 in all these plans, so `dtype` only picks one of the two half precisions."""
    return torch.bfloat16 if dtype == torch.bfloat16 else torch.float16


def mixed(dtype):
    policy = MixedPrecisionPolicy(param_dtype=low(dtype), reduce_dtype=torch.float32)
    return lambda model, mesh: fsdp(model, mesh, mp_policy=policy)


@right()
def fsdp_with_master_weights(dtype):
    check_model(Lm(), mixed(dtype), compute_dtype=low(dtype), micro_batches=2, **two_steps(), **DP)


@right()
def flat_master_weights(dtype):
    plan = flattened(mixed_precision=MixedPrecision(*[low(dtype)] * 3))
    check_model(Lm(), plan, compute_dtype=low(dtype), **two_steps(), **DP)


@right()
def autocast(dtype):
    def step(model, given):
        with torch.autocast("cpu", low(dtype)):
            loss = model(*given)["loss"]
        loss.backward()
        return loss

    check_model(Lm(), ddp, step=whole_step, parallel_step=step, compute_dtype=low(dtype), **two_steps(), **DP)


@fault("dtype", "embed", "compute_dtype")
def mixed_precision_that_was_not_asked_for(dtype):
    check_model(Lm(), mixed(dtype), batch(), **DP)


@fault("dtype", "embed.weight", "as parallelize left it")
def no_master_weights(dtype):
    check_model(
        Lm(), lambda model, mesh: fsdp(model.to(low(dtype)), mesh), batch(), compute_dtype=low(dtype), **DP
    )


@fault("value", "embed.weight", "the parameter embed.weight")
def master_weights_are_rounded(dtype):
    def optimizer(parameters):
        def round_them(made, *_):
            for each in made.param_groups[0]["params"]:
                if hasattr(each, "device_mesh"):
                    each.data.copy_(each.to(low(dtype)))

        (made := adam(parameters)).register_step_post_hook(round_them)
        return made

    check_model(Lm(), mixed(dtype), batch(), optimizer=optimizer, compute_dtype=low(dtype), **DP)


@fault("value", "blocks.1.mlp.up", "1.25 times the reference")
def a_quarter_off_in_mixed_precision(dtype):
    def plan(model, mesh):
        mixed(dtype)(model, mesh)
        model.blocks["1"].mlp.up.register_forward_hook(lambda _, __, output: output * 1.25)

    check_model(Lm(), plan, batch(), compute_dtype=low(dtype), **DP)


@mistake("compute_dtype must be a floating-point dtype")
def compute_dtype_by_name(dtype):
    check_model(Lm(), fsdp, batch(), compute_dtype="bfloat16")


def compiled(model, mesh, split=tensor_parallel):
    """Both ways to compile a module."""
    torch.compiler.reset()
    split(model, mesh)
    model.blocks["0"] = torch.compile(model.blocks["0"], backend="aot_eager", fullgraph=True)
    model.blocks["1"].compile(backend="aot_eager", fullgraph=True)


@right(words="replaced, compiled or not run")
def compiled_blocks(dtype):
    check_model(Lm().to(dtype), compiled, **two_steps())


@right(words="replaced, compiled or not run")
def compiled_blocks_with_dropout(dtype):
    def plan(model, mesh):
        compiled(model, mesh, lambda *_: None)
        return ddp(model, mesh)

    check_model(with_dropout().to(dtype), seeded_by_rank(plan), batch(), **DP)


def compiled_with(hook):
    def split(model, mesh):
        for block in model.blocks.values():  # dynamo would run the second with the graph of the first
            block.mlp.register_forward_hook(hook)

    return lambda model, mesh: compiled(model, mesh, split)


@fault("value", "blocks.0")
def wrong_layer_in_a_compiled_block(dtype):
    check_model(Lm().to(dtype), compiled_with(lambda _, __, output: output * 2), batch())


@fault("gradient", "blocks.1|blocks.1.mlp.down.weight")
def wrong_backward_in_a_compiled_block(dtype):
    check_model(
        Lm().to(dtype), compiled_with(lambda _, __, output: 3 * output.detach() - 2 * output), batch()
    )
