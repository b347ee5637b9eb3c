"""OneFlow as the target, on real ranks."""

import re
import shutil
from pathlib import Path

import pytest
from harness import leftovers, run_pytest, run_script, run_scripts

HERE = Path(__file__).parent
CONFORMANCE = ("--pyargs", "autotest.conformance", "--autotest-target=oneflow")


def run_cases(folder, name, *arguments, **options):
    shutil.copy(HERE / "cases" / f"{name}.py", folder / f"test_{name}.py")
    return run_pytest(folder, None, *arguments, timeout=600, **options)


def found(run, test):
    return {(each["kind"], each["op"]) for each in run.findings(test)}


@pytest.fixture(scope="module")
def bugs(tmp_path_factory):
    """Under torchrun, with the crash first, so that the other tests need OneFlow to start again."""
    return run_cases(tmp_path_factory.mktemp("bugs"), "oneflow_bugs", launcher="torchrun")


@pytest.fixture(scope="module")
def everyday(tmp_path_factory):
    return run_cases(tmp_path_factory.mktemp("everyday"), "oneflow_everyday")


def test_the_adapter_conforms(tmp_path):
    run = run_pytest(tmp_path, None, *CONFORMANCE, timeout=300)
    assert run.status == 0 and len(run.report["tests"]) >= 19, run.output


def test_balanced_shards_are_no_finding(tmp_path):
    """On two ranks, both ways to size shards agree."""
    chosen = ("-k", "balanced_shards or wrong_value")
    run = run_cases(tmp_path, "oneflow_everyday", *chosen, ranks=3)
    assert run.test("test_balanced_shards")["outcome"] == "passed", run.output
    assert found(run, "test_wrong_value") == {("value", "torch.sin")}, run.output


@pytest.mark.parametrize(
    ("test", "kind", "op"),
    [("test_move", "crash", "to_global"), ("test_cast_of_a_sum", "value", "torch.Tensor.long")],
)
def test_a_real_bug_is_found(bugs, test, kind, op):
    assert found(bugs, test) == {(kind, op)}, bugs.output


def test_dtensor_shares_the_run(bugs):
    assert bugs.test("test_dtensor_in_the_same_run")["outcome"] == "passed", bugs.output
    assert bugs.report["versions"]["oneflow"] == "0.9.0"
    assert not leftovers(bugs.folder)


def test_scripts_fail_for_the_real_reason(bugs, everyday):
    cast = bugs.folder / bugs.findings("test_cast_of_a_sum")[0]["repro"]
    assert not re.search("(import|from) autotest", cast.read_text())
    # With the sum done before the cast, the same script passes.
    mended = cast.with_name("mended.py")
    settled = ".to_global(sbp=oneflow.sbp.broadcast).to(oneflow.int64)"
    mended.write_text(cast.read_text().replace(".to(oneflow.int64)", settled))
    names = ("test_wrong_gradient", "test_wrong_replica", "test_terms_taken_for_values")
    planted = [everyday.folder / everyday.findings(name)[0]["repro"] for name in names]
    # These import their test file, which must happen before OneFlow starts, as in a run of their own.
    *endings, last = run_scripts([*planted, cast, mended])
    assert all(re.match(r"AssertionError: .*expected", each or "", re.DOTALL) for each in endings), endings
    assert last is None


def test_the_script_of_a_crash_crashes(bugs):
    run = run_script(bugs.folder / bugs.findings("test_move")[0]["repro"])
    assert run.status and "Check failed" in run.output and "SIGABRT" in run.output, run.output


@pytest.mark.parametrize("name", ["spellings", "drawn_layouts", "training", "one_rank"])
def test_sound_code_passes(everyday, name):
    test = everyday.test(f"test_{name}")
    assert (test["outcome"], test["cases"]["unsupported"]) == ("passed", 0), (test, everyday.output)


def test_drawn_layouts_are_all_that_oneflow_has(everyday):
    layouts = everyday.test("test_drawn_layouts")["layouts"]
    assert {name for name, count in layouts.items() if count} == {"even", "uneven", "partial", "broadcast"}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("wrong_value", "value"),
        ("wrong_gradient", "gradient"),
        ("lost_gradient", "gradient"),
        ("terms_taken_for_values", "value"),
        ("wrong_replica", "replica"),
    ],
)
def test_a_planted_fault_is_blamed_on_its_op(everyday, name, kind):
    assert found(everyday, f"test_{name}") == {(kind, "torch.sin")}, everyday.output


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("no_mapping", "has no counterpart in the table"),
        ("written_for_torch", "give dual() a target in oneflow"),
        ("no_such_partial", "OneFlow has no P(max)"),
        ("empty_shard", "fewer slices than ranks"),
        ("no_kernel", "Cannot find the kernel"),
    ],
)
def test_what_oneflow_lacks_is_neither_pass_nor_finding(everyday, name, why):
    test = everyday.test(f"test_{name}")
    assert (test["cases"]["checked"], test["findings"]) == (0, []) and test["outcome"] != "passed", test
    assert why in "".join(test["unchecked_because"])


def test_the_dialect_runs_on_oneflow_itself(tmp_path):
    shutil.copy(HERE.parent / "compat" / "test_dialect_ops.py", tmp_path)
    options = ("--autotest-target=oneflow", f"--autotest-known={HERE / 'known.toml'}")
    run = run_cases(tmp_path, "oneflow_chances", *options)
    assert run.status == 0 and run.test("test_chances")["outcome"] == "xfailed", run.output
    others = [test for test in run.report["tests"] if "dialect_ops" in test["id"]]
    assert len(others) >= 6, run.output
    assert all(test["outcome"] == "passed" and not test["cases"]["unsupported"] for test in others), others
