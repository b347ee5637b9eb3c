"""Context parallelism and HSDP, alone and with tensor parallelism."""

import torch
import torch.distributed as dist

from autotest import check_model
from training_plans.nets import (
    Attention,
    Lm,
    batch,
    both_ways,
    fsdp,
    gathered,
    own_part,
    summed,
    tensor_parallel,
    two_steps,
)
from training_plans.registry import fault, mistake, right

CP = {"mesh": {"cp": 2}, "context_parallel": "cp"}


class AttentionOverRanks(Attention):
    """Each rank has the queries of its part of the sequence, and gathers all keys and values."""

    def forward(self, x):
        group, length = self.group, x.shape[1]
        going_back = lambda each: own_part(summed(each, group) if self.sums else each, 1, group)  # noqa: E731
        k, v = (
            both_ways(each(x), lambda own: gathered(own, 1, group), going_back) for each in (self.k, self.v)
        )
        start = dist.get_rank(group) * length * self.knows_its_place
        return self.attend(
            self.q(x), k, v, attn_mask=torch.ones(length, k.shape[1], dtype=torch.bool).tril(start)
        )


def context_parallel(**faults):
    def plan(model, mesh):
        for name, block in model.blocks.items():
            block.attention.__class__ = AttentionOverRanks
            settings = {"group": mesh["cp"].get_group(), "sums": True, "knows_its_place": True}
            vars(block.attention).update(settings | (faults if name == "1" else {}))
        if "tp" in mesh.mesh_dim_names:
            tensor_parallel(model, mesh["tp"])
        fsdp(model, mesh[tuple(name for name in mesh.mesh_dim_names if name != "tp")])

    return plan


@right(words="cp: S(1)")
def sequence_split_under_fsdp(dtype):
    check_model(Lm().to(dtype), context_parallel(), **two_steps(), **CP)


@right(words="cp: S(0, stripes=4)")
def sequence_split_with_flat_tokens(dtype):
    model = torch.nn.Sequential(Lm(), torch.nn.Flatten(0, 1))
    check_model(
        model.to(dtype),
        lambda model, mesh: context_parallel()(model[0], mesh),
        batch()[0],
        micro_batches=2,
        **CP,
    )


@fault("value", "blocks.1.attention.out")
def causal_mask_starts_anew_on_each_rank(dtype):
    check_model(Lm().to(dtype), context_parallel(knows_its_place=False), batch(), **CP)


@fault("gradient", "blocks.1.attention")
def keys_get_only_their_own_ranks_gradient(dtype):
    check_model(Lm().to(dtype), context_parallel(sums=False), batch(), **CP)


@right(ranks=4, words="cp: S(1), tp: S(2)")
def context_and_tensor_parallel(dtype):
    check_model(
        Lm().to(dtype), context_parallel(), **two_steps(), mesh={"cp": 2, "tp": 2}, context_parallel="cp"
    )


@fault("gradient", "blocks.1.attention", ranks=4)
def keys_lack_a_gradient_under_tensor_parallel(dtype):
    check_model(
        Lm().to(dtype), context_parallel(sums=False), batch(), mesh={"cp": 2, "tp": 2}, context_parallel="cp"
    )


@right(ranks=4, words="dp: S(0), cp: S(1)")
def data_and_context_parallel(dtype):
    axes = {"mesh": {"dp": 2, "cp": 2}, "data_parallel": "dp", "context_parallel": "cp"}
    check_model(Lm().to(dtype), context_parallel(), **two_steps(), **axes)


HSDP = {"mesh": {"replicate": 2, "shard": 2}, "data_parallel": ("replicate", "shard")}


@right(ranks=4, words="replicate: S(0), shard: S(0), micro-batches: S(0)")
def hsdp(dtype):
    check_model(Lm().to(dtype), fsdp, micro_batches=2, **two_steps(), **HSDP)


@fault("gradient", "head.weight", "mean along axis replicate", ranks=4)
def hsdp_without_its_replicas(dtype):
    check_model(Lm().to(dtype), lambda model, mesh: fsdp(model, mesh["shard"]), batch(), **HSDP)


@right(ranks=8)
def hsdp_and_tensor_parallel(dtype):
    def plan(model, mesh):
        tensor_parallel(model, mesh["tp"])
        fsdp(model, mesh["replicate", "shard"])

    check_model(Lm().to(dtype), plan, **two_steps(), **HSDP | {"mesh": HSDP["mesh"] | {"tp": 2}})


@mistake("inputs[0] has length 7 on dimension 1, which the 2 ranks of axis cp cannot share evenly")
def sequence_that_does_not_divide(dtype):
    check_model(Lm(), context_parallel(), batch(length=7), **CP)


@mistake("context_parallel='sp' is not among the axes")
def unknown_context_axis(dtype):
    check_model(Lm(), fsdp, batch(), mesh={"cp": 2}, context_parallel="sp")
