"""Under torchrun: run many repro scripts in one set of processes, and print how each ended on rank 0."""

import json
import runpy
import sys

import torch.distributed as dist
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

# Only an error's type and text are shown. `torch.manual_seed` formats the whole stack three times, which
# would be most of the time of a script with thousands of draws.
sys.tracebacklimit = 1
dist.init_process_group("gloo")
dist.init_process_group = dist.destroy_process_group = lambda *args: None
endings = []
for path in sys.argv[1:]:
    _clear_sharding_prop_cache()
    ending = None
    try:
        runpy.run_path(path, run_name="__main__")
    except Exception as error:
        ending = f"{type(error).__name__}: {error}"
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, ending)
    endings.append(next(filter(None, everyone), None))
if dist.get_rank() == 0:
    print("ENDINGS", json.dumps(endings))
dist.distributed_c10d.destroy_process_group()
