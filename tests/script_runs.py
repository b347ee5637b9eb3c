"""Run `autotest watch` and `autotest compare` on a script, as a user would."""

import json
import textwrap

from forking import TRAINING
from harness import BIN, finish, start, warm_python

# A DDP loop, into which a test puts a line of its own before the loop, and before and after each step.
_LOOP = """\
import os, signal, sys, time
import torch, torch.distributed as dist
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)
model = net = torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.Tanh(), torch.nn.Linear(12, 3))
{first}
if world > 1:
    model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(1, {steps} + 1):
    x = torch.randn(8, 6, generator=torch.Generator().manual_seed(step)).chunk(world)[rank]
    optimizer.zero_grad()
    loss = (model(x) - x[:, :3]).square().mean()
    {before}
    loss.backward()
    optimizer.step()
    {after}
if world > 1:
    dist.barrier()
    dist.destroy_process_group()
"""


def python(*imports):
    return str(warm_python(*TRAINING, *imports))


def write_loop(folder, first="", before="", after="", steps=3):
    text = _LOOP.format(
        first=textwrap.dedent(first), before=before or "pass", after=after or "pass", steps=steps
    )
    (folder / "train.py").write_text(text)
    return [python(), "train.py"]


def begin(folder, *arguments, **options):
    return start([BIN / "autotest", *map(str, arguments)], folder, **options)


def autotest(folder, *arguments, **options):
    """The finished run, with the report's one test as its `entry`."""
    return ended(begin(folder, *arguments, **options), folder)


def ended(process, folder):
    run = finish(process, folder, 240)
    report = folder / "autotest-report" / "report.json"
    [run.entry] = json.loads(report.read_text())["tests"] if report.exists() else [None]
    return run


def first_finding(run):
    assert run.status == 1, run.output
    return run.entry["findings"][0]
