"""Pipelines of two stages by hand: what crosses the border, the schedule, and the state of the stages."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from training_plans.nets import VOCABULARY, WIDTH, Attention, Mlp, batch, cross_entropy, summed

from autotest import check_model
from planted_plans.realistic.pipeline import PP
from planted_plans.realistic.sequence import rotated
from planted_plans.switches import clip, is_plain, squared_norm, with_bugs

PARTS = 4


def send(tensors):
    dist.send_object_list([[tensor.detach() for tensor in tensors]], 1 - dist.get_rank())


def receive():
    dist.recv_object_list(box := [None], 1 - dist.get_rank())
    return box[0]


def first_stage(model, parts):
    results = [model.first(*part) for part in parts]
    for handed in results:
        send(handed)
    for at, handed in enumerate(results):
        gradients = receive()
        if model.bug == "first_stage_divides_again":
            gradients = [gradient / PARTS for gradient in gradients]
        if at < PARTS - 1 or model.bug != "cool_down_is_one_backward_short":
            torch.autograd.backward(handed, gradients)
    return torch.tensor(0.0)


def last_stage(model, parts):
    arrivals, losses, before = [receive() for _ in parts], [], None
    for handed, part in zip(arrivals, parts, strict=True):
        for tensor in handed:
            tensor.requires_grad_().grad = torch.zeros_like(tensor)
        if before and model.bug == "gradient_of_the_receive_buffer_is_not_cleared":
            handed[0].grad += before[0].grad
        losses.append(model.last(handed, *part))
        (losses[-1] / PARTS).backward()
        send([tensor.grad for tensor in handed])
        before = handed
    return losses[-1] if model.bug == "loss_of_the_last_micro_batch_is_reported" else sum(losses) / PARTS


def piped_step(model, given):
    parts = list(zip(*(tensor.chunk(PARTS) for tensor in given), strict=True))
    if dist.get_rank() and model.bug == "stages_cut_the_batch_differently":
        parts = [[tensor[at::PARTS] for tensor in given] for at in range(PARTS)]
    loss = summed((last_stage if dist.get_rank() else first_stage)(model, parts).detach().float())
    return loss / 2 if model.bug == "loss_is_averaged_over_the_stages" else loss


def plain_step(model, given):
    loss = model.last(model.first(*given), *given)
    loss.backward()
    return loss


def keep_stage(model, bug):
    """`model.STAGES` has the names that each stage keeps."""
    model.bug = bug
    for name in model.STAGES[1 - dist.get_rank()]:
        delattr(model, name)


def check_stages(model, bug, inputs):
    check_model(
        model,
        lambda copy, mesh: keep_stage(copy, bug),
        inputs,
        step=plain_step,
        parallel_step=piped_step,
        **PP,
    )


class ShortcutLm(nn.Module):
    """A branch is added by the next layer, and the embeddings come in again through a gate of zeros."""

    bug, STAGES = None, (("embed", "mlp"), ("shortcut", "attention", "head"))

    def __init__(self):
        super().__init__()
        self.embed, self.mlp, self.attention = nn.Embedding(VOCABULARY, WIDTH), Mlp(), Attention()
        self.shortcut, self.head = nn.Parameter(torch.zeros(WIDTH)), nn.Linear(WIDTH, VOCABULARY)

    def first(self, ids, *_):
        embedded = self.embed(ids)
        branch, residual = self.mlp(embedded), embedded * 2
        if self.bug == "pending_branch_is_added_on_both_stages":
            residual = residual + branch
        if self.bug == "every_stage_ends_with_the_final_norm":
            residual = F.rms_norm(residual, (WIDTH,))
        return branch, residual, embedded

    def last(self, handed, ids, labels, positions, mask):
        branch, residual, embedded = handed
        x, at, attention = branch + residual, positions[0], self.attention
        x = x + self.shortcut * (x if self.bug == "zero_shortcut_takes_the_stages_input" else embedded)
        if self.bug == "later_stage_makes_its_own_positions":
            at = torch.arange(len(at))
        if self.bug == "positions_travel_in_bfloat16":
            at = at.bfloat16().long()
        if self.bug == "mask_arrives_as_numbers":
            mask = mask.to(x.dtype)
        q, k = rotated(attention.q(x), at), rotated(attention.k(x), at)
        x = x + attention.attend(q, k, attention.v(x), attn_mask=mask[:, None, None])
        return cross_entropy(self.head(F.rms_norm(x, (WIDTH,), eps=1e-6)), labels)


@with_bugs(
    "pipeline",
    pending_branch_is_added_on_both_stages="attention.q",
    every_stage_ends_with_the_final_norm="attention.q",
    zero_shortcut_takes_the_stages_input="attention.q shortcut",
    later_stage_makes_its_own_positions="attention.out",
    positions_travel_in_bfloat16="attention.out",
    mask_arrives_as_numbers="attention.out",
)
def across_the_border(dtype, bug):
    positions = torch.tensor([300, 301, 302, 303, 0, 1]).repeat(8, 1)
    mask = torch.arange(6) < torch.tensor([6, 6, 5, 6, 6, 6, 4, 6])[:, None]
    check_stages(ShortcutLm().to(dtype), bug, (*batch(8, 6), positions, mask))


class Regressor(nn.Module):
    """Its last layer starts at zero."""

    bug, STAGES = None, (("early",), ("late",))

    def __init__(self):
        super().__init__()
        self.early, self.late = Mlp(), Mlp()
        nn.init.zeros_(self.late.down.weight)

    def first(self, x, target):
        return (x + self.early(x),)

    def last(self, handed, x, target):
        return F.mse_loss(self.late(handed[0]).float(), target.float())


EARLY = "early early.down early.down.weight early.down.bias"


@with_bugs(
    "pipeline",
    first_stage_divides_again=EARLY,
    cool_down_is_one_backward_short=EARLY,
    gradient_of_the_receive_buffer_is_not_cleared=EARLY,
    stages_cut_the_batch_differently="loss late late.down late.down.weight",
    loss_of_the_last_micro_batch_is_reported="loss",
    loss_is_averaged_over_the_stages="loss",
)
def schedule_behind_zeros(dtype, bug):
    check_stages(Regressor().to(dtype), bug, tuple(torch.randn(2, 8, WIDTH, dtype=dtype)))


class AnnealedLm(nn.Module):
    """It is tied, counts its tokens, and sharpens its logits with each step. Its lowest layer is frozen."""

    bug, kept, STAGES = None, None, (("embed", "low", "usage"), ("high", "head", "clock"))

    def __init__(self):
        super().__init__()
        self.embed, self.low, self.high = nn.Embedding(VOCABULARY, WIDTH), Mlp(), Mlp()
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.embed.weight = self.head.weight
        self.low.up.requires_grad_(False)
        self.register_buffer("usage", torch.zeros(VOCABULARY, dtype=torch.int64))
        self.register_buffer("clock", torch.tensor(0))

    def first(self, ids, labels):
        self.usage += ids.flatten().bincount(minlength=VOCABULARY)
        x = self.embed(ids)
        return (x + self.low(x),)

    def last(self, handed, ids, labels):
        x = handed[0] + self.high(handed[0])
        logits = self.head(x)
        if self.bug == "working_copy_of_the_head_is_not_refreshed":
            self.kept = self.head.weight.detach().clone() if self.kept is None else self.kept
            logits = logits + F.linear(x, self.kept - self.head.weight.detach())
        return cross_entropy(logits * (1 + 0.1 * self.clock.item()), labels)


@with_bugs(
    "pipeline",
    run_to_find_the_shapes_is_counted="usage",
    clock_ticks_for_each_micro_batch="clock",
    working_copy_of_the_head_is_not_refreshed="head loss",
    each_stage_freezes_its_lowest_layer="high.up.weight high.up.bias",
    norm_counts_both_copies_of_the_tied_weight="before_step",
    only_the_stage_with_the_loss_steps_its_schedule="embed.weight low.down.weight low.down.bias scheduler",
)
def state_of_the_stages(dtype, bug):
    model = AnnealedLm().to(dtype)

    def plan(stage, mesh):
        keep_stage(stage, bug)
        if dist.get_rank() and bug == "each_stage_freezes_its_lowest_layer":
            stage.high.up.requires_grad_(False)

    def parallel_step(stage, given):
        if dist.get_rank() == 0 and bug == "run_to_find_the_shapes_is_counted":
            with torch.no_grad():
                stage.first(torch.zeros_like(given[0][:2]), None)
        return piped_step(stage, given)

    def before_step(side):
        gradients = [weight.grad for weight in side.parameters() if weight.requires_grad]
        is_first, is_last = hasattr(side, "embed"), hasattr(side, "head")
        if is_last:
            side.clock += PARTS if side.bug == "clock_ticks_for_each_micro_batch" else 1
        if is_first and is_last:
            clip(gradients, squared_norm(gradients).sqrt(), 0.1)
            return
        tied = (side.embed if is_first else side.head).weight.grad
        tied.copy_(summed(tied))
        counts_tied = is_first or bug == "norm_counts_both_copies_of_the_tied_weight"
        clip(
            gradients,
            summed(squared_norm([own for own in gradients if counts_tied or own is not tied])).sqrt(),
            0.1,
        )

    def optimizer(parameters):
        parameters = list(parameters)
        is_stuck = bug == "only_the_stage_with_the_loss_steps_its_schedule" and dist.get_rank() == 0
        is_stuck = is_stuck and not is_plain(model, parameters)
        made = torch.optim.AdamW(parameters, 0.05)
        schedule = torch.optim.lr_scheduler.ExponentialLR(made, 0.8)
        if is_stuck:
            schedule.step = lambda: None
        return made, schedule

    steps = {"step": plain_step, "parallel_step": parallel_step, "before_step": before_step}
    check_model(model, plan, batches=[batch(8, 4), batch(8, 4)], optimizer=optimizer, **steps, **PP)
