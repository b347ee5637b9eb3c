"""Paddle as the target, on real ranks."""

import re
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec

import pytest
from harness import clean_env, leftovers, run_pytest, run_script, run_scripts, write_test

needs_paddle = pytest.mark.skipif(not find_spec("paddle"), reason="pip install '.[paddle]'")
has_the_bugs = pytest.mark.skipif(
    not find_spec("paddle") or version("paddlepaddle") != "3.3.1", reason="the bugs are those of Paddle 3.3.1"
)


@pytest.fixture(scope="module")
def bugs(tmp_path_factory):
    """Under torchrun, with the crash first, so that the other tests need Paddle's groups to start again."""
    return run_pytest(tmp_path_factory.mktemp("bugs"), "paddle_bugs", launcher="torchrun", timeout=400)


@pytest.fixture(scope="module")
def everyday(tmp_path_factory):
    return run_pytest(tmp_path_factory.mktemp("everyday"), "on_paddle", timeout=400)


@has_the_bugs
@pytest.mark.parametrize(
    ("test", "kind", "op"),
    [
        ("test_reshard", "crash", "to_global"),
        ("test_eigh", "gradient", "torch.linalg.eigh"),
        ("test_mean", "value", "torch.mean"),
    ],
)
def test_a_real_bug_is_found(bugs, test, kind, op):
    assert {(each["kind"], each["op"]) for each in bugs.findings(test)} == {(kind, op)}, bugs.output


@has_the_bugs
def test_dtensor_shares_the_run(bugs):
    assert bugs.test("test_dtensor_in_the_same_run")["outcome"] == "passed", bugs.output
    assert bugs.report["versions"]["paddle"] == "3.3.1"
    assert not leftovers(bugs.folder)


@has_the_bugs
def test_scripts_fail_for_the_real_reason(bugs, everyday):
    paths = [bugs.folder / bugs.findings(name)[0]["repro"] for name in ("test_eigh", "test_mean")]
    assert not any(re.search("(import|from) autotest", path.read_text()) for path in paths)
    # With another op in place of Paddle's faulty one, the same script passes.
    mended = paths[1].with_name("mended.py")
    text, count = re.subn(r"paddle\.mean\((x\d+)", r"(1 / \1.shape[0]) * paddle.sum(\1", paths[1].read_text())
    mended.write_text(text)
    planted = everyday.folder / everyday.findings("test_wrong_gradient")[0]["repro"]
    *endings, last = run_scripts([*paths, planted, mended])
    assert all(re.match(r"AssertionError: \s*expected", each or "") for each in endings), endings
    assert (count, last) == (1, None)
    crash = run_script(bugs.folder / bugs.findings("test_reshard")[0]["repro"])
    assert crash.status and "SIGSEGV" in crash.output, crash.output


@needs_paddle
@pytest.mark.parametrize(
    "name",
    [
        "spellings",
        "training",
        "plain_tensors",
        "random_op",
        "no_gradient_for_zeros",
        "listens_on_loopback_only",
    ],
)
def test_sound_code_passes(everyday, name):
    test = everyday.test(f"test_{name}")
    assert (test["outcome"], test["cases"]["unsupported"]) == ("passed", 0), (test, everyday.output)


@needs_paddle
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("wrong_value", "value"),
        ("wrong_gradient", "gradient"),
        ("lost_gradient", "gradient"),
        ("changed_argument", "value"),
    ],
)
def test_a_planted_fault_is_blamed_on_its_op(everyday, name, kind):
    found = {(each["kind"], each["op"]) for each in everyday.findings(f"test_{name}")}
    assert found == {(kind, "torch.sin")}, everyday.output


@needs_paddle
@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("no_mapping", "has no counterpart in the table"),
        ("no_argument", "no counterpart of the argument padding_idx"),
        ("written_for_torch", "give dual() a target in paddle"),
        ("write_through_a_view", "which results are views"),
    ],
)
def test_a_call_without_counterpart_is_neither_pass_nor_finding(everyday, name, why):
    test = everyday.test(f"test_{name}")
    assert (test["cases"]["checked"], test["findings"]) == (0, []) and test["outcome"] != "passed", test
    assert why in "".join(test["unchecked_because"])


@pytest.mark.parametrize(
    ("module", "arguments", "status"),
    [
        ("pytest", ["--autotest-target=paddle"], 4),
        ("pytest", ["test_paddle_bugs.py"], 2),
        ("autotest", ["sweep", "--target", "paddle"], 2),
    ],
)
def test_a_missing_framework_gives_the_install_command(tmp_path, module, arguments, status):
    write_test(tmp_path, "paddle_bugs")
    program = (
        f"import runpy, sys; sys.modules['paddle'] = None; runpy.run_module({module!r}, run_name='__main__')"
    )
    line = [sys.executable, "-c", program, *arguments]
    run = subprocess.run(line, cwd=tmp_path, env=clean_env(), capture_output=True, text=True, timeout=120)
    assert run.returncode == status and "pip install '.[paddle]'" in run.stdout + run.stderr, run


@needs_paddle
def test_a_model_is_checked_on_torch_and_the_report_says_so(tmp_path):
    run = run_pytest(tmp_path, "models", "-k", "test_uncompared", "--autotest-target=paddle")
    assert run.status == 0, run.output
    assert run.report["target"] == "dtensor" and "paddle" not in run.report["versions"]
    assert re.search(r"^dtensor \S+ on 2 ranks", run.output, re.MULTILINE), run.output
