"""AdamW written by hand, with a warm-up and a cosine that the loop sets."""

import math

import torch
import torch.distributed as dist
from common import BUG, DTYPE, SEED, STEPS, autocast, finish, log, regression_batch, share, squared_error
from nets import Regressor

PEAK, WARMUP, TOTAL = 0.05, 2, 8


class AdamW(torch.optim.Optimizer):
    def __init__(self, groups):
        betas = (0.9, 0.999 if BUG == "default_betas" else 0.95)
        super().__init__(groups, {"lr": PEAK, "betas": betas, "eps": 1e-8, "weight_decay": 0.1})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                self.update(weight, group["lr"], group["betas"], group["eps"], group["weight_decay"])

    def update(self, weight, lr, betas, eps, decay):
        state, gradient = self.state[weight], weight.grad
        if not state:
            state.update(step=0, mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
        state["step"] += 1
        if BUG == "decay_in_the_gradient":
            gradient = gradient + decay * weight
        else:
            weight.mul_(1 - lr * decay)
        state["mean"].lerp_(gradient, 1 - betas[0])
        state["square"].lerp_(gradient.square(), 1 - betas[1])
        count = state["step"] + 1 if BUG == "corrected_one_step_ahead" else state["step"]
        mean, square = state["mean"] / (1 - betas[0] ** count), state["square"] / (1 - betas[1] ** count)
        root = (square + eps).sqrt() if BUG == "epsilon_under_the_root" else square.sqrt() + eps
        weight.addcdiv_(mean, root, value=-lr)


def rate(step):
    if step < WARMUP:
        return PEAK * (step + 1) / WARMUP
    length = TOTAL if BUG == "warmup_not_taken_off" else TOTAL - WARMUP
    return PEAK * (1 + math.cos(math.pi * (step - WARMUP) / length)) / 2


dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = torch.nn.parallel.DistributedDataParallel(Regressor().to(DTYPE))
matrices = {"params": [p for p in model.parameters() if p.dim() > 1]}
biases = {"params": [p for p in model.parameters() if p.dim() == 1]}
if BUG != "biases_decayed":
    biases["weight_decay"] = 0.0
optimizer = AdamW([matrices, biases])

for step in range(STEPS):
    for group in optimizer.param_groups[:1] if BUG == "first_group_scheduled" else optimizer.param_groups:
        group["lr"] = rate(step)
    inputs, targets = share(regression_batch(step))
    with autocast():
        loss = squared_error(model(inputs), targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    log(step, loss)
finish()
