"""`autotest sweep --rules`, on a user's rules with planted faults and on torch's own."""

import shutil
from importlib.metadata import version

import pytest
from harness import CASES, run_command, run_scripts

from autotest._cli.main import main


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rules")
    shutil.copy(CASES / "own_rules.py", folder)
    return run_command(folder, "sweep", "--rules", "mylib.*", "--ops-from=own_rules.py", "--cases=60")


def strategies(run, op):
    return {each["cause"] and each["cause"]["strategy"] for each in run.findings(op)}


def test_a_users_rules_are_swept_without_any_sample(own):
    assert "(S(1), S(0), B) -> P(sum)" in strategies(own, "mylib.affine.default")
    assert strategies(own, "mylib.square.default") == {"(P(max)) -> P(max)"}
    assert set() < strategies(own, "mylib.scan.default") <= {f"(S({dim})) -> S({dim})" for dim in range(3)}
    passed = [each["id"] for each in own.report["tests"] if each["outcome"] == "passed"]
    assert {"mylib.sound_affine.default", "mylib.sound_scan.default"} <= set(passed)
    assert "mylib.scan.default" not in passed


def test_every_strategy_is_tried(own):
    tried = own.test("mylib.sound_affine.default")["strategies"]
    assert len(tried) == 4 and all(tried.values())
    assert (own.report["rules"]["registered"], own.report["rules"]["exercised"], own.status) == (9, 9, 1)


def test_a_finding_replays_with_its_cause(own, tmp_path):
    shutil.copy(CASES / "own_rules.py", tmp_path)
    first = own.findings("mylib.square.default")[0]
    again = run_command(
        tmp_path, "sweep", "--rules", "--ops-from=own_rules.py", f"--replay={first['replay']}"
    )
    assert again.finding("mylib.square.default")["cause"] == first["cause"]


FORMS = {
    "aten.add.out": "error",
    "aten.fill_.Scalar": "value",
    "aten._foreach_add.List": "dtype",
    "aten._fused_adam_.default": "value",
    "aten.mse_loss_backward.default": "value",
    "aten.linalg_vector_norm.default": "value",
    "torch.distributed.tensor.ones": "value",
}
SOUND = "aten.sin.default", "aten.square.default", "aten.mul.Scalar", "aten.new_empty.default"


@pytest.mark.skipif(not version("torch").startswith("2.13."), reason="the bugs are those of 2.13")
def test_each_form_of_torchs_ops_is_exercised(tmp_path):
    run = run_command(tmp_path, "sweep", "--rules", *FORMS, *SOUND, "_scaled_mm.default", "--cases=100")
    assert not [op for op, kind in FORMS.items() if kind not in {each["kind"] for each in run.findings(op)}]
    assert {run.test(op)["outcome"] for op in SOUND} == {"passed"}
    account = run.report["rules"]
    assert (account["registered"], account["exercised"]) == (10, 9)
    assert [each["op"] for each in account["missed"]] == ["aten._scaled_mm.default"]
    assert f"not exercised: aten._scaled_mm.default: {account['missed'][0]['why']}" in run.output


@pytest.mark.skipif(not version("torch").startswith("2.13."), reason="the bugs are those of 2.13")
def test_scripts_show_a_lost_write_and_a_tie_that_no_strategy_offers(tmp_path):
    ops = "prims.copy_to.default", "aten.argmax.default"
    run = run_command(tmp_path, "sweep", "--rules", *ops, "--cases=100")
    wrong = [[each["repro"] for each in run.findings(op) if each["kind"] == "value"] for op in ops]
    assert all(wrong)
    endings = run_scripts([tmp_path / path for paths in wrong for path in paths])
    assert all(each and "AssertionError" in each for each in endings)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["aten.cumsun"], "the nearest are aten.cumsum,"),
        (["mylib.*"], "rules of your own need --ops-from"),
        (["--target=torch"], "does not tell its sharding rules"),
        (["--errors"], "--rules takes no --errors"),
    ],
)
def test_a_wrong_command_line_names_the_cause(tmp_path, capsys, arguments, words):
    assert main(["sweep", "--rules", *arguments, f"--out={tmp_path}/out"]) == 2
    assert words in capsys.readouterr().err
