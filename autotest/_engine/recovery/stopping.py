"""When a test stops before it has run all its cases.

The leader counts the time that goes into tracing and compiling (`_ranks/budget.py`). Rank 0 puts the
leader's latest figure into each outcome, which all ranks get and the journal keeps. Every decision here
rests on outcomes alone, so all ranks take it together, and new workers take it again at the same place.
"""

from dataclasses import dataclass, field

# The shares of the budget after which nothing new of a kind starts. What is left after the cases goes to
# compiling and shrinking, and what is left after those to the run that writes a finding's script.
_FOR_CASES, _FOR_THE_REST = 2 / 3, 0.9


@dataclass
class Stopping:
    """What one test has used up."""

    budget_used: float = 0.0  # a share
    interrupted: str = ""  # the leader's account, if it ended the workers because the budget ran out
    slow_bodies: set[str] = field(default_factory=set)  # decorated functions that have run out of time
    # For the user: what the budget has ended, by the kind of work; and what a slow body has, by function.
    by_budget: dict[str, str] = field(default_factory=dict)
    by_slow_body: dict[str, str] = field(default_factory=dict)
    # By function too. A helper's entry goes if another of its calls gets all its cases.
    by_rejections: dict[str, str] = field(default_factory=dict)
    finished: set[str] = field(default_factory=set)

    @property
    def lacks_cases(self) -> bool:
        """A slow body is left out, since it is a finding. So is shrinking, which only findings have."""
        return bool(self.by_budget.keys() - {"shrinking"} or self._rejected)

    @property
    def _rejected(self) -> list[str]:
        return [text for function, text in self.by_rejections.items() if function not in self.finished]

    @property
    def ends_cases(self) -> bool:
        return self.budget_used >= _FOR_CASES or bool(self.interrupted)

    @property
    def ends_the_rest(self) -> bool:
        return self.budget_used >= _FOR_THE_REST or bool(self.interrupted)

    @property
    def why(self) -> str:
        """Why the budget has stopped the test."""
        return self.interrupted or (
            f"tracing and compiling have used {min(self.budget_used, 1):.0%} of the test's budget for them"
        )

    def text(self, timeout: float, option: str) -> str:
        """All that has ended early, and why. `option` is the one that sets the timeout."""
        parts = [f"{what}: the body ran out of time" for what in self.by_slow_body.values()]
        parts += self._rejected
        if self.by_budget:
            advice = f"to give it more time, raise {option}, which is {timeout:g} s"
            parts.append(f"{', and '.join(self.by_budget.values())}: {self.why}; {advice}")
        return "; ".join(parts)
