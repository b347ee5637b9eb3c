"""All that a model hands back or changes: objects, numbers, arguments and attributes."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

from autotest import check_model
from training_plans.accumulation import ddp, whole_step
from training_plans.nets import DP, WIDTH, Lm, Mlp, batch, both_ways, fsdp, split_by_hand, summed
from training_plans.registry import fault, mistake, right

ALONE = "an all-reduce is missing"


class Sealed:
    __slots__ = ("content",)

    def __init__(self, content):
        self.content = content


@dataclass
class Cache:
    keys: torch.Tensor
    width: int


class Telling(Mlp):
    """It also tells how large its hidden units are, which takes a sum over the ranks."""

    total = staticmethod(torch.clone)

    def __init__(self, tell):
        super().__init__()
        self.tell, self.calls, self.history, self.level = tell, 0, [], torch.zeros(())
        self.register_buffer("peak", torch.zeros(()))

    def forward(self, x, notes):
        hidden = self.up(x)
        told = self.tell(self, notes, self.total(hidden.detach().abs().sum(-1)), hidden)
        return self.down(self.act(hidden)), told


WAYS = {
    "in_an_object": ("Telling", lambda model, notes, size, _: {"deep": [Sealed(Sealed(size))]}),
    "as_a_float": ("Telling", lambda model, notes, size, _: size.mean().item()),
    "as_a_list": ("Telling", lambda model, notes, size, _: size.tolist()),
    "as_an_array": ("Telling", lambda model, notes, size, _: size.float().numpy()),
    "as_a_numpy_number": ("Telling", lambda model, notes, size, _: np.float32(size.sum().item())),
    "in_a_closure": ("Telling", lambda model, notes, size, _: lambda: size),
    "in_an_exception": ("Telling", lambda model, notes, size, _: ValueError({size})),
    "into_an_argument": ("Telling", lambda model, notes, size, _: notes["sum"].add_(size) is None),
    "under_a_new_key": ("Telling", lambda model, notes, size, _: notes.update(size=size)),
    "in_an_attribute": (
        "Telling",
        lambda model, notes, size, _: setattr(model, "level", model.level / 2 + size.mean()),
    ),
    "in_a_layers_attribute": (
        "act",
        lambda model, notes, size, _: setattr(model.act, "seen", float(size.sum())),
    ),
}


def telling(dtype, tell, reduces=True, change=None, **options):
    def plan(model, mesh):
        split_by_hand(model)
        if reduces:
            model.total = summed
        if change:
            change(model)

    inputs = torch.randn(4, WIDTH, dtype=dtype), {"sum": torch.zeros(4, dtype=dtype)}
    check_model(Telling(tell).to(dtype), plan, inputs, **{"steps": 2} | options)


for way, (place, tell) in WAYS.items():
    right(name=f"result_{way}")(lambda dtype, tell=tell: telling(dtype, tell))
    fault("value", place, ALONE, name=f"term_{way}")(lambda dtype, tell=tell: telling(dtype, tell, False))


def keeping_a_peak(model, notes, size, hidden):
    model.peak = torch.maximum(model.peak, size.max())


def unregister(model):
    model.peak = model._buffers.pop("peak")


@right()
def buffer_becomes_an_attribute(dtype):
    telling(dtype, keeping_a_peak, change=unregister)


@fault("value|replica", "peak")
def term_in_a_buffer_that_became_an_attribute(dtype):
    telling(dtype, keeping_a_peak, False, unregister)


@fault("value", "peak", "no rank was found to hold it")
def buffer_is_dropped(dtype):
    def drop(model):
        del model.peak
        model.tell = lambda *_: None

    telling(dtype, keeping_a_peak, change=drop)


def with_a_log(model, notes, size, hidden):
    model.calls += 1
    model.history.append(size)
    model.last = size


@right(words="it grows with each call")
def logs_under_micro_batches(dtype):
    telling(dtype, with_a_log, micro_batches=2)


@fault("value", "Telling", "the attribute Telling.last")
def term_beside_the_logs(dtype):
    telling(dtype, with_a_log, False, micro_batches=2)


def in_a_cache(model, notes, size, hidden):
    return Cache(hidden, hidden.shape[-1])


@right(words="it is a size of [1].keys")
def cache_with_its_local_width(dtype):
    telling(dtype, in_a_cache)


@fault("value", "Telling", "output[1].width")
def count_beside_a_cache_is_not_summed(dtype):
    telling(dtype, lambda model, notes, size, hidden: Cache(hidden, int((hidden.detach() > -9).sum())))


def after(change):
    return lambda model: model.register_forward_hook(lambda _, args, output: change(args, output))


def nothing(*_):
    return None


@fault("shape", "Telling", "only the plain model has it")
def part_of_the_output_is_lost(dtype):
    telling(dtype, in_a_cache, change=after(lambda args, output: (output[0], None)))


@fault("shape", "Telling", "only the parallel model has it")
def output_has_another_part(dtype):
    telling(dtype, nothing, change=after(lambda args, output: (output[0], 1.0)))


@right()
def other_part_is_left_out(dtype):
    telling(dtype, nothing, change=after(lambda args, output: (output[0], 1.0)), layouts={"[1]": None})


@right(words="layouts leaves it out")
def attribute_is_left_out(dtype):
    telling(dtype, WAYS["in_a_layers_attribute"][1], False, layouts={"act.seen": None})


@fault("replica", "Telling", "it is missing on rank 1")
def part_of_the_output_is_lost_on_one_rank(dtype):
    lose = after(lambda args, output: (output[0], None if dist.get_rank() else output[1]))
    telling(dtype, WAYS["as_a_float"][1], change=lose)


@fault("value", "Telling", "only the parallel model writes to it")
def argument_is_used_as_scratch(dtype):
    telling(dtype, nothing, change=after(lambda args, output: args[1]["sum"].fill_(1) is None or None))


@fault("value", "down.bias", "only the parallel model writes to it")
def forward_writes_to_a_weight(dtype):
    def spoil(model):
        model.register_forward_hook(lambda *_: model.down.bias.data.mul_(2) is None or None)

    telling(dtype, nothing, change=spoil, steps=1)


def inference(dtype, reduce, **options):
    def step(model, given):
        with torch.inference_mode():
            model(given)

    model, x = Mlp().to(dtype).requires_grad_(False), torch.randn(4, WIDTH, dtype=dtype)
    check_model(model, lambda model, mesh: split_by_hand(model, reduce=reduce), x, step=step, **options)


@right()
def step_that_only_infers(dtype):
    inference(dtype, summed)


@fault("value", "down")
def step_that_infers_without_a_sum(dtype):
    inference(dtype, torch.clone)


@fault("value", "down")
def parallel_step_that_infers_without_a_sum(dtype):
    inference(
        dtype, torch.clone, parallel_step=lambda model, x: model.down(model.act(model.up(x))) is None or None
    )


def with_input(dtype, backward, trains=True):
    x = torch.randn(4, WIDTH, dtype=dtype, requires_grad=True)
    check_model(Mlp().to(dtype).requires_grad_(trains), lambda model, _: backward(model) and None, x)


@fault("gradient", "Mlp", "only the plain model has it")
def input_gets_no_gradient(dtype):
    def detach(model):
        split_by_hand(model)
        model.register_forward_pre_hook(lambda _, args: args[0].detach())

    with_input(dtype, detach)


@right()
def input_of_a_frozen_model(dtype):
    with_input(dtype, split_by_hand, trains=False)


@fault("gradient", "Mlp|down", "times the reference")
def input_of_a_frozen_model_gets_too_much(dtype):
    def triple(model):
        split_by_hand(model)
        model.register_forward_hook(lambda *call: both_ways(call[2], backward=lambda gradient: gradient * 3))

    with_input(dtype, triple, trains=False)


@fault("shape", "loss", "no rank's step has returned a loss")
def parallel_step_loses_its_loss(dtype):
    check_model(
        Lm().to(dtype), fsdp, batch(), step=whole_step, parallel_step=lambda *a: whole_step(*a) and None, **DP
    )


@right()
def step_cuts_each_ranks_rows_again(dtype):
    def step(model, given):
        for ids, labels in zip(*(tensor.chunk(2) for tensor in given), strict=True):
            (model(ids, labels)["loss"] / 2).backward()

    check_model(Lm().to(dtype), fsdp, batch(), step=step, **DP)


class TwoHeads(nn.Module):
    """Its loss does not depend on its second head."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, 4), Mlp()

    def forward(self, x):
        scores = self.first(x)
        sums = {
            "total": scores.square().sum(),
            "rows": len(x),
            "metric": self.average(scores.detach().abs().mean()),
        }
        return {"loss": F.mse_loss(scores, x[:, :4]), "side": self.second(x), **sums}

    def average(self, value):
        return value


def two_heads(dtype, plan, **options):
    check_model(TwoHeads().to(dtype), plan, torch.randn(8, WIDTH, dtype=dtype), **options)


@right(words="dp: P(sum)")
def second_head_and_sums_under_ddp(dtype):
    two_heads(dtype, ddp, micro_batches=2, **DP)


@fault("gradient", "second.down.weight", "times the reference, the size of axis tp")
def head_outside_the_loss_gets_too_much(dtype):
    def plan(model, mesh):
        split_by_hand(model.second)
        model.second.down.weight.register_hook(lambda gradient: gradient * 2)

    two_heads(dtype, plan)


@fault("value", "TwoHeads", "0.50 times the reference")
def metric_is_divided_twice(dtype):
    def plan(model, mesh):
        model.average = lambda value: summed(value) / 4
        return ddp(model, mesh)

    two_heads(dtype, plan, **DP)


class BiasAddedLater(Mlp):
    share = 1

    def forward(self, x):
        return super().forward(x) + self.down.bias * self.share


def bias_in_the_parent(dtype, shares=(1, 1)):
    def plan(model, mesh):
        for block, share in zip(model.blocks.values(), shares, strict=True):
            split_by_hand(block.mlp, adds_bias=False)
            block.mlp.__class__, block.mlp.share = BiasAddedLater, share

    check_model(Lm().to(dtype).requires_grad_(False), plan, batch())


@right(words="blocks.1.mlp makes up for that")
def parent_adds_the_bias(dtype):
    bias_in_the_parent(dtype)


@fault("value", "blocks.1.mlp.down")
def second_parent_forgets_the_bias(dtype):
    bias_in_the_parent(dtype, (1, 0))


@fault("value", "blocks.1.mlp.down", "1.25 times the reference")
def fault_that_vanishes_in_the_residual_sum(dtype):
    model = Lm().to(dtype).requires_grad_(False)
    for weight in model.blocks["1"].mlp.down.parameters():
        weight *= torch.finfo(dtype).eps

    def plan(model, mesh):
        split_by_hand(model.blocks["1"].mlp)
        model.blocks["1"].mlp.down.register_forward_hook(lambda *call: call[2] * 1.25)

    check_model(model, plan, batch())


@mistake("the model's output[1] is an iterator")
def result_that_cannot_be_read(dtype):
    telling(dtype, lambda model, notes, size, _: iter(size))


@mistake("the model's output[1] is a set")
def results_in_a_set(dtype):
    telling(dtype, lambda model, notes, size, _: {size, 2 * size}, reduces=False)


@right()
def results_in_a_set_left_out(dtype):
    telling(dtype, lambda model, notes, size, _: {size, 2 * size}, layouts={"[1]": None})


@mistake("the result[0] of before_step is a set")
def gradients_in_a_set(dtype):
    telling(dtype, lambda *_: None, before_step=lambda model: [{model.up.bias.grad, model.down.bias.grad}])


@fault("value|shape", "Telling")
def other_texts_in_a_set(dtype):
    telling(dtype, lambda model, *_: {"width", str(len(model.up.weight))})


class Counting(Mlp):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.tensor(0))
        self.register_buffer("calls", torch.tensor(0))
        self.stride = 2

    def forward(self, x):
        self.rows += len(x)
        self.calls += self.stride
        return super().forward(x)


def counting(dtype, stride):
    def plan(model, mesh):
        model.stride = stride
        fully_shard(model, mesh=mesh)

    check_model(Counting().to(dtype), plan, torch.randn(4, WIDTH, dtype=dtype), steps=3, **DP)


@right()
def equal_counts_of_rows(dtype):
    counting(dtype, 2)


@fault("value", "calls")
def half_the_count_on_each_rank(dtype):
    counting(dtype, 1)


class Queueing(Counting):
    """Its count of rows also tells which slot comes next."""

    def __init__(self):
        super().__init__()
        self.register_buffer("slots", torch.zeros(16))

    def forward(self, x):
        self.slots[self.rows] += 0.5
        return super().forward(x)


@fault("value", "slots", "a second step")
def count_of_the_own_rows_is_a_position(dtype):
    plan = lambda model, mesh: fully_shard(model, mesh=mesh)  # noqa: E731
    check_model(Queueing().to(dtype), plan, torch.randn(4, WIDTH, dtype=dtype), **DP)


@mistake("the plan splits nothing")
def plan_that_changes_nothing(dtype):
    check_model(Lm(), lambda model, mesh: None, batch())


@mistake("name their axis in data_parallel")
def replicas_on_the_same_batch(dtype):
    check_model(Lm(), ddp, batch())


@mistake("nothing was compared")
def everything_is_left_out(dtype):
    check_model(Lm(), fsdp, batch(), layouts={"*": None})
