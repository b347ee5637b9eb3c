"""`autotest models` on real ranks, with the real bugs of transformers 5.27.1."""

import json
import re
import shlex
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from harness import finish, run_command, run_script, start

pytestmark = pytest.mark.skipif(version("transformers") != "5.27.1", reason="the bugs are those of 5.27.1")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "hidden_act": "no such"}))
    names = "phi", "olmo", "apertus", "gpt_oss", "config.json"
    return run_command(
        folder,
        "models",
        *names,
        "--plan=tp",
        "--task=train",
        "--cases=4",
        "--known=known.toml",
        "--write-known",
    )


def ops(run, test):
    return [(each["kind"], each["op"].split(".", 3)[3]) for each in run.findings(test)]


def test_each_fault_of_one_model_is_found(run):
    assert run.status == 1
    names = "mlp.act_fn.alpha_p", "mlp.act_fn.alpha_n", "self_attn.k_norm.weight", "self_attn.q_norm.weight"
    assert ops(run, "apertus[tp]") == [("gradient", each) for each in names]
    firsts = ["is the first to diverge" in finding["message"] for finding in run.findings("apertus[tp]")]
    assert firsts == [True, False, False, False]


def test_faults_behind_options_are_found(run):
    assert run.test("phi[tp]")["outcome"] == run.test("olmo[tp]")["outcome"] == "passed"
    assert ("gradient", "self_attn.k_layernorm.weight") in ops(run, "phi[tp,qk_layernorm=True]")
    assert "modified inplace" in run.finding("olmo[tp,clip_qkv=0.5]")["message"]
    assert run.test("phi[tp,vocab_size=129]")["outcome"] == "passed"


def test_architectures_with_one_cause_are_shown_together(run):
    assert re.search(
        r"no rule is one rank's term.*\n +in: +phi\[tp,qk_layernorm=True\], apertus\[tp\]\n", run.output
    )
    cause = run.findings("apertus[tp]")[-1]["cause"]
    assert cause["strategy"] == "replicated_with_grad_allreduce"
    assert cause["source"].startswith("transformers/distributed/tensor_parallel.py:")


def test_what_a_pass_does_not_cover_is_said(run):
    broken = run.test("llama[tp]")
    assert broken["outcome"] == "skipped" and "KeyError: 'no such'" in broken["skipped_because"]
    assert "tp: 4 of 5 models were checked\nnot checked: llama[tp]" in run.output
    assert "the plan splits next to nothing in: gpt_oss[tp]" in run.output


def test_a_script_fails_on_the_bug_and_passes_without_it(run):
    script = Path(run.findings("apertus[tp]")[-1]["repro"])
    text = script.read_text()
    assert set(re.findall(r"^(?:import|from) (\w+)", text, re.MULTILINE)) == {
        "tempfile",
        "torch",
        "transformers",
    }
    assert "q_norm.weight has a relative error" in run_script(script).output
    script.write_text(text.replace("range(2)", "range(1)"))  # the bug needs accumulation
    assert run_script(script).status == 0


def test_known_findings_replay_and_diff(run, tmp_path):
    assert 'target = "transformers"\nversions = "==5.27.1"' in (run.folder / "known.toml").read_text()
    token = run.finding("olmo[tp,clip_qkv=0.5]")["replay"]
    again = run_command(tmp_path, "models", "olmo", f"--replay={token}", f"--known={run.folder}/known.toml")
    assert again.status == 0
    assert [(each["id"], each["outcome"]) for each in again.report["tests"]] == [
        ("olmo[tp,clip_qkv=0.5]", "xfailed")
    ]
    fixed = run.report
    [test] = [each for each in fixed["tests"] if "clip_qkv" in each["id"]]
    test.update(run.test("olmo[tp]"), id=test["id"])
    (tmp_path / "fixed.json").write_text(json.dumps(fixed))
    diff = finish(
        start([sys.executable, "-m", "autotest", "diff", run.folder, "fixed.json"], tmp_path), tmp_path
    )
    assert "0 broke, 1 fixed" in diff.output


def test_expert_parallelism_and_fsdp_under_a_launcher(tmp_path):
    run = run_command(
        tmp_path, *shlex.split("models mixtral --plan ep,fsdp --task train --cases 4"), launcher="torchrun"
    )
    assert run.status == 0, run.output
    assert {"mixtral[ep]", "mixtral[ep,fsdp_size=2]", "mixtral[fsdp]"} < {
        each["id"] for each in run.report["tests"]
    }
    for [model] in (each["models"] for each in run.report["tests"]):
        assert model["compared_elements"] + model["zero_elements"] == model["trainable_elements"]
        assert model["compared_elements"] > model["zero_elements"] and model["split_parameters"]


def test_a_checkpoint_that_does_not_load_is_explained_and_converted(tmp_path):
    run = run_command(tmp_path, "models", "param2moe", "--plan=tp", "--task=train", "--cases=1")
    message = run.finding("param2moe[tp]")["message"]
    assert "q_proj.weight | CONVERSION" in message and "split_with_sizes" in message
    assert ("gradient", "self_attn.q_norm.weight") in ops(run, "param2moe[tp,save_original_format=False]")


def test_without_transformers_the_error_says_how_to_install_it(tmp_path):
    code = "import sys, runpy; sys.modules['transformers'] = None; runpy.run_module('autotest')"
    run = finish(start([sys.executable, "-c", code, "models"], tmp_path), tmp_path)
    assert run.status == 2 and "pip install transformers accelerate" in run.output
