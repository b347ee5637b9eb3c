"""A finding's script, which needs only torch and transformers."""

import pprint
import re
import textwrap
from typing import Any

import torch
import transformers

from autotest._core.findings import SILENT_KINDS, Finding
from autotest._core.world import world
from autotest._models.transformers.batches import GENERATE_OPTIONS, NEW_TOKENS, Generation
from autotest._models.transformers.building import MICRO_BATCHES, NOISE
from autotest._models.transformers.checking import LEARNING_RATE, CaseCheck, GenerationCheck, TrainingCheck
from autotest._models.transformers.whole_text import TOLERANCE
from autotest._report.scripts.frame import rank_setup

_WIDTH = 106
_START = """\
# {title}
# Seen with transformers {transformers} and torch {torch}. Run: torchrun --nproc_per_node {ranks} THIS_FILE
{imports}

{rank_setup}options = {options}
torch.manual_seed({seed})
model = AutoModelForCausalLM.from_config(AutoConfig.for_model({model_type!r}, **options))
for weight in model.state_dict(keep_vars=True).values():
    if weight.is_floating_point() and (isinstance(weight, torch.nn.Parameter) or len(weight.unique()) == 1):
        weight.data += {noise} * torch.randn_like(weight)  # zero biases and unit norms would hide faults
"""
# Once the process group has started, only rank 0 would save.
_ON_EVERY_RANK = "model.should_save_on_this_rank = lambda _: True  # each has a folder of its own\n"
# On an accelerator transformers would take kernels from its hub, which the run did not.
_WITHOUT_HUB_KERNELS = 'import os\nos.environ["USE_HUB_KERNELS"] = "NO"\n'
_PLAIN = """\
with tempfile.TemporaryDirectory() as folder:
    model.save_pretrained(folder{saving})
    plain = AutoModelForCausalLM.from_pretrained(folder, dtype={dtype}).{mode}()
"""
_PARALLEL = """\
    plan = DistributedConfig({distributed})
    parallel = AutoModelForCausalLM.from_pretrained(folder, dtype={dtype}, distributed_config=plan).{mode}()
"""
_COMPARE = """

def check(name, got, want):
    got = torch.zeros_like(want) if got is None else got.full_tensor() if isinstance(got, DTensor) else got
    assert got.shape == want.shape, f"{{name}} has the shape {{got.shape}}, and not {{want.shape}}"
    error = float((got.cpu() - want).norm() / want.norm().clamp(min=1e-30))
    assert error < {tolerance}, f"{{name}} has a relative error of {{error:.2g}}"


"""
_BACKWARD = """
batch = {batch}
for part in range({micro_batches}):  # gradient accumulation
    inputs = {{name: torch.tensor(rows).chunk({micro_batches})[part] for name, rows in batch.items()}}
    expected = plain(**inputs, use_cache=False)
    (expected.loss / {micro_batches}).backward()
    own = {{name: rows{own}.to(parallel.device) for name, rows in inputs.items()}}
    actual = parallel(**own, use_cache=False)
    (actual.loss / {micro_batches}).backward()
"""
_STEP = f"""\
for side in (plain, parallel):
    torch.optim.SGD(side.parameters(), {LEARNING_RATE}, foreach=False).step()
    side.zero_grad()
"""
_ALL_GRADIENTS = """\
check("logits", actual.logits.detach(), expected.logits.detach(){own})
for name, weight in plain.named_parameters():
    if weight.grad is not None and weight.grad.norm() > 1e-5:
        check(f"the gradient of {{name}}", parallel.get_parameter(name).grad, weight.grad)
"""
_GENERATE = """

def generate(model, text, mask, **options):
    \"""The prompts are the start of `text`, and the model is made to choose the rest as its new tokens.\"""

    def force(ids, scores):
        return torch.nn.functional.one_hot(text[:, ids.shape[1]], scores.shape[1]).to(scores)

    options |= {options}
    options |= {{"logits_processor": [force], "return_dict_in_generate": True, "output_logits": True}}
    mask = mask.to(model.device)
    return model.generate(text[:, : mask.shape[1]].to(model.device), attention_mask=mask, **options)
"""
_PROMPTS = """\
text = torch.tensor({text})
mask = torch.tensor({mask})
cache = {options}
"""
_BOTH_SIDES = """\
expected = generate(plain, text{own}, mask{own}, **cache)
actual = generate(parallel, text{own}, mask{own}, **cache)
"""
_LOGITS = """\
for step, (got, want) in enumerate(zip(actual.logits, expected.logits)):
    check(f"the tensor of logits in decoding step {step}", got, want)
"""
_CACHES = """\
layers = [part.layers for side in (actual, expected) for part in side.values() if hasattr(part, "layers")]
for number, (own, whole) in enumerate(zip(*layers)):
    for name in ("keys", "values") if getattr(whole, "keys", None) is not None else ():
        got, want = getattr(own, name).cpu(), getattr(whole, name)
        dist.all_gather_object(parts := [None] * dist.get_world_size(), got)
        got = got if got.shape == want.shape else torch.cat(parts, 1)  # each rank has some of the heads
        check(f"layer {number}'s cache of {name}", got, want)
"""
_FIRST_OF_EQUALS = """\
def topk(input, k, dim=-1, largest=True, sorted=True):
    ordered = input.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk([part.narrow(dim, 0, k) for part in ordered])


torch.topk = torch.Tensor.topk = topk  # so that both passes take the same of equal scores
"""
_WHOLE_TEXT = f"""\
decoded = torch.stack(generate(plain, text, mask, **cache).logits, 1)
for row in range(len(text)):
    ids = text[row : row + 1, int((mask[row] == 0).sum()) : -1]  # without its padding
    whole = plain(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits.detach()
    for step, (got, want) in enumerate(zip(decoded[row], whole[0, -{NEW_TOKENS}:])):
        error = float((got - want).norm() / want.norm())
        assert error <= {TOLERANCE}, f"row {{row}} has a relative error of {{error:.2g}} in step {{step}}"
"""
_IMPORTS = {  # by a name that the script may use
    "tempfile": "import tempfile",
    "inf|nan": "from math import inf, nan",
    "torch": "\nimport torch",
    "dist": "import torch.distributed as dist",
    "DTensor": "from torch.distributed.tensor import DTensor",
}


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


def _own_rows(check: CaseCheck) -> str:
    return ".chunk(dist.get_world_size())[dist.get_rank()]" if check.parts > 1 else ""


def _compare(check: CaseCheck) -> str:
    return _COMPARE.format(tolerance=1e-3 if check.dtype.itemsize > 2 else 0.1)


def _training(finding: Finding, check: TrainingCheck, step: int | None) -> str:
    own, name = _own_rows(check), finding.op
    passes = _STEP.join(
        _BACKWARD.format(
            batch=dict_source({key: rows.tolist() for key, rows in batch.items() if key != "use_cache"}),
            micro_batches=MICRO_BATCHES,
            own=own,
        )
        for batch in check.batches[:step]
    )
    if finding.kind not in SILENT_KINDS:
        return passes + (_STEP if name == "optimizer" else "")
    if name not in dict(check.plain.named_parameters(remove_duplicate=False)):
        return passes + _compare(check) + _ALL_GRADIENTS.format(own=own)
    what, part = ("the gradient of ", ".grad") if finding.kind == "gradient" else ("", ".detach()")
    sides = ", ".join(f"{side}.get_parameter(name){part}" for side in ("parallel", "plain"))
    line = f'name = {name!r}\ncheck(f"{what}{{name}}", {sides})\n'
    return passes + ("" if finding.kind == "gradient" else _STEP) + _compare(check) + line


def _prompts(generation: Generation) -> str:
    text, mask = (
        pprint.pformat(rows.tolist(), width=_WIDTH - 20).replace("\n", "\n" + " " * 20)
        for rows in (generation.text, generation.mask)
    )
    return _PROMPTS.format(text=text, mask=mask, options=generation.options)


def _generating(finding: Finding, check: GenerationCheck, step: int | None, is_in_cache: bool) -> str:
    function = _GENERATE.format(options=dict_source(GENERATE_OPTIONS).replace("\n", "\n    "))
    if check.shared_fault and check.is_shared(finding):
        generation, mismatch = check.shared_fault
        ties = _FIRST_OF_EQUALS if mismatch.has_ties_settled else ""
        return f"{function}\n\n{ties}{_prompts(generation)}{_WHOLE_TEXT}"
    calls = [
        _prompts(generation) + _BOTH_SIDES.format(own=_own_rows(check))
        for generation in (check.generations if step is None else [check.generations[step - 1]])
    ]
    if finding.kind not in SILENT_KINDS:
        return f"{function}\n\n{''.join(calls)}"
    return function + _compare(check) + "".join(calls) + _LOGITS + (_CACHES if is_in_cache else "")


def script_of(finding: Finding, check: CaseCheck, step: int | None, is_in_cache: bool) -> str:
    """It exits with an error while the fault is there, and with 0 once it is fixed.

    `step` counts the batches from 1, and is None if it is not known which one shows the finding.
    """
    case, is_shared = check.case, isinstance(check, GenerationCheck) and check.is_shared(finding)
    if isinstance(check, GenerationCheck):
        task = _generating(finding, check, step, is_in_cache)
    else:
        assert isinstance(check, TrainingCheck)
        task = _training(finding, check, step)
    models = (_PLAIN if is_shared else _PLAIN + _PARALLEL).format(
        saving="" if case.original_format else ", save_original_format=False",
        dtype=torch.float32 if is_shared else check.dtype,
        mode="eval" if case.generates else "train",
        distributed=", ".join(f"{name}={value!r}" for name, value in case.distributed(world.size).items()),
    )
    body, options = (
        models + task + ("" if is_shared else "dist.destroy_process_group()\n"),
        dict_source(case.settings),
    )
    imports = [
        line
        for names, line in _IMPORTS.items()
        if re.search(rf"\b({names})\b", rank_setup() + options + body)
    ]
    classes = "AutoConfig, AutoModelForCausalLM" + ("" if is_shared else ", DistributedConfig")
    start = _START.format(
        title=" ".join(f"{case.id}: {finding.kind} finding in {finding.op}".split()),
        transformers=transformers.__version__,
        torch=torch.__version__.partition("+")[0],
        ranks=1 if is_shared else world.size,
        imports="\n".join([*imports, f"from transformers import {classes}"]),
        rank_setup=rank_setup(),
        options=options,
        seed=check.seed,
        model_type=case.model_type,
        noise=NOISE,
    )
    if world.device != "cpu":
        start += _WITHOUT_HUB_KERNELS
    return start + (_ON_EVERY_RANK if rank_setup() else "") + body
