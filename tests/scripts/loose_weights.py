"""A prompt and a learned scale that are in no module. With MODULE=0, the whole model is plain tensors."""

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
    setting,
    share,
    squared_error,
)
from nets import Regressor

MODULE = setting("MODULE", 1)

dist.init_process_group("gloo")
torch.manual_seed(SEED)
if MODULE:
    model = torch.nn.parallel.DistributedDataParallel(Regressor().to(DTYPE))
    wrapped, loose = list(model.parameters()), []
else:
    wrapped, loose = (
        [],
        [torch.randn(shape, dtype=DTYPE, requires_grad=True) for shape in ((FEATURES, 8), (8, 3))],
    )

    def model(inputs):
        return (inputs @ loose[0]).tanh() @ loose[1]


torch.manual_seed(SEED + RANK if BUG == "prompt_by_rank" else SEED + 1)
prompt = torch.randn(FEATURES, dtype=DTYPE, requires_grad=True)
log_scale = torch.nn.Parameter(torch.zeros((), dtype=DTYPE))
optimizer = torch.optim.AdamW([*wrapped, *loose, prompt, log_scale], lr=0.01)
if BUG == "layer_in_a_list":
    model.module.extras = [torch.nn.Linear(3, 3, dtype=DTYPE)]
    model.module.register_forward_hook(lambda net, _, outputs: net.extras[0](outputs))

for step in range(STEPS):
    inputs, targets = share(regression_batch(step))
    with autocast():
        loss = squared_error(model(inputs + prompt) * log_scale.exp(), targets)
    loss.backward()
    for weight in [*loose, prompt] if BUG == "scale_not_reduced" else [*loose, prompt, log_scale]:
        dist.all_reduce(weight.grad)
        weight.grad /= 1 if BUG == "not_divided" else WORLD
    optimizer.step()
    optimizer.zero_grad()
    log(step, loss)
finish()
