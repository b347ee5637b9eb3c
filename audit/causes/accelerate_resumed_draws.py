"""accelerate: the loader that skips batches draws a seed after `load_state`, so dropout gets other masks."""

import tempfile

import torch
from accelerate import Accelerator

torch.manual_seed(0)
accelerator = Accelerator(cpu=True)
loader = accelerator.prepare(torch.utils.data.DataLoader(range(4)))
with tempfile.TemporaryDirectory() as folder:
    straight = []
    for _ in loader:
        straight.append(int(torch.randint(100, ())))
        if len(straight) == 2:
            accelerator.save_state(folder)
    accelerator.load_state(folder)
resumed = [int(torch.randint(100, ())) for _ in accelerator.skip_first_batches(loader, 2)]
assert resumed == straight[2:], f"the resumed steps draw {resumed} instead of {straight[2:]}"
