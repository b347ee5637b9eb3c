"""What runs out of time is named, and the test ends. `tests/unit/test_watch.py` has the exact timing."""

import re

import pytest
from harness import leftovers, run_pytest

# The supervisor keeps all limits. These make the budget 4 s, and a wait long after 1 s.
SHORT_LIMITS = """
from autotest._ranks import budget, waits, watch

budget._TIMEOUTS, budget._LEAST_SECONDS = 2, 0
watch._BODY_TIMEOUTS, watch._LEAST_BODY_SECONDS = 1, 0
waits._LONG_SECONDS = 1
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slow")
    (folder / "conftest.py").write_text(SHORT_LIMITS)
    return run_pytest(folder, "slow", "--autotest-timeout=2", timeout=400)


def found(run, name):
    return [(each["kind"], each["op"]) for each in run.findings(name)]


@pytest.mark.parametrize(
    ("name", "earlier"),
    [
        ("test_endless_loop", []),
        ("test_endless_steps", [("value", "same")]),
        ("test_endless_global_body", [("value", "same")]),
    ],
)
def test_an_endless_body_is_one_finding_about_the_body(run, name, earlier):
    assert found(run, name) == [*earlier, ("hang", "test body")]
    assert run.findings(name)[-1]["message"].startswith("the body ran out of time")
    assert run.test(name)["cases"]["checked"] == 1


def test_the_other_cases_of_an_endless_body_do_not_run(run):
    stopped = run.test("test_endless_loop")["stopped_because"]
    assert stopped == "stopped after 1 of 50 cases: the body ran out of time"


def test_a_step_that_hangs_late_is_still_blamed(run):
    assert found(run, "test_late_hang") == [("hang", "sleeping")]


def test_a_sound_test_that_uses_its_budget_fails_and_names_the_option(run):
    test = run.test("test_budget_ends_the_cases")
    assert (test["outcome"], test["findings"]) == ("failed", [])
    assert "raise --autotest-timeout, which is 2 s" in test["failed_because"]
    assert test["stopped_because"].startswith(f"stopped after {test['cases']['checked']} of 200 cases")
    assert "budget" in test["stopped_because"] and test["stopped_because"] in run.output


def test_new_workers_get_no_new_budget(run):
    test = run.test("test_budget_holds_across_workers")
    assert found(run, "test_budget_holds_across_workers") == [("crash", "dying")]
    assert 1 <= test["cases"]["checked"] <= 8 and "budget" in test["stopped_because"]


def test_helpers_share_the_budget_and_their_caller_goes_on(run):
    test = run.test("test_budget_is_shared_by_helpers")
    assert found(run, "test_budget_is_shared_by_helpers") == [("value", "same")]
    assert test["cases"]["checked"] <= 9 and "of check_slowly()" in test["stopped_because"]


def test_an_interrupted_case_keeps_its_findings(run):
    finding = run.finding("test_budget_ends_in_a_sound_trace")
    assert (finding["kind"], finding["op"], finding["reproduces"]) == ("value", "same", None)
    assert finding["repro"]


def test_no_comparison_is_no_pass(run):
    test = run.test("test_budget_ends_before_any_comparison")
    assert (test["outcome"], test["findings"], test["cases"]["checked"]) == ("failed", [], 0)
    assert re.match(
        r"stopped after 0 of 50 cases: .* tracing a decomposition in step 1", test["stopped_because"]
    )


def test_endless_preparation_is_reported_as_what_it_is(run):
    trace = run.finding("test_budget_ends_an_endless_trace")
    assert (trace["kind"], trace["op"]) == ("hang", "traced")
    assert "did not finish tracing a decomposition" in trace["message"]
    compilation = run.finding("test_budget_ends_an_endless_compilation")
    assert (compilation["kind"], compilation["op"], compilation["ranks"]) == ("hang", "compiled graph", [1])
    assert "did not finish compiling with endless_backend" in compilation["message"]


@pytest.mark.parametrize(
    ("name", "what"),
    [
        ("test_endless_loop", "is waiting for its slow body"),
        ("test_budget_ends_an_endless_trace", "is tracing a decomposition in step 1, traced"),
        ("test_budget_ends_an_endless_compilation", "is compiling with endless_backend"),
        ("test_afterwards", "is waiting for the test's fixtures"),
    ],
)
def test_a_long_wait_says_what_it_is_for(run, name, what):
    assert re.search(rf"^autotest: after \d+ s, test_slow.py::{name} {what}", run.output, re.MULTILINE)


def test_the_next_test_has_its_own_budget(run):
    test = run.test("test_afterwards")
    assert (test["outcome"], test["cases"]["checked"], test["stopped_because"]) == ("passed", 3, None)
    assert leftovers(run.folder) == []
