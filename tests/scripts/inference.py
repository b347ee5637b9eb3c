"""Generation with no optimizer. PARALLEL splits the `tensors` or the `data`. SAMPLE=1 draws each token."""

import torch
import torch.distributed as dist
from common import BUG, DTYPE, RANK, SEED, STEPS, WORLD, autocast, finish, setting, share, token_batch
from nets import Decoder
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = Decoder().to(DTYPE).eval()
tokens = token_batch(0)[0][:, :5]
if setting("PARALLEL", "tensors") == "data":
    [tokens] = share([tokens])
elif WORLD > 1:
    plan = {
        "blocks.*.mlp.up": ColwiseParallel(),
        "blocks.0.mlp.down": RowwiseParallel(),
        "blocks.1.mlp.down": RowwiseParallel(
            output_layouts=Partial() if BUG == "not_summed" else Replicate()
        ),
    }
    parallelize_module(model, init_device_mesh("cpu", (WORLD,)), plan)
if BUG == "other_epsilon":
    model.norm.eps = 0.5
torch.manual_seed(SEED + RANK if BUG == "sampled_by_rank" else SEED)

with torch.no_grad(), autocast():
    for _ in range(STEPS):
        scores = model(tokens)[:, -1].float()
        chosen = (
            scores.softmax(-1).multinomial(1) if setting("SAMPLE", 0) else scores.argmax(-1, keepdim=True)
        )
        tokens = torch.cat([tokens, chosen], 1)
print(f"rank {RANK}: {tokens[0].tolist()}")
finish()
