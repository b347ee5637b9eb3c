"""Real bugs of DTensor are found by tests that name no layout, shrunk, and shown by their scripts."""

import math
import re
import shlex
from importlib.metadata import version
from pathlib import Path

import pytest
from harness import BIN, finish, run_pytest, run_script, run_scripts, start
from packaging.specifiers import SpecifierSet

ALWAYS = ">=2.13,<2.15"  # the versions of torch in which each was seen
BUGS = {
    "mse_loss": ("gradient", "torch.nn.functional.mse_loss", ALWAYS),
    "cross_entropy": ("value", "torch.nn.functional.cross_entropy", "==2.13.*"),
    "vector_times_matrix": ("shape", "torch.matmul", ALWAYS),
    "conv1d": ("shape", "torch.nn.functional.conv1d", ALWAYS),
    "norm_then_sum": ("value", "torch.sum", "==2.13.*"),
    "item": ("value", "torch.Tensor.item", ALWAYS),
    "write_through_a_slice": ("value", "torch.zero_", ALWAYS),
    "batch_norm": ("value", "torch.nn.functional.batch_norm", ALWAYS),
    "index_add": ("shape", "torch.index_add_", ALWAYS),
    "topk": ("shape", "torch.topk", ALWAYS),
    "argmax": ("value", "torch.argmax", ALWAYS),
    "max": ("value", "torch.max", ALWAYS),
    "fill": ("value", "torch.fill_", ALWAYS),
    "add_integers": ("dtype", "torch.add", ALWAYS),
    "vector_norm": ("value", "torch.linalg.vector_norm", ALWAYS),
    "bernoulli": ("random", "torch.bernoulli", ALWAYS),
}
PRESENT = [name for name, (*_, versions) in BUGS.items() if version("torch") in SpecifierSet(versions)]
pytestmark = pytest.mark.skipif(not PRESENT, reason="the bugs of this version of torch are not on record")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_pytest(tmp_path_factory.mktemp("real"), "real_bugs")


def found(run, name):
    matches = [each for each in run.findings(f"test_{name}") if (each["kind"], each["op"]) == BUGS[name][:2]]
    assert matches, run.findings(f"test_{name}")
    return matches[0]


@pytest.mark.parametrize("name", PRESENT)
def test_bug_is_found_and_shrunk(run, name):
    finding = found(run, name)
    assert finding["reproduces"]
    assert max(math.prod(tensor["shape"]) for tensor in finding["inputs"]) <= 8


def test_scripts_show_expected_and_actual(run):
    scripts = [found(run, name)["repro"] for name in PRESENT]
    for script, error in zip(scripts, run_scripts(scripts), strict=True):
        assert error and error.startswith("AssertionError") and "expected" in error and "actual" in error, (
            script
        )
        assert "autotest" not in Path(script).read_text()


def test_a_script_runs_as_its_header_says(run):
    script = run_script(found(run, "topk")["repro"])
    assert script.status != 0
    assert "AssertionError: expected shape" in script.output


def test_a_finding_that_depends_on_an_earlier_call_replays(run):
    text = run.output.partition("_ test_topk _")[2]
    assert "it depends on earlier calls" in text.partition("cases:")[0]
    program, *arguments = shlex.split(re.search(r"replay: +(.*)", text)[1])
    again = finish(
        start([BIN / program, *arguments, "--autotest-json=again/report.json"], run.folder),
        run.folder / "again",
    )
    assert again.test("test_topk")["cases"] == {"checked": 1, "rejected": 0, "unsupported": 0}
    assert again.finding("test_topk")["message"] == found(run, "topk")["message"]


def test_an_error_on_an_empty_shard_is_reported_and_survived(run):
    [finding] = [each for each in run.findings("test_argmax") if each["kind"] == "desync"]
    assert finding["ranks"] == [1]
    cases = run.test("test_argmax")["cases"]
    assert cases["checked"] > 40 and cases["checked"] + cases["unsupported"] == 50  # it declines stripes
