"""A finding's script, which needs only torch and transformers."""

import pprint
import re
import textwrap
from typing import Any

import torch
import transformers

from autotest._core.findings import SILENT_KINDS, Finding
from autotest._core.world import world
from autotest._models.transformers.building import LENGTH, MICRO_BATCHES, NOISE, vocabulary
from autotest._models.transformers.checking import LEARNING_RATE, CaseModels
from autotest._report.scripts.frame import rank_setup

_WIDTH = 106
_START = """\
# {title}
# Seen with transformers {transformers} and torch {torch}. Run: torchrun --nproc_per_node {ranks} THIS_FILE
import tempfile
{imports}
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM, DistributedConfig

{rank_setup}options = {options}
torch.manual_seed({seed})
model = AutoModelForCausalLM.from_config(AutoConfig.for_model({model_type!r}, **options))
for weight in model.state_dict().values():
    if weight.is_floating_point():
        weight += {noise} * torch.randn_like(weight)  # zero biases and unit norms would hide faults
with tempfile.TemporaryDirectory() as folder:
    model.save_pretrained(folder{saving})
    plain = AutoModelForCausalLM.from_pretrained(folder, dtype={dtype}).train()
    plan = DistributedConfig({distributed})
    parallel = AutoModelForCausalLM.from_pretrained(folder, dtype={dtype}, distributed_config=plan).train()

batch = torch.randint({vocabulary}, ({rows}, {length}), generator=torch.Generator().manual_seed({seed}))
for ids in batch.chunk({micro_batches}):  # gradient accumulation
    expected = plain(input_ids=ids, labels=ids, use_cache=False)
    expected.loss.backward()
    own = ids{own}.to(parallel.device)
    actual = parallel(input_ids=own, labels=own, use_cache=False)
    actual.loss.backward()
"""
_STEP = f"""\
for each in (plain, parallel):
    torch.optim.SGD(each.parameters(), {LEARNING_RATE}, foreach=False).step()
"""
_COMPARE = """

def check(name, got, want):
    got = torch.zeros_like(want) if got is None else got.full_tensor() if isinstance(got, DTensor) else got
    error = float((got.cpu() - want).norm() / want.norm().clamp(min=1e-30))
    assert got.shape == want.shape and error < {tolerance}, f"{{name}} has a relative error of {{error:.2g}}"


"""
_ALL_GRADIENTS = """\
check("logits", actual.logits.detach(), expected.logits.detach(){own})
for name, weight in plain.named_parameters():
    if weight.grad is not None and weight.grad.norm() > 1e-5:
        check(f"the gradient of {{name}}", parallel.get_parameter(name).grad, weight.grad)
"""


def _checks(finding: Finding, check: CaseModels, own: str) -> str:
    name, is_weight = finding.op, finding.op in dict(check.plain.named_parameters(remove_duplicate=False))
    if finding.kind not in SILENT_KINDS:
        return _STEP if name == "optimizer" else ""
    compare = _COMPARE.format(tolerance=1e-3 if check.dtype.itemsize > 2 else 0.1)
    if not is_weight:
        return compare + _ALL_GRADIENTS.format(own=own)
    what, part = ("the gradient of ", ".grad") if finding.kind == "gradient" else ("", ".detach()")
    sides = ", ".join(f"{side}.get_parameter(name){part}" for side in ("parallel", "plain"))
    line = f'name = {name!r}\ncheck(f"{what}{{name}}", {sides})\n'
    step = "" if finding.kind == "gradient" else _STEP
    return step + compare + line


def dict_source(settings: dict[str, Any]) -> str:
    """The dict as Python source. `pprint` breaks a long entry, so that a text keeps each of its spaces."""
    lines: list[str] = []
    for name, value in settings.items():
        source = pprint.pformat(value, width=max(_WIDTH - len(name) - 5, 40), compact=True, sort_dicts=False)
        entry = f"{name!r}: {source},"
        if lines and len(lines[-1]) + len(entry) < _WIDTH:
            lines[-1] += f" {entry}"
        else:
            lines.append(entry)
    return "{\n" + textwrap.indent("\n".join(lines), "    ") + "\n}"


def script_of(finding: Finding, check: CaseModels) -> str:
    """It exits with an error while the fault is there, and with 0 once it is fixed."""
    case = check.case
    options = dict_source(case.settings)
    own = ".chunk(dist.get_world_size())[dist.get_rank()]" if check.parts > 1 else ""
    start = _START.format(
        title=" ".join(f"{case.id}: {finding.kind} finding in {finding.op}".split()),
        transformers=transformers.__version__,
        torch=torch.__version__.partition("+")[0],
        ranks=world.size,
        imports="from math import inf, nan\n" if re.search(r"\b(inf|nan)\b", options) else "",
        rank_setup=rank_setup(),
        options=options,
        seed=check.seed,
        model_type=case.model_type,
        noise=NOISE,
        saving="" if case.original_format else ", save_original_format=False",
        dtype=check.dtype,
        distributed=", ".join(f"{name}={value!r}" for name, value in case.distributed(world.size).items()),
        vocabulary=vocabulary(check.plain),
        rows=check.rows,
        length=LENGTH,
        micro_batches=MICRO_BATCHES,
        own=own,
    )
    if finding.kind not in SILENT_KINDS:
        start = start.replace("from torch.distributed.tensor import DTensor\n", "")
    return f"{start}{_checks(finding, check, own)}dist.destroy_process_group()\n"
