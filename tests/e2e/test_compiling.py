"""`check_graph` and `--autotest-graph`, on backends with planted faults."""

from importlib.metadata import version
from pathlib import Path

import pytest
from harness import clean_env, run_command, run_pytest, run_scripts

from autotest import autotest
from autotest._core.findings import Finding, Tally
from autotest._engine.compile.backends import chosen_backend
from autotest._engine.known.entries import add_known, read_known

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
        ("test_unused_result_of_plain_torch", {"aot_eager": 1}),
        ("test_unused_result_without_backward", {"aot_eager": 1}),
    ],
)
def test_a_faithful_backend_passes(run, name, compiled):
    assert (run.test(name)["outcome"], run.test(name)["compiled"]) == ("passed", compiled), run.output


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_backend_is_caught(run, name):
    finding, backend = run.finding(name), name.removeprefix("test_")
    assert (finding["kind"], finding["op"], finding["backend"]) == (*WRONG[name], backend)
    assert f"compiled with {backend}" in finding["message"] and finding["reproduces"]


@pytest.fixture(scope="module")
def endings(run):
    """Of the wrong backends' scripts, of the same with a faithful backend, and of an unused result's."""
    scripts = [Path(run.finding(name)["repro"]) for name in WRONG if name != "test_crashing"]
    mended = [script.with_name(f"mended_{script.name}") for script in scripts]
    for name, script, copy in zip(WRONG, scripts, mended, strict=False):
        copy.write_text(
            script.read_text().replace(f"backends.{name.removeprefix('test_')}", "backends.faithful")
        )
    return run_scripts([*scripts, *mended, *(each["repro"] for each in run.findings("test_unused_result"))])


def test_scripts_fail_until_the_backend_is_mended(endings):
    errors = endings[:10]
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


UNUSED_RESULTS_FAIL = pytest.mark.skipif(
    not version("torch").startswith("2.13."), reason="pytorch#173123 is a bug of torch 2.13"
)


@UNUSED_RESULTS_FAIL
def test_an_unused_result_breaks_the_compiled_backward(run, endings):
    finding = run.finding("test_unused_result")
    assert (finding["kind"], finding["op"], finding["backend"]) == ("error", "compiled graph", "aot_eager")
    assert "Expected a DTensor tangent" in finding["message"] and "are detached: x" in finding["message"]
    assert "During the backward" in endings[-1]


@UNUSED_RESULTS_FAIL
def test_that_error_hides_no_wrong_gradient(run):
    found = {(each["kind"], each["op"]) for each in run.findings("test_unused_result_and_a_wrong_backward")}
    assert found == {("error", "compiled graph"), ("gradient", "torch.sin")}


def test_distinct_layouts_of_one_class_are_compiled(run):
    assert run.test("test_layouts_of_one_class")["compiled"] == {"noting_layouts": 3}
    assert len(set((run.folder / "layouts.txt").read_text().splitlines())) == 3


def test_as_many_cases_are_compiled_as_the_run_asks_for(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nautotest_graph_cases = 8\n")
    run = run_pytest(tmp_path, "backends", "-k", "one_class", timeout=300)
    assert run.test("test_layouts_of_one_class")["compiled"] == {"noting_layouts": 8}
    layouts = (tmp_path / "layouts.txt").read_text().splitlines()
    assert len(layouts) == 8 and len(set(layouts[:3])) == 3


@pytest.mark.parametrize("count", ["0", "-1", "many"])
def test_a_bad_number_of_cases(tmp_path, count):
    run = run_pytest(tmp_path, None, f"--autotest-graph-cases={count}", timeout=120)
    assert run.status == 4 and f"--autotest-graph-cases={count}: must be a whole number from 1" in run.output


def test_a_sweep_compiles_as_many_as_it_is_asked_to(tmp_path):
    run = run_command(tmp_path, "sweep", "sin", "--cases=8", "--graph=eager", "--graph-cases=5")
    assert run.test("sin")["compiled"] == {"eager": 5}, run.output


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
    left = run.test("test_left_to_the_run")
    assert left["compiled"] == {"eager": 0} and "no case was compiled" in left["skipped_because"]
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
