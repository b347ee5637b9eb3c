"""Add one invalid strategy to each of 100 random rules of torch's. Exits 1 unless 95 are found and blamed.

python benchmarks/planted_rules.py [SEED]
"""

import itertools
import json
import multiprocessing
import random
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from autotest import sbp
from autotest._adapters.dtensor.registries import HANDLERS
from autotest._catalog.overloads import parameters_of, written_tensors
from autotest._core.objects.tree import leaves_of_type
from autotest._core.world import world
from autotest._draw.layouts import PARTIALS, can_hold
from autotest._draw.terms import partial_terms
from autotest._explore.rules.samples import RuleSamples
from autotest._explore.rules.subjects import rules_of, select_rules
from autotest._explore.samples import Sample
from autotest._oracle.rules import rule_for
from autotest._oracle.tensors.assembly import reduced
from autotest.placement import Placement
from autotest.sbp import Sbp

RULES, GOAL = 100, 95
KINDS = (sbp.broadcast, sbp.split(0), sbp.split(1), *PARTIALS)
Kinds = tuple[Sbp, Sbp, Sbp]  # of the first input, of the other inputs, and of the results


def _pieces(tensor: torch.Tensor, kind: Sbp) -> list[torch.Tensor]:
    if kind.kind == "partial":
        return partial_terms(tensor, kind.reduction, 2, np.random.default_rng(0))
    return (
        list(tensor.chunk(2, kind.dim)) if kind.kind == "split" and kind.dim < tensor.ndim else [tensor] * 2
    )


def _results(sample: Sample, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    copies = [each.detach().clone() for each in tensors]
    given = dict(zip(sample.tensors, copies, strict=True))
    args, kwargs = sample.holding([given.get(at, each) for at, each in enumerate(sample.leaves)])
    torch.manual_seed(0)
    return leaves_of_type(torch.Tensor, sample.function(*args, **kwargs)) or copies[:1]


def _is_silently_wrong(sample: Sample, kinds: Kinds) -> bool:
    """Play both ranks on plain tensors. A random or uninitialised result can only have a wrong shape."""
    tensors, (first, others, result) = list(sample.tensors.values()), kinds
    per_argument = (
        len(sample.arguments[0][0])
        if "_foreach_" in str(sample.function) and isinstance(sample.arguments[0][0], list)
        else 1
    )
    layouts = [first if at < per_argument else others for at in range(len(tensors))]
    if any(
        kind.kind == "partial" and (each.dtype is torch.bool or not can_hold(kind, each.dtype))
        for each, kind in zip(tensors, layouts, strict=True)
    ):
        return False
    try:
        due = _results(sample, tensors)[0]
        ranks = [_results(sample, list(own))[0] for own in zip(*map(_pieces, tensors, layouts), strict=True)]
        got = torch.cat(ranks, result.dim) if result.kind == "split" else ranks[1]
        got = (
            reduced(ranks, result, {"sum": 1, "avg": 2}.get(result.reduction))
            if result.kind == "partial"
            else got
        )
    except (RuntimeError, IndexError, ValueError):
        return False
    is_open = (
        torch.Tag.nondeterministic_seeded in getattr(sample.function, "tags", ())
        or rule_for(f"torch.ops.{sample.function}").uninitialised
    )
    is_off = got.shape == due.shape and not torch.allclose(got.double(), due.double(), 0.01, 0.01, True)
    return (
        len(ranks) == 2
        and first.dim < tensors[0].ndim
        and (got.shape != due.shape or (is_off and not is_open))
    )


def _invalid_strategy(op: Any, samples: list[Sample], rules: Any, rng: random.Random) -> Kinds | None:
    """One whose inputs the rule does not offer yet, if there is such a one."""
    roomy = [
        each
        for each in samples
        if each.tensors and min(next(iter(each.tensors.values())).shape, default=0) > 1
    ]
    if not roomy or op in HANDLERS:
        return None
    sample = rng.choice(roomy)
    offered = rules.offered(sample.function, *sample.arguments, Placement("cpu", [0, 1]))
    taken = {(each[0].sbp[0], each[-1].sbp[0]) for each in offered}
    is_written = 0 in written_tensors(sample.function, *sample.arguments) and not any(
        e.is_out for e in parameters_of(op)
    )
    options: list[Kinds] = [
        (first, others if len(sample.tensors) > 1 else first, result)
        for first, others, result in itertools.product(KINDS, repeat=3)
        if first != sbp.broadcast and others in (first, sbp.broadcast) and (result == first or not is_written)
    ]
    rng.shuffle(options)
    options.sort(key=lambda kinds: kinds[:2] in taken)
    return next((each for each in options if _is_silently_wrong(sample, each)), None)


def _in_a_child(search: Callable[[], Kinds | None]) -> Kinds | None:
    """Some kernels crash on pieces that do not fit together."""
    context = multiprocessing.get_context("fork")
    answers = context.SimpleQueue()
    child = context.Process(target=lambda: answers.put(search()))
    child.start()
    child.join()
    return None if answers.empty() else answers.get()


def _plan(seed: int) -> tuple[dict[str, list[str]], dict[str, str]]:
    """The strategies to plant, and the source of each one's rule."""
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    world.size, rng, rules = 2, random.Random(seed), rules_of("dtensor")
    subjects = [each for each in select_rules("dtensor", (), ()) if each.infos[0].is_registered]
    samples, planted, sources, passed_over = RuleSamples(subjects, seed, rules, ()), {}, {}, 0
    for number in rng.sample(range(len(subjects)), len(subjects)):
        name, op = subjects[number].name, subjects[number].infos[0].op
        own = samples.of(number, torch.float32) or samples.of(number, torch.int64)
        kinds = _in_a_child(partial(_invalid_strategy, op, own, rules, random.Random(f"{seed}/{name}")))
        if kinds and (rule := rules.rule_of(op)):
            planted[name], sources[name] = list(map(repr, kinds)), rule.source
        passed_over += kinds is None
        if len(planted) == RULES:
            break
    print(f"{passed_over} rules were passed over, since no strategy was proven invalid for them")
    return planted, sources


def _names(cause: Any, op: str, kinds: list[str], source: str) -> bool:
    """The rule may have faults of its own, so the cause must also have the planted strategy."""
    inputs, _, results = ((cause and cause["strategy"]) or "").partition(" -> ")
    return (
        bool(results)
        and (cause["op"], cause["source"]) == (op, source)
        and kinds[0] in inputs
        and kinds[2] in results
    )


def main(seed: int) -> int:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    planted, sources = _plan(seed)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "planted.json").write_text(json.dumps(planted))
        shutil.copy(Path(__file__).with_name("planted_rules_ops.py"), folder)
        command = [
            "-m",
            "autotest",
            "sweep",
            "--rules",
            "--ops-from=planted_rules_ops.py",
            "--out=.",
            *planted,
        ]
        subprocess.run([sys.executable, *command], cwd=folder, stdout=subprocess.DEVNULL, timeout=3600)
        tests = json.loads(Path(folder, "report.json").read_text())["tests"]
    blamed = 0
    for test in tests:
        name, causes = test["id"], [each["cause"] for each in test["findings"]]
        blamed += (is_named := any(_names(each, name, planted[name], sources[name]) for each in causes))
        if not is_named:
            print(
                "missed:",
                name,
                planted[name],
                test["cases"],
                [each and (each["strategy"], each["summary"]) for each in causes],
            )
    print(f"{blamed} of {len(planted)} planted strategies were blamed on their rules; the goal is {GOAL}")
    return int(blamed < GOAL)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 0))
