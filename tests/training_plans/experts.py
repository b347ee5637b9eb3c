"""Mixtures of experts: rows in another order, counts, and choices that rounding flips."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from autotest import check_model, sbp
from training_plans.nets import DP, WIDTH, Lm, batch, both_ways, fsdp, summed, two_steps
from training_plans.registry import fault, mistake, right

EXPERTS = 8


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.register_buffer("bias", torch.zeros(EXPERTS))

    def forward(self, x):
        scores = self.gate(x).sigmoid()
        chosen = (scores + self.bias).topk(2, sorted=False).indices
        return scores.gather(1, chosen), chosen, chosen.flatten().bincount(minlength=EXPERTS)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 4) for _ in range(2))
        self.act = nn.SiLU()

    def forward(self, rows, experts):
        order = experts.argsort(stable=True)
        hidden = self.act((rows[order, None] @ self.up[experts[order]])[:, 0])
        return (hidden[:, None] @ self.down[experts[order]])[:, 0][order.argsort()]


class Moe(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = Router(), Experts()
        self.register_buffer("load", torch.zeros(EXPERTS, dtype=torch.int64))

    def forward(self, x):
        weights, chosen, counts = self.router(tokens := x.flatten(0, 1))
        self.load += counts
        rows = self.experts(tokens.repeat_interleave(2, 0), chosen.flatten())
        return (rows.unflatten(0, (-1, 2)) * weights[..., None]).sum(1).view_as(x)


def exchanged(tensor, sent, received):
    result = tensor.new_empty(sum(received), *tensor.shape[1:])
    dist.all_to_all_single(result, tensor.contiguous(), received, sent)
    return result


def travel(rows, sent, received):
    return both_ways(
        rows, lambda each: exchanged(each, sent, received), lambda each: exchanged(each, received, sent)
    )


class ExpertsOverRanks(Experts):
    """Each rank has half of the experts, and tokens travel to them."""

    def forward(self, rows, experts):
        experts = self.mislead(experts.clone())
        order = (ranks := experts // len(self.up)).argsort(stable=True)
        sent = ranks.bincount(minlength=2).tolist()
        received = exchanged(torch.tensor(sent), [1, 1], [1, 1]).tolist()
        own = super().forward(
            travel(rows[order], sent, received), exchanged(experts[order], sent, received) % len(self.up)
        )
        return travel(own, received, sent)[self.restore(order)]


def expert_parallel(**faults):
    def plan(model, mesh):
        for name, block in model.blocks.items():
            experts = block.mlp.experts
            experts.__class__ = ExpertsOverRanks
            experts.up, experts.down = (
                nn.Parameter(each.chunk(2)[dist.get_rank()].clone()) for each in (experts.up, experts.down)
            )
            vars(experts).update(
                {"mislead": torch.clone, "restore": torch.argsort} | (faults if name == "1" else {})
            )
        for name, each in model.named_parameters():
            each.register_hook(
                lambda gradient, name=name: (gradient if ".experts." in name else summed(gradient)) / 2
            )

    return plan


def one_token_astray(experts):
    experts[5] = (experts[5] + dist.get_rank()) % EXPERTS
    return experts


@right(words="rows in another order")
def tokens_travel_to_their_experts(dtype):
    check_model(Lm(mlp=Moe).to(dtype), expert_parallel(), micro_batches=2, **two_steps(), **DP)


@fault("value", "blocks.1.mlp.experts|blocks.1.mlp.experts.act")
def one_token_goes_to_the_wrong_expert(dtype):
    check_model(Lm(mlp=Moe).to(dtype), expert_parallel(mislead=one_token_astray), batch(), **DP)


@fault("value", "blocks.1.mlp.experts|blocks.1.mlp")
def rows_come_back_in_the_wrong_order(dtype):
    check_model(Lm(mlp=Moe).to(dtype), expert_parallel(restore=torch.clone), batch(), **DP)


@right(words="dp: P(sum)")
def counts_under_data_parallelism(dtype):
    check_model(Lm(mlp=Moe).to(dtype), fsdp, **two_steps(), **DP)


@right(words="dp: P(sum)")
def counts_that_are_stated(dtype):
    check_model(Lm(mlp=Moe).to(dtype), fsdp, batch(), layouts={"*.router[2]": sbp.partial_sum}, **DP)


@fault("value", "blocks.0.mlp.router", "output[2]")
def counts_that_are_stated_wrongly(dtype):
    check_model(Lm(mlp=Moe).to(dtype), fsdp, batch(), layouts={"*.router[2]": sbp.broadcast}, **DP)


@fault("value|replica", "blocks.1.mlp.load")
def one_rank_counts_twice(dtype):
    def plan(model, mesh):
        fsdp(model, mesh)
        model.blocks["1"].mlp.register_forward_hook(
            lambda moe, *_: moe.load.mul_(1 + dist.get_rank()) is None or None
        )

    check_model(Lm(mlp=Moe).to(dtype), plan, batch(), **DP)


@mistake("matches layouts['*.router[3]']")
def output_that_no_module_has(dtype):
    check_model(Lm(mlp=Moe), fsdp, batch(), layouts={"*.router[3]": sbp.partial_sum}, **DP)


def near_ties(dtype):
    """Two experts have all but the same scores, so that rounding decides between them."""
    model = Lm(mlp=Moe).to(dtype)
    for block in model.blocks.values():
        weight = block.mlp.router.gate.weight.data
        weight[1] = weight[0] * (1 + torch.randn(WIDTH) * torch.finfo(dtype).eps)
    return model


def split_attention(model, mesh):
    for block in model.blocks.values():
        parallelize_module(block.attention, mesh, {"[qkv]": ColwiseParallel(), "out": RowwiseParallel()})


@right(words="rounding flipped")
def rounding_flips_a_choice(dtype):
    check_model(near_ties(dtype), split_attention, **two_steps())


@right(words="rounding flipped")
def rounding_flips_a_choice_under_a_checkpoint(dtype):
    class Recomputed(Moe):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)

    model = near_ties(dtype)
    for block in model.blocks.values():
        block.mlp.__class__ = Recomputed
    check_model(model, split_attention, batch())


@fault("value", "blocks.1.mlp.router", "went another way, as rounding cannot")
def a_bias_flips_a_choice(dtype):
    def plan(model, mesh):
        split_attention(model, mesh)
        router = model.blocks["1"].mlp.router
        router.register_forward_pre_hook(lambda *_: router.bias[3].add_(0.2) is None or None)
        router.register_forward_hook(lambda *_: router.bias.zero_() is None or None)

    check_model(near_ties(dtype), plan, batch())


@fault("value", "blocks.1.mlp.router", "output[1]")
def one_choice_is_changed_beside_the_ties(dtype):
    def plan(model, mesh):
        def astray(_, __, output):
            return output[0], output[1].index_put((torch.tensor(7),), (output[1][7] + 3) % EXPERTS), output[2]

        split_attention(model, mesh)
        model.blocks["1"].mlp.router.register_forward_hook(astray)

    check_model(near_ties(dtype), plan, batch())


class Looped(nn.Module):
    """A module for each expert, which runs only if it has tokens."""

    def __init__(self):
        super().__init__()
        self.router, self.act = Router(), nn.SiLU()
        self.experts = nn.ModuleDict({str(at): nn.Linear(WIDTH, WIDTH) for at in range(EXPERTS)})
        self.around = lambda x, *ways: x

    def forward(self, x):
        weights, chosen, _ = self.router(tokens := x.flatten(0, 1))
        tokens, weights = (self.around(each, torch.clone, summed) for each in (tokens, weights))
        total = torch.zeros_like(tokens)
        for name, expert in self.experts.items():
            if len((at := torch.where(chosen == int(name)))[0]):
                total = total.index_add(0, at[0], self.act(expert(tokens[at[0]])) * weights[at][:, None])
        return self.around(total, summed, torch.clone).view_as(x)


def own_experts(hook):
    def plan(model, mesh):
        for block in model.blocks.values():
            block.mlp.around = both_ways
            block.mlp.experts["5"].register_forward_hook(hook)
            for at in range(1 - dist.get_rank(), EXPERTS, 2):
                del block.mlp.experts[str(at)]

    return plan


@right(words="on rank 1")
def experts_on_some_ranks_only(dtype):
    check_model(Lm(mlp=Looped).to(dtype), own_experts(lambda *_: None), **two_steps())


@fault("value", "blocks.0.mlp.experts.5", "1.25 times the reference")
def one_expert_is_a_quarter_off(dtype):
    check_model(Lm(mlp=Looped).to(dtype), own_experts(lambda _, __, output: output * 1.25), batch())


class AfterPadding(Moe):
    """Its first tokens see nothing. In float64 their mask overflows the softmax, which gives NaN."""

    def forward(self, x):
        mask = x.new_zeros(x.shape).index_fill(1, torch.arange(3), torch.finfo(x.dtype).min)
        return super().forward(x * (1 + (x + mask).softmax(-1, dtype=torch.float32).to(x.dtype)))


def routing_after_padding(change):
    model = AfterPadding().requires_grad_(False)
    check_model(model, lambda model, _: change(model), torch.randn(4, 6, WIDTH), **DP)


@right()
def padding_that_is_nan_in_float64(dtype):
    routing_after_padding(lambda _: None)


@fault("value", "router")
def wrong_choice_beside_such_padding(dtype):
    def prefer_one_expert(model):
        model.router.register_forward_pre_hook(lambda router, _: router.bias[:1].add_(9) and None)

    routing_after_padding(prefer_one_expert)
