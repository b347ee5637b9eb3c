"""Run cases within a test's budget for tracing and compiling.

When the budget runs out in the midst of a case, the leader ends the workers as it does for a hang. The case
runs again up to the step that it was in, so that what it had found is kept, and nothing more is started.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from autotest._draw.choices import Recipe
from autotest._engine.outcome import Outcome
from autotest._engine.recovery.faults import INTERRUPTED
from autotest._engine.runner import Runner
from autotest._engine.search.shrink import Exhausted


class OutOfBudget(Exception):
    """Shrinking cannot even run its best case again for a script, so the finding stays as first seen."""


class BudgetedRunner(Runner):
    """Keeps the test's `Stopping` up to date, and ends shrinking, whose runs are those with a `focus`."""

    shrinking_ended = False  # early, for some finding

    def run(
        self,
        recipes: Sequence[Recipe],
        *,
        counted: bool = False,
        focus: str | None = None,
        described: Collection[Any] | None = None,
        watch: bool = False,
    ) -> Outcome:
        stopping, faults = self.test.stopping, self.test.journal.faults(f"{self.invocation}.{self.runs}")
        account = next((fault.budget for fault in faults if fault.budget), "")
        if focus is not None and stopping.ends_the_rest and described is None:
            self.shrinking_ended = True
            raise Exhausted
        if focus is not None and account:
            stopping.interrupted, self.shrinking_ended = account, True
            raise OutOfBudget
        outcome = super().run(recipes, counted=counted, focus=focus, described=described, watch=watch)
        # New workers run the body of a @globaltest again, and would read another figure than the old ones.
        if not (counted and self.is_global):
            stopping.budget_used = max(stopping.budget_used, outcome.budget_used)
        stopping.interrupted = stopping.interrupted or account
        return self._given_up(outcome, account) if account else outcome

    def _given_up(self, outcome: Outcome, account: str) -> Outcome:
        """A case that was interrupted counts only if it has a finding. A @globaltest counts what it did."""
        real = [at for at, finding in enumerate(outcome.findings) if finding.error_type != INTERRUPTED]
        findings, needs = [outcome.findings[at] for at in real], [outcome.needs[at] for at in real]
        outcome = replace(outcome, findings=findings, needs=needs, reasons=[*outcome.reasons, account])
        compared = any("right" in cell for row in outcome.calls.values() for cell in row.values())
        if findings or (self.is_global and compared):
            return outcome
        return Outcome("empty", [account], choices=outcome.choices, compiled=outcome.compiled)
