"""From what a test's cases showed to pytest's pass, fail or xfail."""

import warnings
from collections.abc import Sequence

import pytest

from autotest._engine.runner import TestRun
from autotest._findings import Tally
from autotest._report.terminal import backward_text, failure_text, headline, no_gradient_text, reasons_text


class TestFailed(AssertionError):
    """A decorated test has failed. The message is the whole report."""


class FewCasesChecked(UserWarning):
    """Most cases, or most backward passes, were rejected or unsupported."""


class NothingCompiled(UserWarning):
    """The run names a backend, and no case of the test went through it."""


class StoppedEarly(UserWarning):
    """The test ended before it had run all its cases."""


class NoGradientCompared(UserWarning):
    """The inputs need gradients, and the test compared none."""


class OpNeverCompared(UserWarning):
    """The reference rejected every call of an op, and the body caught the error."""


class NotCompared(UserWarning):
    """A dual call has returned or changed something that the test has not checked."""


def failure_message(test: TestRun, command: Sequence[str]) -> str | None:
    if all(finding.known for finding in test.tally.findings):
        return None
    return failure_text(test.tally, test.settings.seed, test.link.size, command)


def conclude(test: TestRun, command: Sequence[str], has_cases: bool) -> None:
    """Fail, xfail or warn, from the tally. Without `has_cases`, the body need not make any dual call."""
    __tracebackhide__ = True
    tally, total = test.tally, sum(test.tally.cases.values())
    if message := failure_message(test, command):
        raise TestFailed(message)
    if not tally.cases["checked"] and (total or has_cases):
        lines = [f"nothing was compared, so the test cannot pass: {reasons_text(tally)}"]
        raise TestFailed("\n".join([*_unmet_demands(tally), *lines]))
    if unmet := _unmet_demands(tally):
        raise TestFailed("\n".join(unmet))
    if lacking := {name: each for name, each in test.compiling.items() if not each.cases}:
        why = "".join(f"\n  {count} x {reason}" for reason, count in tally.not_compiled.most_common(3))
        why += f"\n{tally.stopped}" if tally.stopped else ""
        if asked := [name for name, each in lacking.items() if each.asked]:
            raise TestFailed(f"{asked[0]} asks for check_graph, but no case was compiled:{why}")
        warnings.warn(NothingCompiled(f"no case was compiled:{why}"), stacklevel=1)
    if 2 * tally.cases["checked"] < total:
        warnings.warn(
            FewCasesChecked(f"under half of the cases were checked: {reasons_text(tally)}"), stacklevel=1
        )
    _warn_of_gaps(tally)
    if tally.findings:
        pytest.xfail(
            "; ".join(dict.fromkeys(f"known {headline(each)}: {each.reason}" for each in tally.findings))
        )


def _unmet_demands(tally: Tally) -> list[str]:
    """A test whose gradients a known finding kept from being compared is an xfail, which is no pass."""
    return [
        no_gradient_text(name, each)
        for name, each in tally.without_gradient.items()
        if each.auto_backward is True and not each.cases.get("failed")
    ]


def _warn_of_gaps(tally: Tally) -> None:
    """What a test that passes has left out."""
    if tally.stopped:
        warnings.warn(StoppedEarly(tally.stopped), stacklevel=1)
    for name, each in tally.gradients.items():
        if each.is_lacking:
            warnings.warn(NoGradientCompared(no_gradient_text(name, each)), stacklevel=1)
        elif each.auto_backward and each.cases.get("unsupported", 0) > each.cases.get("checked", 0):
            text = f"the target declined most backward passes of {name}: {backward_text(each)}"
            warnings.warn(FewCasesChecked(text), stacklevel=1)
    for op, error in tally.never_compared.items():
        text = f"{op} was never compared: the reference raised each time, and the body caught it: {error}"
        warnings.warn(OpNeverCompared(text), stacklevel=1)
    for what in tally.left_out:
        warnings.warn(NotCompared(f"not compared: {what}"), stacklevel=1)
