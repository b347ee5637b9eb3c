"""Data parallelism: losses and metrics over the whole batch, batch statistics, and a bucket of gradients."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from training_plans.nets import DP, VOCABULARY, WIDTH, Mlp, both_ways, gathered, summed

from autotest import check_model
from planted_plans.switches import (
    average_gradients,
    averaged,
    become,
    clip,
    gathered_for_own_use,
    is_plain,
    squared_norm,
    with_bugs,
)

IGNORED, Z_LOSS = -100, 0.01


class Tagger(nn.Module):
    """Its loss has a weight for each class and a z-loss, and leaves out ignored labels."""

    def __init__(self):
        super().__init__()
        self.mlp, self.head = Mlp(), nn.Linear(WIDTH, VOCABULARY)
        self.register_buffer("class_weights", torch.linspace(0.5, 2, VOCABULARY))

    def terms(self, x, labels):
        logits, is_counted = self.head(x + self.mlp(x)).float(), labels != IGNORED
        losses = F.cross_entropy(logits, labels.clamp(min=0), reduction="none") * is_counted
        weights = self.class_weights[labels.clamp(min=0)].float() * is_counted
        return losses, weights, (logits.logsumexp(-1).square() * is_counted).sum(), is_counted.sum()

    def forward(self, x, labels):
        losses, weights, z, count = self.terms(x, labels)
        loss = (losses * weights).sum() / weights.sum() + Z_LOSS * z / count
        return {"loss": loss, "perplexity": (losses.detach().sum() / count).exp().item()}


class SplitTagger(Tagger):
    def forward(self, x, labels):
        losses, weights, z, count = self.terms(x, labels)
        total = averaged(weights.sum())
        if self.bug == "weighted_loss_is_divided_by_the_count":
            total = summed(count) / 2
        z_count = summed(count) / (1 if self.bug == "z_loss_is_not_scaled_by_the_ranks" else 2)
        perplexity = (summed(losses.detach().sum()) / summed(count)).exp()
        if self.bug == "perplexities_are_averaged":
            perplexity = averaged((losses.detach().sum() / count).exp())
        if self.bug == "ignored_labels_are_overwritten":
            labels.clamp_(min=0)
        return {
            "loss": (losses * weights).sum() / total + Z_LOSS * z / z_count,
            "perplexity": perplexity.item(),
        }


@with_bugs(
    "data",
    weighted_loss_is_divided_by_the_count="Tagger loss",
    z_loss_is_not_scaled_by_the_ranks="Tagger loss",
    perplexities_are_averaged="Tagger",
    ignored_labels_are_overwritten="Tagger",
)
def weighted_loss(dtype, bug):
    def plan(model, mesh):
        become(model, SplitTagger, bug)
        average_gradients(model)

    model, x, labels = Tagger(), torch.randn(16, WIDTH), torch.randint(VOCABULARY, (16,))
    labels[:8] = model.head(x + model.mlp(x))[:8].argmax(-1)  # the first rank has the easy rows
    labels[-3:] = IGNORED
    check_model(model.to(dtype), plan, (x.to(dtype), labels), **DP)


class SyncedNorm(nn.BatchNorm1d):
    def forward(self, x):
        wide = x.float()
        mean = both_ways(wide.mean(0), averaged, averaged)
        centre = wide.mean(0) if self.bug == "variance_is_the_mean_of_variances" else mean
        variance = both_ways((wide - centre).square().mean(0), averaged, averaged)
        rows = len(x) * (1 if self.bug == "running_variance_is_corrected_for_own_rows" else 2)
        with torch.no_grad():
            self.running_mean.copy_(self.running_mean.float().lerp(mean, self.momentum))
            self.running_var.copy_(self.running_var.float().lerp(variance * rows / (rows - 1), self.momentum))
            self.num_batches_tracked += 1
        return ((wide - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias).to(x.dtype)


class TwoTowers(nn.Module):
    """A contrastive loss, and a queue of the latest keys."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH, momentum=0.5)
        self.query, self.key = nn.Linear(WIDTH, 8), nn.Linear(WIDTH, 8, bias=False)
        self.register_buffer("queue", torch.zeros(32, 8))
        self.register_buffer("filled", torch.tensor(0))

    def contrast(self, queries, keys, targets, advance):
        self.queue[self.filled : self.filled + len(keys)] = keys.detach()
        self.filled += advance
        return {"loss": F.cross_entropy((queries @ keys.T).float(), targets)}

    def forward(self, left, right):
        return self.contrast(self.query(self.norm(left)), self.key(right), torch.arange(len(left)), len(left))


class SplitTowers(TwoTowers):
    def forward(self, left, right):
        queries, own = self.query(self.norm(left)), self.key(right)
        if self.bug == "remote_keys_get_no_gradient":
            parts = list(gathered(own.detach(), 0).chunk(2))
            parts[dist.get_rank()] = own
            keys = torch.cat(parts)
        else:
            keys = gathered_for_own_use(own, 0)
        advance = len(own if self.bug == "queue_advances_by_the_own_rows" else keys)
        return self.contrast(queries, keys, torch.arange(len(own)) + dist.get_rank() * len(own), advance)


@with_bugs(
    "data",
    variance_is_the_mean_of_variances="norm",
    running_variance_is_corrected_for_own_rows="norm.running_var",
    remote_keys_get_no_gradient="key key.weight TwoTowers",
    queue_advances_by_the_own_rows="filled",
)
def contrastive(dtype, bug):
    def plan(model, mesh):
        become(model.norm, SyncedNorm, bug)
        become(model, SplitTowers, bug)
        average_gradients(model)

    check_model(TwoTowers().to(dtype), plan, tuple(torch.randn(2, 8, WIDTH, dtype=dtype)), **DP)


@with_bugs(
    "data",
    tail_of_the_bucket_is_not_reduced="down.bias before_step",
    bucket_keeps_the_last_step="up.weight up.bias down.weight down.bias before_step",
    clipped_before_the_reduction="up.weight up.bias down.weight down.bias before_step",
    schedule_is_shortened_by_the_ranks="up.weight up.bias down.weight down.bias optimizer scheduler",
)
def bucketed(dtype, bug):
    model = Mlp().to(dtype)

    def plan(copy, mesh):
        copy.bucket = torch.zeros(sum(weight.numel() for weight in copy.parameters()), dtype=dtype)

    def reduce(bucket, gradients):
        if bug != "bucket_keeps_the_last_step":
            bucket.zero_()
        bucket += torch.cat([gradient.flatten() for gradient in gradients])
        end = len(bucket) // 12 * 12 if bug == "tail_of_the_bucket_is_not_reduced" else len(bucket)
        bucket[:end] = averaged(bucket[:end])
        for gradient, part in zip(gradients, bucket.split([own.numel() for own in gradients]), strict=True):
            gradient.copy_(part.view_as(gradient))

    def before_step(side):
        gradients, is_parallel = [weight.grad for weight in side.parameters()], hasattr(side, "bucket")
        if is_parallel and bug == "clipped_before_the_reduction":
            clip(gradients, squared_norm(gradients).sqrt(), 0.05)
            reduce(side.bucket, gradients)
            return
        if is_parallel:
            reduce(side.bucket, gradients)
        clip(gradients, squared_norm(gradients).sqrt(), 0.05)

    def optimizer(parameters):
        parameters = list(parameters)
        is_short = bug == "schedule_is_shortened_by_the_ranks" and not is_plain(model, parameters)
        made, total = torch.optim.AdamW(parameters, 1e-2), 5 if is_short else 10
        return made, torch.optim.lr_scheduler.LambdaLR(made, lambda step: 1 - step / total)

    batches = [(torch.randn(8, WIDTH, dtype=dtype),) for _ in range(2)]
    options = {
        "before_step": before_step,
        "optimizer": optimizer,
        "loss": lambda y: y.float().square().mean(),
    }
    check_model(model, plan, batches=batches, **options, **DP)
