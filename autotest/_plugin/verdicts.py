"""Hand a test's conclusion to pytest, and warn of what a pass has left out."""

import warnings
from collections.abc import Sequence

import pytest

from autotest._core.findings import Tally
from autotest._engine.runner import TestRun
from autotest._report.conclusion import conclude
from autotest._report.text.terminal import backward_text, failure_text, no_gradient_text, reasons_text


class TestFailed(AssertionError):
    """A decorated test has failed. The message is the whole report."""


class FewCasesChecked(UserWarning):
    """Most cases, or most backward passes, were rejected or unsupported."""


class NoGradientCompared(UserWarning):
    """The inputs need gradients, and one of the sides has none to compare."""


class NotCompared(UserWarning):
    """A dual call has returned or changed something that the test has not checked."""


def failure_message(test: TestRun, command: Sequence[str]) -> str | None:
    if all(finding.known for finding in test.tally.findings):
        return None
    return failure_text(test.tally, test.settings.seed, test.link.size, command)


def end_test(test: TestRun, command: Sequence[str], needs_cases: bool) -> None:
    """Raises unless the test has passed."""
    __tracebackhide__ = True
    conclusion = conclude(test.tally, needs_cases=needs_cases)
    if conclusion.outcome == "failed":
        raise TestFailed(failure_message(test, command) or conclusion.why)
    if conclusion.outcome == "xfailed":
        pytest.xfail(conclusion.why)
    if conclusion.outcome == "skipped":
        pytest.skip(conclusion.why)
    _warn_of_gaps(test.tally)


def _warn_of_gaps(tally: Tally) -> None:
    if 2 * tally.cases["checked"] < tally.cases.total():
        text = f"under half of the cases were checked: {reasons_text(tally)}"
        warnings.warn(FewCasesChecked(text), stacklevel=1)
    for function, gradients in tally.gradients.items():
        declined, checked = (gradients.cases.get(key, 0) for key in ("unsupported", "checked"))
        if gradients.is_lacking:
            warnings.warn(NoGradientCompared(no_gradient_text(function, gradients)), stacklevel=1)
        elif gradients.auto_backward and declined > checked:
            text = f"the target declined most backward passes of {function}: {backward_text(gradients)}"
            warnings.warn(FewCasesChecked(text), stacklevel=1)
    for what in tally.left_out:
        warnings.warn(NotCompared(f"not compared: {what}"), stacklevel=1)
