"""Reports of `watch`, `compare` and `search`, made from verdicts without running anything."""

import itertools
import json
import math

from reports import report

from autotest._core.findings import SCRIPT, Finding
from autotest._runs.verdict import Verdict

WHATS = ("output", "gradient", "optimizer's exp_avg", "update")


def found(kind, op=SCRIPT, step=None, message="wrong", **fields):
    return Finding(kind, op, [0, 1], message, optimizer_step=step, **fields)


def entry_of(verdict, **fields):
    entry = {"id": verdict.name, **verdict.conclusion.in_report(), **verdict.tally.in_report(), **fields}
    return json.loads(json.dumps(entry))


def curves(steps):
    """Each rank has its own loss, and both have the same gradient norm."""
    numbers = range(1, steps + 1)
    loss = {rank: [(step, 4 / step**0.3 + math.sin(step + rank) / 9) for step in numbers] for rank in (0, 1)}
    return {"loss": loss, "gradient_norm": {rank: [(step, 2 / step) for step in numbers] for rank in (0, 1)}}


def run_report(command, *findings, steps=10, **fields):
    fields = {"curves": curves(steps), "layout": ["ranks 0 and 1 are replicas"], **fields}
    verdict = Verdict(command, "python train.py", ranks=2, steps=steps, findings=list(findings), **fields)
    return report(entry_of(verdict), command=command, target="torch")


def tensors(steps, layers, wrong=()):
    """`wrong` has the step, the `what` and the layer of each wrong one. Updates are exact."""
    rows = []
    for step, what, layer in itertools.product(range(1, steps + 1), WHATS, range(layers)):
        error = 0.0 if what == "update" else 1e-7 * (1.1 + math.sin(layer * step))
        row = {
            "name": f"model.layers.{layer}.weight",
            "what": what,
            "step": step,
            "allowed": 1e-6 * (2 + layer % 5),
        }
        if (step, what, layer) in wrong:
            rows.append(row | {"status": "wrong", "error": 1.0, "note": "it is 2 times the reference's"})
        else:
            rows.append(row | {"status": "right", "error": error, "note": ""})
    return rows


def search_report(command="autotest compare --ranks 2 -- ACCUM=4 python train.py"):
    """ACCUM=4 is wrong on two ranks. TP=2 is refused on one rank, and is not tried with ACCUM=2."""
    vary, both = (
        {"ranks": ["1", "2"], "TP": ["1", "2"], "ACCUM": ["1", "2", "4"]},
        {"SMOOTHING": ["0", "0.1"]},
    )
    needed, tests = {"ranks": "2", "ACCUM": "4"}, []
    for values in itertools.product(*vary.values(), *both.values()):
        settings = dict(zip([*vary, *both], values, strict=True))
        verdict = Verdict(",".join(map("=".join, settings.items())), "python train.py", settings=settings)
        verdict.ranks, fields = int(settings["ranks"]), {}
        if (settings["TP"], settings["ACCUM"]) == ("2", "2"):
            continue
        if (settings["TP"], settings["ranks"]) == ("2", "1"):
            verdict.obstacle, verdict.is_refused = "TP must divide the ranks", True
        elif needed.items() <= settings.items() and any(test["findings"] for test in tests):
            fields = {"outcome": "failed", "failed_because": "it shows the gradient finding again"}
        elif needed.items() <= settings.items():
            verdict.findings.append(
                found("gradient", "model.norm.weight", 1, factor=2.0, settings=needed, command=command)
            )
        else:
            verdict.steps = 10
        tests.append(entry_of(verdict, **fields))
    search = {"vary": vary, "both": both, "pairs": 30, "covered_pairs": 28, "combinations": 24}
    return report(*tests, command="search", target="torch", search=search)
