"""Seconds from the start of a command to its first verdict, as a ratio to a bare script with one DTensor op.

python benchmarks/startup.py [rounds]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from runs import print_ratios

MOST = 1.3
BARE = """\
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

x = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)])
assert x.ceil().full_tensor().sum() == 4
print("PASSED", flush=True)
torch.distributed.destroy_process_group()
"""
TEST = """\
from autotest import autotest, random_tensor

@autotest(n=1)
def test_ceil():
    return random_tensor(1, 4).ceil()
"""
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
PYTEST = ["-m", "pytest", "--verbose"]
COMMANDS = {"bare": [*TORCHRUN, "bare.py"], "torchrun": [*TORCHRUN, *PYTEST], "pytest": PYTEST}


def until_verdict(arguments: list[str], folder: str) -> float:
    start, command = time.perf_counter(), ["timeout", "120", sys.executable, "-u", *arguments]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        lines = [(time.perf_counter() - start, line.decode()) for line in process.stdout or ()]
    for seconds, line in lines:  # not the exit status: gloo sometimes aborts the bare script as it ends
        if "PASSED" in line:
            return seconds
    sys.exit("".join(line for _, line in lines))


def main(rounds: str = "15") -> int:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "bare.py").write_text(BARE)
        Path(folder, "test_it.py").write_text(TEST)
        times = [[until_verdict(each, folder) for each in COMMANDS.values()] for _ in range(int(rounds) + 1)]
    bare, *ours = zip(*times[1:], strict=True)  # the first round fills the caches
    return print_ratios((name, each, bare, MOST) for name, each in zip([*COMMANDS][1:], ours, strict=True))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
