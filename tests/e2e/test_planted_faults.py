"""Each kind of wrong result is caught, blamed on the right step and shrunk, and its sound twin passes."""

import pytest
from harness import run_pytest, run_scripts


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_pytest(tmp_path_factory.mktemp("planted"), "planted", launcher="torchrun")


FAULTS = {
    "test_double[one_percent]": ("value", "double"),
    "test_double[last_rank]": ("value", "double"),
    "test_double[uneven_only]": ("value", "double"),
    "test_double[changes_its_input]": ("value", "double"),
    "test_double[declared_shape]": ("shape", "double"),
    "test_double[local_shape]": ("shape", "double"),
    "test_double[wrong_dtype]": ("dtype", "double"),
    "test_double[drifting_replica]": ("replica", "double"),
    "test_double[raising]": ("error", "double"),
    "test_double[detaching]": ("gradient", "double"),
    "test_double[wrong_gradient]": ("gradient", "double"),
    "test_double[right_for_ones]": ("gradient", "double"),
    "test_cancelled[one_percent]": ("value", "double"),
    "test_gradient_in_a_chain[wrong_gradient]": ("gradient", "double"),
    "test_gradient_in_a_chain[raising_backward]": ("error", "double"),
    "test_tiny_values": ("value", "double"),
    "test_beyond_the_given_tolerance": ("value", "double"),
    "test_module[Miscounting]": ("value", "Counting"),
    "test_module[Stubborn]": ("gradient", "Counting"),
    "test_bernoulli[biased]": ("random", "torch.bernoulli"),
    "test_bernoulli[flipped]": ("random", "torch.bernoulli"),
    "test_bernoulli[beyond_support]": ("random", "torch.bernoulli"),
    "test_bernoulli[inexact_ends]": ("random", "torch.bernoulli"),
    "test_bernoulli[same_shards]": ("random", "torch.bernoulli"),
    "test_bernoulli[own_seed_for_each_rank]": ("random", "torch.bernoulli"),
    "test_bernoulli[ignores_the_seed]": ("random", "torch.bernoulli"),
    "test_own_random_op[narrow_noise]": ("random", "noise"),
    "test_own_comparison[one_percent]": ("value", "double"),
    "test_random_module[NoisyAndSteep]": ("gradient", "Noisy"),
    "test_backward_within_a_call[train_wrongly]": ("gradient", "train"),
    "test_result_in_an_object[boxed_wrongly]": ("value", "boxed"),
    "test_must_raise[sound]": ("accepted", "refusing"),
    "test_must_raise[raising]": ("error", "refusing"),
}
OTHER_FAILURES = {
    "test_two_faults": [("value", "same"), ("gradient", "double")],
    "test_reference_with_state": [("value", "Counter")],
    "test_assertion_after_a_subset": [("desync", "test body")],
    "test_fault_after_an_error_on_a_subset": [("error", "double"), ("value", "same")],
    "test_body_cut_short": [],
    "test_constant_that_differs": [],
}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_caught(run, name):
    finding = run.finding(name)
    assert (finding["kind"], finding["op"]) == FAULTS[name]
    assert run.test(name)["outcome"] == "failed"
    assert finding["reproduces"]


def test_everything_else_passes(run):
    others = [
        test for test in run.report["tests"] if test["id"].partition("::")[2] not in FAULTS | OTHER_FAILURES
    ]
    assert len(others) == 16
    not_passed = [(test["id"], test["outcome"]) for test in others if test["outcome"] != "passed"]
    assert not_passed == [("test_planted.py::test_double[declining]", "skipped")]


@pytest.mark.parametrize("name", OTHER_FAILURES)
def test_failure_is_not_lost(run, name):
    assert run.test(name)["outcome"] == "failed"
    assert sorted((each["kind"], each["op"]) for each in run.findings(name)) == sorted(OTHER_FAILURES[name])


def test_a_fault_of_one_rank_names_it(run):
    assert run.finding("test_double[last_rank]")["ranks"] == [1]
    assert run.finding("test_double[drifting_replica]")["ranks"] == [1]


def test_shrinking_keeps_what_the_fault_needs(run):
    assert run.finding("test_double[one_percent]")["inputs"] == [
        {"shape": [1], "dtype": "float32", "sbp": ["B"], "placement": [0, 1]}
    ]
    [tensor] = run.finding("test_double[uneven_only]")["inputs"]
    assert (tensor["shape"], tensor["sbp"]) == ([1], ["S(0)"])


def test_refusals_are_counted_apart(run):
    cases = run.test("test_double[declining]")["cases"]
    assert cases["unsupported"] > 0 and cases["checked"] + cases["unsupported"] == 13


def test_one_report_with_all_that_an_engineer_needs(run):
    assert run.status == 1
    assert run.output.count("test session starts") == run.output.count("layouts of inputs:") == 1
    text = run.output.partition("_ test_double[last_rank] _")[2].partition("cases:")[0]
    for part in (
        "value finding in double on rank 1",
        "float32 (2,) [S(0)]",
        "expected",
        "actual",
        "seed:     0",
    ):
        assert part in text
    assert (
        "replay:   pytest 'test_planted.py::test_double[last_rank]' --autotest-ranks=2 --autotest-replay="
        in text
    )


def test_scripts_fail_while_the_fault_is_there_and_pass_once_it_is_fixed(run):
    scripts = {name: run.finding(name)["repro"] for name in FAULTS}
    for name, error in zip(scripts, run_scripts(scripts.values()), strict=True):
        expected = "RuntimeError" if FAULTS[name][0] == "error" else "AssertionError"
        assert error and expected in error, name
        assert FAULTS[name][0] == "error" or ("expected" in error and "actual" in error), name
    with (run.folder / "test_planted.py").open("a") as file:
        file.write(REPAIRS)
    mended = [path for name, path in scripts.items() if "must_raise" not in name]
    assert run_scripts(mended) == [None] * len(mended)


REPAIRS = """
globals().update({each.__name__: sound for each in TARGETS}, one_rounding_off=sound, raising_backward=sound)
globals().update({each.__name__: sound_draw for each in DRAWS}, narrow_noise=sound_noise)
Miscounting = Stubborn = Counting
NoisyAndSteep, train_wrongly, boxed_wrongly = Noisy, train, boxed
"""
