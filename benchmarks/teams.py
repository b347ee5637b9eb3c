"""Whether teams wait for each other: `python benchmarks/teams.py`. Exits with 1 if the goal is missed.

The ops sleep instead of computing, so the result does not depend on the number of cores. One op takes as long
as all the others together. Teams that went in step, or took fixed halves, would need 1.5 times the ideal.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

_SHORT_OPS, _SECONDS, _GOAL = 12, 1.5, 1.15
_OPS = """
import time
import torch
from torch.distributed.tensor import DTensor
from torch.testing._internal.common_dtype import floating_types
from torch.testing._internal.opinfo.core import OpInfo, SampleInput

def sleeping(name, seconds):
    def op(x):
        time.sleep(seconds * isinstance(x, DTensor))
        return x * 2
    samples = lambda info, device, dtype, requires_grad, **_: [SampleInput(torch.rand(4, dtype=dtype))]
    return OpInfo(name, op=op, dtypes=floating_types(), sample_inputs_func=samples)

ops = [sleeping("long", {count} * {seconds}), *(sleeping(f"short{{at}}", {seconds}) for at in range({count}))]
"""


def seconds_of(jobs: int, each: float) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "ops.py").write_text(_OPS.format(count=_SHORT_OPS, seconds=each))
        options = ["--ops-from=ops.py", "--cases=1", "--timeout=60", f"--jobs={jobs}"]
        began = time.monotonic()
        command = [sys.executable, "-m", "autotest", "sweep", *options]
        subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=600)
        return time.monotonic() - began


def main() -> int:
    ratio = 0.0
    print("| Teams | Time, less that with ops that do not sleep | Ideal |\n|---|---|---|")
    for jobs in (1, 2):
        took, ideal = seconds_of(jobs, _SECONDS) - seconds_of(jobs, 0), 2 * _SHORT_OPS * _SECONDS / jobs
        print(f"| {jobs} | {took:.1f} s | {ideal:.1f} s |")
        ratio = took / ideal
    return int(ratio > _GOAL)


if __name__ == "__main__":
    sys.exit(main())
