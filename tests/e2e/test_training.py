"""`check_model` on whole training steps: each plan of `training_plans` gives what it says it should.

`benchmarks/model_false_alarms.py` runs them in both dtypes on more seeds, and adds those for eight ranks.
"""

import functools
from pathlib import Path

import pytest
from harness import clean_env, run_pytest
from pages import BLOCKS
from training_plans import PLANS, runs


@pytest.fixture(scope="module")
def run_on(tmp_path_factory):
    @functools.cache
    def run(ranks):
        env = clean_env(PLAN_RANKS=str(ranks), PYTHONPATH=str(Path(__file__).parents[1]))
        return run_pytest(tmp_path_factory.mktemp("training"), "training", "--tb=line", ranks=ranks, env=env)

    return run


def entry(run_on, name):
    [(_, dtype, seed)] = [each for each in runs(PLANS[name].ranks) if each[0] == name]
    return run_on(PLANS[name].ranks).test(f"test_plan[{name}-{dtype}-{seed}]")


@pytest.mark.parametrize("name", [name for name, plan in PLANS.items() if plan.ranks <= 4])
def test_plan(run_on, name):
    assert not PLANS[name].flaw(entry(run_on, name), run_on(PLANS[name].ranks).output)


def test_a_pass_says_how_much_was_compared_and_split(run_on):
    [model] = entry(run_on, "compiled_blocks")["models"]
    assert model["compared_elements"] == model["trainable_elements"] == model["elements"] == 5216
    assert (model["split_parameters"], model["parameters"]) == (20, 36)
    said = "Lm on tp=2: the gradients of all 5,216 trainable elements were compared; 20 of 36 parameters"
    assert f"{said} were split (82% of the elements)" in run_on(2).output


@pytest.mark.parametrize(
    ("fault", "when"),
    [
        ('state["adam"]["state"]["2.weight"]["exp_avg_sq"]', "in step 1"),
        ('state["model"]["2.weight"]', "as par"),
    ],
    ids=["optimizer", "weight"],
)
def test_the_recipe_for_checkpoints_catches_a_wrongly_loaded_tensor(tmp_path, fault, when):
    [recipe] = [block.text for block in BLOCKS if "dcp.load" in block.text]
    run = run_pytest(
        tmp_path, recipe.replace("  set_state_dict(", f"  {fault}.mul_(1.1)\n        set_state_dict(")
    )
    [[finding]] = [test["findings"] for test in run.report["tests"]]
    assert (finding["kind"], finding["op"]) == ("value", "2.weight") and finding["message"].startswith(when)
