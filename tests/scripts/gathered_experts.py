"""Each rank runs its own experts on the rows of all ranks. A bias on the router balances their load."""

import torch
import torch.distributed as dist
from common import (
    BUG,
    DTYPE,
    FEATURES,
    RANK,
    SEED,
    STEPS,
    WORLD,
    autocast,
    finish,
    log,
    regression_batch,
    share,
    squared_error,
)
from exchanges import Join, gather, squared_norm, sum_both_ways, sum_gradients, summed
from nets import WIDTH, FeedForward
from torch import nn

EXPERTS, CHOSEN, CAPACITY_FACTOR, BIAS_SPEED, LIMIT = 4, 2, 2, 0.01, 0.5


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.shared = FeedForward()
        experts = [FeedForward() for _ in range(EXPERTS)]
        own = torch.arange(EXPERTS).chunk(WORLD)[RANK].tolist()
        self.experts = nn.ModuleDict({str(index): experts[index] for index in own})
        self.register_buffer("balance", torch.zeros(EXPERTS))
        self.load = None

    def gates(self, x):
        scores = self.router(x).sigmoid()
        biased = scores + self.balance
        chosen = biased.topk(CHOSEN).indices
        self.load = chosen.flatten().bincount(minlength=EXPERTS).float()
        weights = (biased if BUG == "bias_in_the_gates" else scores).gather(1, chosen)
        weights = weights / weights.sum(1, keepdim=True)
        return weights.new_zeros(scores.shape).scatter(1, chosen, weights)

    def forward(self, x):
        rows = gather(x)
        gates = (Join.apply if BUG == "gate_gradients_not_returned" else gather)(self.gates(x), 0)
        capacity = CAPACITY_FACTOR * CHOSEN * len(x if BUG == "capacity_of_own_rows" else rows) // EXPERTS
        gates = gates.masked_fill((gates > 0).cumsum(0) > capacity, 0)
        term = torch.zeros_like(rows)
        for place, (index, expert) in enumerate(self.experts.items()):
            column = place if BUG == "gates_not_offset" else int(index)
            term = term + gates[:, column, None] * expert(rows)
        part = 0 if BUG == "first_ranks_rows_returned" else RANK
        if BUG == "shared_expert_in_each_term":
            return sum_both_ways(term + self.shared(rows)).chunk(WORLD)[part]
        return sum_both_ways(term).chunk(WORLD)[part] + self.shared(x)

    def rebalance(self):
        load = self.load if BUG == "balanced_by_own_load" else summed(self.load)
        self.balance += BIAS_SPEED * (1 - load / load.mean())


class MixtureRegressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(FEATURES, WIDTH)
        self.mixture = Mixture()
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, x):
        x = self.stem(x)
        return self.head(x + self.mixture(x))


dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = MixtureRegressor().to(DTYPE)
own_weights = list(model.mixture.experts.parameters())
replicas = [weight for name, weight in model.named_parameters() if ".experts." not in name]
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for step in range(STEPS):
    inputs, targets = share(regression_batch(step))
    with autocast():
        loss = squared_error(model(inputs), targets)
    (loss / WORLD).backward()
    sum_gradients(model.parameters() if BUG == "different_experts_summed" else replicas)
    of_experts = squared_norm(own_weights)
    if BUG != "norm_of_own_experts":
        dist.all_reduce(of_experts)
    norm = (squared_norm(replicas) + of_experts).sqrt()
    torch.nn.utils.clip_grads_with_norm_(model.parameters(), LIMIT, norm)
    optimizer.step()
    optimizer.zero_grad()
    model.mixture.rebalance()
    log(step, loss)
finish()
