"""The rule for outcomes and exit statuses, on tallies alone."""

import itertools
from collections import Counter

import pytest
from one_process import run_here

from autotest import random_tensor
from autotest._core.findings import UNJUDGED, Finding, Gradients, Tally
from autotest._report.conclusion import conclude
from autotest._report.exit_status import exit_status

RIGHT, DECLINED = {"right": 4}, {"unsupported": 4}
KNOWN = Finding("value", "torch.add", [0], "wrong", known=True, reason="by design")


def tally(checked=4, unsupported=0, rejected=0, **fields):
    return Tally(Counter(checked=checked, unsupported=unsupported, rejected=rejected), **fields)


def without_gradient(state, why="why", auto_backward="auto"):
    return tally(gradients={"test": Gradients(auto_backward, {state: 4}, {why: 4})})


# Each with its outcome under pytest, its outcome in a command, and the status of a command that has only it.
STORIES = {
    "sound": (tally(split_cases=2), "passed", "passed", 0),
    "no cases": (tally(0), "failed", "skipped", 5),
    "all rejected": (tally(0, rejected=9), "failed", "skipped", 5),
    "all declined": (tally(0, 9), "skipped", "skipped", 5),
    "only broadcast inputs were drawn": (tally(), "passed", "passed", 0),
    "only broadcast inputs are taken": (tally(4, 4, declined_split_cases=4), "skipped", "skipped", 5),
    "partial inputs are taken, split ones are not": (
        tally(4, 4, split_cases=4, calls={"f": {"partial": RIGHT, "even+broadcast": DECLINED}}),
        *("skipped", "skipped", 5),
    ),
    "some split inputs are taken": (
        tally(4, 4, split_cases=4, calls={"f": {"even": RIGHT, "empty": DECLINED}}),
        *("passed", "passed", 0),
    ),
    "one op of two is declined": (
        tally(4, 4, split_cases=4, calls={"f": {"even": RIGHT}, "g": {"even": DECLINED}}),
        *("skipped", "passed", 0),
    ),
    "stopped": (tally(is_unfinished=True), "failed", "failed", 1),
    "stopped before any case": (tally(0, is_unfinished=True), "failed", "failed", 1),
    "stopped, with a known finding": (tally(is_unfinished=True, findings=[KNOWN]), "failed", "failed", 1),
    "a known finding": (tally(findings=[KNOWN]), "xfailed", "xfailed", 0),
    "a bug of ours": (tally(internal_error="traceback"), "failed", "failed", 1),
    "backward is declined": (without_gradient("unsupported"), "passed", "passed", 0),
    "backward is required": (without_gradient("unsupported", auto_backward=True), "failed", "failed", 1),
    "no gradient can be judged": (without_gradient("not_compared", UNJUDGED), "skipped", "skipped", 0),
    "there is no gradient": (without_gradient("not_compared"), "passed", "passed", 0),
    "an op always raised": (tally(caught={"f": "RuntimeError"}), "skipped", "skipped", 0),
    "the run's backend compiled nothing": (tally(never_compiled={"test": False}), "skipped", "skipped", 0),
    "check_graph compiled nothing": (tally(never_compiled={"test": True}), "failed", "failed", 1),
    "the fuzzer reached no op": (tally(missed="why"), "skipped", "skipped", 5),
}


@pytest.mark.parametrize("story", STORIES)
def test_outcome_and_status(story):
    given, *due = STORIES[story]
    generated = conclude(given, is_generated=True)
    assert [conclude(given).outcome, generated.outcome, exit_status([generated.in_report()])] == due
    assert generated.why or generated.outcome == "passed" or given.internal_error


def test_one_comparison_is_enough_for_a_run_and_none_is_not():
    entries = [conclude(given).in_report() for given in (tally(0, 9), tally())]
    assert (exit_status(entries), exit_status([])) == (0, 5)


def test_a_global_test_may_rely_on_its_own_assertions():
    assert conclude(Tally(), needs_cases=False).outcome == "passed"


def test_a_test_that_runs_out_of_cases_fails():
    cases = itertools.count()

    def rarely_accepted():
        return random_tensor(1, 2).view(2 if next(cases) < 3 else 7)

    found = run_here(rarely_accepted, n=4, auto_backward=False)
    assert found.cases["checked"] == 3
    assert conclude(found).outcome == "failed" and "80 others were rejected" in conclude(found).why
