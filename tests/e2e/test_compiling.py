"""`check_graph` and `--autotest-graph`, on backends with planted faults."""

from pathlib import Path

import pytest
from harness import clean_env, run_pytest, run_scripts

from autotest import autotest
from autotest._engine.backends import chosen_backend
from autotest._engine.known import add_known, read_known
from autotest._findings import Finding, Tally

WRONG = {
    "test_wrong_forward": ("value", "torch.exp"),
    "test_wrong_backward": ("gradient", "torch.sin"),
    "test_wrong_fusion": ("value", "compiled graph"),
    "test_wrong_dropout": ("random", "torch.nn.functional.dropout"),
    "test_raising": ("error", "torch.exp"),
    "test_crashing": ("crash", "torch.exp"),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("backends"), clean_env(TORCHDYNAMO_SUPPRESS_ERRORS="1")
    return run_pytest(folder, "backends", "-k", "not slow", env=env, timeout=600)


@pytest.mark.parametrize(
    ("name", "compiled"),
    [
        ("test_aot_eager", {"aot_eager": 3}),
        ("test_faithful", {"faithful": 1}),
        ("test_dropout", {"faithful": 1}),
        ("test_float32_intermediates", {"keeps_float32": 2}),
        ("test_other_ties", {"other_ties": 1}),
        ("test_writes", {"aot_eager": 1}),
        ("test_left_to_the_run", {}),
    ],
)
def test_a_faithful_backend_passes(run, name, compiled):
    assert (run.test(name)["outcome"], run.test(name)["compiled"]) == ("passed", compiled), run.output


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_backend_is_caught(run, name):
    finding, backend = run.finding(name), name.removeprefix("test_")
    assert (finding["kind"], finding["op"], finding["backend"]) == (*WRONG[name], backend)
    assert f"compiled with {backend}" in finding["message"] and finding["reproduces"]


def test_scripts_fail_until_the_backend_is_mended(run):
    scripts = [Path(run.finding(name)["repro"]) for name in WRONG if name != "test_crashing"]
    mended = [script.with_name(f"mended_{script.name}") for script in scripts]
    for name, script, copy in zip(WRONG, scripts, mended, strict=False):
        copy.write_text(
            script.read_text().replace(f"backends.{name.removeprefix('test_')}", "backends.faithful")
        )
    errors = run_scripts([*scripts, *mended])
    assert all("expected" in str(error) or "no kernel today" in str(error) for error in errors[:5]), errors
    assert errors[5:] == [None] * 5


@pytest.mark.parametrize(
    ("name", "why"), [("test_declining", "not yet"), ("test_graph_break", "no single graph")]
)
def test_no_compiled_case_is_no_pass(run, name, why):
    test = run.test(name)
    assert test["outcome"] == "failed" and not test["findings"] and not any(test["compiled"].values())
    assert why in str(test["not_compiled_because"])
    assert f"{name} asks for check_graph, but no case was compiled" in run.output


def test_replay(run, tmp_path):
    token = run.finding("test_wrong_backward")["replay"]
    again = run_pytest(tmp_path, "backends", f"--autotest-replay={token}", timeout=300)
    assert again.finding("test_wrong_backward")["message"] == run.finding("test_wrong_backward")["message"]


def test_dynamo_turned_off_is_no_pass(tmp_path):
    chosen = ["-k", "faithful or left or never", "--autotest-graph=eager"]
    run = run_pytest(
        tmp_path, "backends", *chosen, ranks=1, env=clean_env(TORCHDYNAMO_DISABLE="1"), timeout=300
    )
    assert run.test("test_faithful")["outcome"] == "failed" and "TORCHDYNAMO_DISABLE" in run.output
    assert run.test("test_left_to_the_run")["compiled"] == {"eager": 0} and "NothingCompiled" in run.output
    assert run.test("test_never")["compiled"] == {}


def test_compiling_is_no_hang(tmp_path):
    run = run_pytest(tmp_path, "backends", "-k", "slow", "--autotest-timeout=2", timeout=300)
    assert run.status == 0 and run.test("test_slow")["compiled"] == {"slow": 1}, run.output


@pytest.mark.parametrize(
    ("of_run", "due"),
    [
        (None, [None, None, "aot_eager", "own"]),
        ("inductor", [None, "inductor", "inductor", "own"]),
        ("off", [None] * 4),
    ],
)
def test_precedence(of_run, due):
    assert [chosen_backend(asked, of_run) for asked in (False, None, True, "own")] == due


def test_an_unknown_backend(tmp_path):
    with pytest.raises(ValueError, match="no backend 'inducter'; did you mean inductor"):
        autotest(check_graph="inducter")
    with pytest.raises(ValueError, match="check_graph must be"):
        autotest(check_graph=1)
    run = run_pytest(tmp_path, "backends", "--autotest-graph=inducter", timeout=300)
    assert run.status == 4 and "did you mean inductor" in run.output


def test_known_findings_tell_compiled_from_eager(tmp_path):
    findings = [Finding("value", "torch.exp", [0], "wrong", backend=each) for each in ("", "inductor")]
    add_known(tmp_path / "known.toml", {"test": Tally(findings=findings, target="torch")})
    matches = [[entry.matches(each) for each in findings] for entry in read_known(tmp_path / "known.toml")]
    assert matches == [[True, False], [False, True]]
