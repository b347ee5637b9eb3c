"""Micro-batches, the user's own step, and the gradients of activations."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from autotest import check_model
from training_plans.nets import (
    DP,
    Lm,
    Mlp,
    batch,
    both_ways,
    cross_entropy,
    fsdp,
    own_part,
    summed,
    tensor_parallel,
    two_steps,
)
from training_plans.registry import fault, mistake, right


def ddp(model, mesh):
    return DistributedDataParallel(model, process_group=mesh.get_group())


def whole_step(model, given):
    loss = cross_entropy(model(given[0]), given[1])
    loss.backward()
    return loss.item()


def accumulating(syncs=lambda at: at == 1, divisor=2):
    def step(model, given):
        losses = []
        for at, (ids, labels) in enumerate(zip(*(each.chunk(2) for each in given), strict=True)):
            with nullcontext() if syncs(at) else model.no_sync():
                losses.append(cross_entropy(model(ids), labels))
                (losses[-1] / divisor).backward()
        return sum(losses) / 2

    return step


@right(words="dp: S(0), micro-batches: S(0)")
def micro_batches_under_fsdp(dtype):
    check_model(Lm(tied=True).to(dtype), fsdp, micro_batches=2, **two_steps(), **DP)


@right()
def micro_batches_under_a_made_up_loss(dtype):
    check_model(Lm().to(dtype), tensor_parallel, batch()[0], micro_batches=4)


@right()
def no_sync(dtype):
    check_model(Lm().to(dtype), ddp, step=whole_step, parallel_step=accumulating(), **two_steps(), **DP)


@right()
def scaled_loss(dtype):
    def step(model, given):
        loss = model(**given)["loss"]
        (loss * 1024).backward()
        for each in model.parameters():
            each.grad /= 1024
        return loss

    check_model(
        Lm().to(dtype), fsdp, dict(zip(("x", "labels"), batch(), strict=True)), parallel_step=step, **DP
    )


@fault("gradient", "head.weight", "mean along axis dp")
def no_sync_throughout(dtype):
    check_model(
        Lm().to(dtype), ddp, batch(), step=whole_step, parallel_step=accumulating(lambda at: False), **DP
    )


@fault("gradient", "head.weight", "the number of micro-batches")
def accumulated_without_dividing(dtype):
    check_model(Lm().to(dtype), ddp, batch(), step=whole_step, parallel_step=accumulating(divisor=1), **DP)


def norm_on_own_heads(after_each_micro_batch):
    """The norm sees this rank's half of the MLP, so its gradient needs a sum over the ranks."""

    class NormedMlp(Mlp):
        def __init__(self):
            super().__init__()
            self.act = nn.Sequential(nn.Unflatten(-1, (-1, 4)), nn.RMSNorm(4), nn.Flatten(-2))

    def plan(model, mesh):
        tensor_parallel(model, mesh)
        weight = model.blocks["0"].mlp.act[1].weight
        if after_each_micro_batch:
            weight.register_post_accumulate_grad_hook(lambda each: dist.all_reduce(each.grad))
        else:
            weight.register_hook(summed)

    return Lm(1, NormedMlp), plan


@right()
def each_term_is_reduced_once(dtype):
    model, plan = norm_on_own_heads(False)
    check_model(model.to(dtype), plan, batch(), micro_batches=2)


@fault("gradient", "blocks.0.mlp.act.1.weight")
def what_has_accumulated_is_reduced_again(dtype):
    model, plan = norm_on_own_heads(True)
    check_model(model.to(dtype), plan, batch(), micro_batches=2)


@fault("value", "embed", "in step 2")
def first_batch_is_used_again(dtype):
    seen = []

    def stale(model, given):
        seen.append(given)
        return whole_step(model, seen[0])

    check_model(Lm().to(dtype), fsdp, step=whole_step, parallel_step=stale, **two_steps(), **DP)


def padded_batch():
    ids, labels = batch(4)
    labels[2:, 2:] = -100
    return ids, labels


@right()
def padded_labels_and_a_global_count(dtype):
    def step(model, given):
        loss = 2 * cross_entropy(model(given[0]), given[1], reduction="sum") / summed((given[1] >= 0).sum())
        loss.backward()
        return loss

    check_model(Lm().to(dtype), fsdp, padded_batch(), step=whole_step, parallel_step=step, **DP)


@fault("value|gradient", "loss", "a mean of means; the ranks have 16 and 4 tokens")
def mean_of_means(dtype):
    check_model(Lm().to(dtype), fsdp, padded_batch(), step=whole_step, **DP)


@fault("gradient", "loss", "a mean of means; the ranks have 16 and 4 tokens")
def mean_of_means_in_a_step_without_a_loss(dtype):
    check_model(Lm().to(dtype), fsdp, padded_batch(), step=lambda *given: whole_step(*given) and None, **DP)


class ChunkedHead(nn.Module):
    """It holds this rank's columns, and runs on two chunks of the sequence."""

    def __init__(self, linear, going_back):
        super().__init__()
        self.weight, self.going_back = nn.Parameter(own_part(linear.weight.detach(), 0)), going_back

    def forward(self, x):
        chunks = both_ways(x, backward=self.going_back).chunk(2, 1)
        return torch.cat([each @ self.weight.T for each in chunks], 1)


def with_chunked_head(dtype, going_back):
    def plan(model, mesh):
        model.head = ChunkedHead(model.head, going_back)

    check_model(Lm().to(dtype), plan, batch()[0])


@right()
def hidden_state_gets_its_sum(dtype):
    with_chunked_head(dtype, summed)


@fault("gradient", "head", "the gradient of norm.weight is wrong")
def hidden_state_keeps_a_term(dtype):
    with_chunked_head(dtype, torch.clone)


@fault("gradient", "blocks.1.attention.k", "the backward of blocks.1.attention.k")
def one_of_three_takers_hands_back_too_much(dtype):
    def plan(model, mesh):
        tensor_parallel(model, mesh)
        hook = lambda _, args: both_ways(args[0], backward=lambda each: each * 8)  # noqa: E731
        model.blocks["1"].attention.k.register_forward_pre_hook(hook, prepend=True)

    check_model(Lm().to(dtype), plan, batch())


@fault("gradient", "blocks.1.mlp.act", "hands to its input[0]")
def wrong_backward_of_an_activation(dtype):
    def plan(model, mesh):
        fsdp(model, mesh)
        hook = lambda _, __, output: both_ways(output, backward=lambda each: each.roll(1, -1))  # noqa: E731
        model.blocks["1"].mlp.act.register_forward_hook(hook)

    check_model(Lm().to(dtype), plan, batch(), **DP)


@fault("gradient", "blocks.0.mlp", "hands to the output of blocks.0.mlp.act")
def wrong_backward_between_two_modules(dtype):
    class Leaky(Mlp):
        def forward(self, x):
            return self.down(both_ways(self.act(self.up(x)), backward=torch.relu))

    def plan(model, mesh):
        model.blocks["0"].mlp.__class__ = Leaky

    check_model(Lm().to(dtype), plan, batch())


def with_input_gradient(dtype, hook):
    def plan(model, mesh):
        parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        model.up.register_forward_pre_hook(hook, prepend=True)

    check_model(
        Mlp().to(dtype), plan, torch.randn(4, 8, 16, dtype=dtype, requires_grad=True), micro_batches=2
    )


@right()
def gradient_of_the_input(dtype):
    with_input_gradient(dtype, lambda _, args: None)


@fault("gradient", "up", "2.00 times the reference")
def gradient_of_the_input_is_summed_twice(dtype):
    with_input_gradient(dtype, lambda _, args: both_ways(args[0], backward=summed))


@mistake("either inputs or batches, not both")
def inputs_and_batches(dtype):
    check_model(Lm(), fsdp, batch(), batches=[batch()])


@mistake("as inputs, or as batches")
def neither_inputs_nor_batches(dtype):
    check_model(Lm(), fsdp)


@mistake("each rank's part of the batch has 3 rows, which 2 micro-batches cannot share evenly")
def micro_batches_that_do_not_divide(dtype):
    check_model(Lm(), fsdp, batches=[batch(), batch(6)], micro_batches=2, **DP)


@mistake("step has left no gradient in the plain model; it must run backward")
def step_without_backward(dtype):
    check_model(Lm(), fsdp, batch(), step=lambda model, given: model(*given)["loss"])


@mistake("parallel_step ran no backward pass")
def parallel_step_without_backward(dtype):
    check_model(Lm(), fsdp, batch(), parallel_step=lambda model, given: model(*given)["loss"])


@mistake("the loss does not depend on any trainable weight")
def detached_loss(dtype):
    check_model(Lm(), fsdp, batch(), loss=lambda output: output["loss"].detach())


@mistake("leave out micro_batches=2")
def micro_batches_and_a_step(dtype):
    check_model(Lm(), fsdp, batch(), step=whole_step, micro_batches=2)


@mistake("the plain side needs the same loss")
def parallel_step_without_a_loss(dtype):
    check_model(Lm(), fsdp, batch()[0], parallel_step=whole_step)


@mistake("the plain side runs on rank 0 alone, but its step, loss or before_step entered allreduce")
def collective_in_a_step_for_both_sides(dtype):
    check_model(Lm(), fsdp, batch(), step=lambda *given: summed(torch.tensor(whole_step(*given))))
