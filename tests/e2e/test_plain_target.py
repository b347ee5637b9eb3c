"""The target `torch`: plain tensors, whatever layouts a test asks for."""

import pytest
from harness import run_pytest, run_scripts

from autotest._engine import parsing


@pytest.mark.parametrize("ranks", [1, 2])
def test_layouts_are_ignored_and_faults_are_found(tmp_path, ranks):
    run = run_pytest(tmp_path, "unsharded", "--autotest-target=torch", ranks=ranks, timeout=200)
    kinds = {
        each["id"].partition("::")[2]: [f["kind"] for f in each["findings"]] for each in run.report["tests"]
    }
    wrong = {"test_wrong_value": ["value"], "test_wrong_gradient": ["gradient"]}
    wrong |= {"test_ranks_differ": ["replica"]} if ranks > 1 else {}
    assert {name: found for name, found in kinds.items() if found} == wrong, run.output
    for name in kinds:
        test = run.test(name)
        assert test["outcome"] == ("failed" if name in wrong else "passed"), run.output
        assert not test["cases"]["unsupported"]
        assert [key for key, count in test["layouts"].items() if count] == ["broadcast"]
    if ranks > 1:
        assert {run.finding(name)["layout_class"] for name in wrong} == {"broadcast"}
        errors = run_scripts([run.finding(name)["repro"] for name in wrong], ranks)
        assert all("expected" in str(error) for error in errors), errors


def test_device_types():
    assert [parsing.device(each) for each in ("cpu", "xpu", "mps")] == ["cpu", "xpu", "mps"]
    for unknown in ("gpu", "meta", "cuda:0", "distributed", ""):
        with pytest.raises(ValueError, match="device type that this torch knows"):
            parsing.device(unknown)
    parsing.check_device("xpu", "torch")
    parsing.check_device("xpu", "dtensor")
    with pytest.raises(ValueError, match="only the targets dtensor and torch run on xpu"):
        parsing.check_device("xpu", "paddle")
