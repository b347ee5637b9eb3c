"""DeepSpeed: in bfloat16 without ZeRO, it steps Adam once as it starts, so the first update is too small."""

import os

import torch

alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
os.environ.update(alone, DS_ACCELERATOR="cpu")
import deepspeed  # noqa: E402

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which would be compiled first
deepspeed.init_distributed("gloo")


def first_update(stage: int) -> float:
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    config = {"train_batch_size": 1, "bf16": {"enabled": True}, "zero_optimization": {"stage": stage}}
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.Adam(model.parameters(), 1), config=config
    )
    engine.backward(engine(torch.ones(1, dtype=torch.bfloat16)).sum())
    engine.step()
    return -model.weight.item()


plain, sharded = first_update(0), first_update(1)
assert abs(plain - 1) < 0.01, (
    f"Adam's first update is {plain:.2f} of the learning rate; with ZeRO-1, {sharded:.2f}"
)
