"""accelerate: after `load_state` within an epoch, the loader shuffles anew, so the wrong rows are skipped."""

import tempfile

import torch
from accelerate import Accelerator

torch.manual_seed(0)
accelerator = Accelerator(cpu=True)
loader = accelerator.prepare(torch.utils.data.DataLoader(range(8), shuffle=True))
with tempfile.TemporaryDirectory() as folder:
    straight = []
    for row in loader:
        straight.append(int(row))
        if len(straight) == 4:
            accelerator.save_state(folder)
    accelerator.load_state(folder)
loader.set_epoch(0)
resumed = [int(row) for row in accelerator.skip_first_batches(loader, 4)]
assert resumed == straight[4:], f"after the rows {straight[:4]} come {resumed} instead of {straight[4:]}"
