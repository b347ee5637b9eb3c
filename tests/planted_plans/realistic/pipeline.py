"""Pipelines of two stages: a schedule by hand, and torch's own with tied weights and an optimizer."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from training_plans.accumulation import whole_step
from training_plans.nets import VOCABULARY, WIDTH, Mlp, batch, cross_entropy, summed

from autotest import check_model
from planted_plans.switches import clip, is_plain, squared_norm, with_bugs

PP, PENALTY = {"mesh": {"pp": 2}}, 0.1


class SkipNet(nn.Module):
    """A skip connection with a gate of zeros crosses the stages, and the first has a loss of its own."""

    def __init__(self):
        super().__init__()
        self.stem, self.encoder = nn.Linear(WIDTH, WIDTH), Mlp()
        self.decoder, self.skip = Mlp(), nn.Linear(WIDTH, WIDTH, bias=False)
        nn.init.zeros_(self.skip.weight)

    def encode(self, x):
        early = self.stem(x)
        return torch.stack([early + self.encoder(early), early]), PENALTY * early.float().square().mean()

    def decode(self, handed, mask, target):
        output = self.decoder(handed[0]) + self.skip(handed[1])
        return F.mse_loss((output * mask[..., None]).float(), target.float())


def first_stage(model, parts, shares, bug):
    results = [model.encode(x) for x, _, _ in parts]
    for handed, _ in results:
        dist.send(handed.detach(), 1)
    gradients = [torch.empty_like(handed) for handed, _ in results]
    for gradient in gradients:
        dist.recv(gradient, 1)
    if bug == "gradients_meet_the_wrong_micro_batch":
        gradients[:2] = gradients[1], gradients[0]
    for (handed, penalty), gradient, share in zip(results, gradients, shares, strict=True):
        if bug == "skip_connection_gets_no_gradient":
            gradient[1] = 0
        weight = 1.0 if bug == "loss_of_the_first_stage_is_not_scaled" else share
        torch.autograd.backward([handed, penalty * weight], [gradient, None])
    return sum(penalty.detach() * share for (_, penalty), share in zip(results, shares, strict=True))


def last_stage(model, parts, shares, bug):
    received, losses, buffers = [], [], {}
    for (x, mask, target), share in zip(parts, shares, strict=True):
        if x.shape not in buffers or bug != "receive_buffer_is_reused_before_backward":
            buffers[x.shape] = x.new_empty(2, *x.shape)
        dist.recv(buffers[x.shape].data, 0)
        received.append(buffers[x.shape].detach().requires_grad_())
        if bug == "mask_of_the_first_micro_batch_is_kept":
            mask = parts[0][1][: len(x)]
        losses.append(model.decode(received[-1], mask, target) * share)
    for handed, loss in zip(received, losses, strict=True):
        loss.backward()
        dist.send(handed.grad, 0)
    return sum(losses).detach()


@with_bugs(
    "pipeline",
    gradients_meet_the_wrong_micro_batch="encoder encoder.down encoder.down.weight encoder.down.bias",
    skip_connection_gets_no_gradient="stem stem.weight stem.bias",
    loss_of_the_first_stage_is_not_scaled="stem stem.weight stem.bias",
    receive_buffer_is_reused_before_backward="skip.weight decoder.up.weight",
    mask_of_the_first_micro_batch_is_kept="loss",
    short_micro_batch_counts_in_full="loss",
)
def schedule_by_hand(dtype, bug):
    def plan(model, mesh):
        for name in ("stem", "encoder") if dist.get_rank() else ("decoder", "skip"):
            delattr(model, name)

    def step(model, given):
        handed, penalty = model.encode(given[0])
        loss = model.decode(handed, *given[1:]) + penalty
        loss.backward()
        return loss

    def parallel_step(model, given):
        parts = list(zip(*(tensor.split(3) for tensor in given), strict=True))
        shares = [len(x) / len(given[0]) for x, _, _ in parts]
        if bug == "short_micro_batch_counts_in_full":
            shares = [1 / len(parts)] * len(parts)
        return summed((last_stage if dist.get_rank() else first_stage)(model, parts, shares, bug))

    x, target = torch.randn(2, 8, 6, WIDTH, dtype=dtype)
    mask = torch.arange(6) < torch.tensor([6, 6, 5, 6, 4, 6, 5, 3])[:, None]
    check_model(SkipNet().to(dtype), plan, (x, mask, target), step=step, parallel_step=parallel_step, **PP)


class ScaledLm(nn.Module):
    """Its embeddings are scaled and tied to its head, and a branch counts less the deeper it is."""

    bug = None

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleDict({str(at): Mlp() for at in range(2)})
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.embed.weight = self.head.weight

    def forward(self, x):
        x = self.embed(x) if self.embed else x
        if self.embed or self.bug == "every_stage_scales_its_input":
            x = x * WIDTH**0.5
        for at, (name, layer) in enumerate(self.layers.items()):
            depth = at if self.bug == "layer_numbers_restart" else int(name)
            x = x + layer(x) / (depth + 1) ** 0.5
        return self.head(x) if self.head else x


@with_bugs(
    "pipeline",
    every_stage_scales_its_input="layers.1 layers.1.up",
    layer_numbers_restart="head",
    tied_gradient_reaches_one_stage="embed.weight head.weight before_step",
    each_stage_clips_by_its_own_norm="before_step",
    copy_of_the_tied_weight_decays="embed.weight head.weight",
    rates_by_depth_restart="layers.1.up.weight layers.1.up.bias layers.1.down.weight layers.1.down.bias",
)
def tied_stages(dtype, bug):
    model, made = ScaledLm().to(dtype), {}

    def plan(stage, mesh):
        at = dist.get_rank()
        del stage.layers[str(1 - at)]
        setattr(stage, "embed" if at else "head", None)
        stage.bug, made["module"] = bug, stage
        piped = PipelineStage(stage, at, 2, torch.device("cpu"), group=mesh.get_group())
        made["schedule"] = Schedule1F1B(piped, 2, cross_entropy)

    def parallel_step(_, given):
        if dist.get_rank() == 0:
            made["schedule"].step(given[0])
            return None
        made["schedule"].step(target=given[1], losses=(losses := []))
        return torch.stack(losses).mean()

    def before_step(side):
        gradients = [weight.grad for weight in side.parameters()]
        if side is not made["module"]:
            clip(gradients, squared_norm(gradients).sqrt(), 0.1)
            return
        tied = (side.embed or side.head).weight.grad
        total = summed(tied)
        if side.embed or bug != "tied_gradient_reaches_one_stage":
            tied.copy_(total)
        squares = summed(squared_norm([own for own in gradients if side.embed or own is not tied]))
        if bug == "each_stage_clips_by_its_own_norm":
            squares = squared_norm(gradients)
        clip(gradients, squares.sqrt(), 0.1)

    def optimizer(parameters):
        side = model if is_plain(model, list(parameters)) else made["module"]
        decay = 0.5 if side.bug == "copy_of_the_tied_weight_decays" and not side.embed else 0.0
        groups = [{"params": [(side.embed or side.head).weight], "weight_decay": decay}]
        for at, (name, layer) in enumerate(side.layers.items()):
            depth = at if side.bug == "rates_by_depth_restart" else int(name)
            groups.append({"params": list(layer.parameters()), "lr": 0.03 * 0.7 ** (1 - depth)})
        return torch.optim.AdamW(groups, 0.03, weight_decay=0.5)

    steps = {"step": whole_step, "parallel_step": parallel_step, "before_step": before_step}
    check_model(model, plan, batch(4, 6), optimizer=optimizer, **steps, **PP)
