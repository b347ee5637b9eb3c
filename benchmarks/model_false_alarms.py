"""Run right plans of `check_model` on 20 seeds, and count findings. Exits 1 if there is any.

python benchmarks/model_false_alarms.py
"""

import os
import sys
import tempfile
from pathlib import Path

from runs import ROOT, run_tests

# A test's seed comes from its parameters, so one run serves all seeds.
TESTS = """
import pytest
import torch
import model_plans
from autotest import check_model, globaltest
from models import DP, RIGHT, Net

ADAM = {"optimizer": lambda parameters: torch.optim.AdamW(parameters, lr=1e-2)}
PLANS = {"tp": (model_plans.tensor_parallel, {}), "fsdp": (model_plans.fsdp, DP)}

@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", [*RIGHT, "llama tp", "llama fsdp", "phi tp", "phi fsdp"])
@pytest.mark.parametrize("seed", range(20))
@globaltest
def test_right(seed, name, dtype):
    if name in RIGHT:
        plan, options = RIGHT[name]
        check_model(Net(name in ("ddp", "fsdp")).to(dtype), plan, (torch.randint(24, (4, 6)),), **options)
    else:
        model, (plan, options) = model_plans.ARCHITECTURES[name.split()[0]](), PLANS[name.split()[1]]
        check_model(model.to(dtype), plan, model_plans.tokens(), **options, **ADAM)
"""


def main() -> int:
    os.environ["PYTHONPATH"] = os.pathsep.join(str(ROOT / each) for each in (".", "tests", "tests/e2e/cases"))
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "right_plans.py")).write_text(TESTS)
        tests = run_tests(file)[0]
    alarms = [test for test in tests if test["outcome"] != "passed"]
    for test in alarms:
        print(test["id"], test["findings"])
    rows = [row for test in tests for model in test["models"] for row in model["layers"]]
    closest = max(row["error"] / row["allowed"] for row in rows if row["status"] == "right" and row["error"])
    print(
        f"{len(tests)} runs, {len(rows)} tensors, {len(alarms)} alarms; worst error: {closest:.2f} of allowed"
    )
    return int(bool(alarms))


if __name__ == "__main__":
    sys.exit(main())
