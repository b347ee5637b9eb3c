"""Steps that are more than one backward pass: a look ahead as in SAM, `torch.func`, and a queue of keys."""

import torch
import torch.distributed as dist
from common import (
    BATCH,
    BUG,
    DTYPE,
    RANK,
    SEED,
    STEPS,
    WORLD,
    autocast,
    finish,
    regression_batch,
    setting,
    squared_error,
)
from nets import Regressor

SCALE = WORLD if BUG == "times_ranks" else 1


def loss_of(inputs, targets):
    with autocast():
        return SCALE * squared_error(model(inputs), targets)


def look_ahead(inputs, targets):
    loss_of(inputs, targets).backward()
    weights = list(model.parameters())
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in weights])
    moves = [0.05 * weight.grad / norm for weight in weights]
    with torch.no_grad():
        torch._foreach_add_(weights, moves)
    optimizer.zero_grad()
    loss_of(inputs, targets).backward()
    with torch.no_grad():
        torch._foreach_sub_(weights, moves)


def functional(inputs, targets):
    def loss_at(weights):
        with autocast():
            return SCALE * squared_error(torch.func.functional_call(net, weights, inputs), targets)

    gradients = torch.func.grad(loss_at)({name: weight.detach() for name, weight in net.named_parameters()})
    for name, weight in net.named_parameters():
        dist.all_reduce(gradients[name], dist.ReduceOp.AVG)
        weight.grad = gradients[name]


def queue(inputs, targets):
    with autocast():
        keys = model(inputs).float()
    (squared_error(keys, targets) + (keys @ net.queue.float().T).logsumexp(1).mean()).backward()
    dist.all_gather(parts := [torch.empty_like(keys) for _ in range(WORLD)], keys.detach())
    net.queue.copy_(torch.cat([keys.detach()] * WORLD if BUG == "own_keys_twice" else parts))


dist.init_process_group("gloo")
torch.manual_seed(SEED)
net = Regressor()
net.register_buffer("queue", torch.randn(BATCH, 3))
model = torch.nn.parallel.DistributedDataParallel(net.to(DTYPE))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
method = globals()[setting("METHOD", "look_ahead")]

for step in range(STEPS):
    method(*(tensor[RANK::WORLD] for tensor in regression_batch(step)))
    optimizer.step()
    optimizer.zero_grad()
finish()
