"""From what a test's cases showed to pytest's pass, fail or xfail."""

import warnings
from collections.abc import Sequence

import pytest

from autotest._engine.runner import TestRun
from autotest._report.terminal import failure_text, headline, reasons_text


class TestFailed(AssertionError):
    """Its message is the whole report."""


class FewCasesChecked(UserWarning):
    pass


class NothingCompiled(UserWarning):
    pass


def failure_message(test: TestRun, command: Sequence[str]) -> str | None:
    if all(finding.known for finding in test.tally.findings):
        return None
    return failure_text(test.tally, test.settings.seed, test.link.size, command)


def conclude(test: TestRun, command: Sequence[str], has_cases: bool) -> None:
    """Without `has_cases`, the body may do without dual calls and just assert on each rank."""
    __tracebackhide__ = True
    tally, total = test.tally, sum(test.tally.cases.values())
    if message := failure_message(test, command):
        raise TestFailed(message)
    if not (tally.cases["checked"] or tally.forward_only) and (total or has_cases):
        raise TestFailed(f"nothing was compared, so the test cannot pass: {reasons_text(tally)}")
    if lacking := {name: each for name, each in test.compiling.items() if not each.cases}:
        why = "".join(f"\n  {count} x {reason}" for reason, count in tally.not_compiled.most_common(3))
        if asked := [name for name, each in lacking.items() if each.asked]:
            raise TestFailed(f"{asked[0]} asks for check_graph, but no case was compiled:{why}")
        warnings.warn(NothingCompiled(f"no case was compiled:{why}"), stacklevel=1)
    if 2 * tally.cases["checked"] < total:
        warnings.warn(
            FewCasesChecked(f"under half of the cases were checked: {reasons_text(tally)}"), stacklevel=1
        )
    if tally.findings:
        pytest.xfail(
            "; ".join(dict.fromkeys(f"known {headline(each)}: {each.reason}" for each in tally.findings))
        )
