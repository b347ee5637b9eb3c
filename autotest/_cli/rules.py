"""`autotest sweep --rules`: one op overload after another, and which rules were exercised."""

from typing import Any

from autotest._catalog.opinfo import op_db
from autotest._cli.sweep import Sweep
from autotest._core.findings import Tally
from autotest._explore.rules.subjects import select_rules

_NAMED = 20  # ops that were not exercised, in the terminal


class RuleSweep(Sweep):
    """The command, as the leader runs it."""

    def choose(self) -> Any:
        given = self.arguments
        others = {
            "--errors": given.errors,
            "--modules": given.modules,
            "--reference": given.reference != "torch",
        }
        for flag in (flag for flag, is_given in others.items() if is_given):
            raise ValueError(f"--rules takes no {flag}: it makes calls of aten ops that plain torch accepts")
        target = given.replay.target if given.replay else given.target
        self.selection = {"target": target, "patterns": given.ops, "ops_from": given.ops_from}
        self.subjects = select_rules(**self.selection)
        op_db()  # before the workers are forked, since importing it takes seconds
        return [subject.name for subject in self.subjects]

    def effort(self) -> dict[str, Any]:
        """Hundreds of `out=` forms raise one error, and a short search finds its cause too."""
        return super().effort() | ({} if self.thorough else {"loud_calls": 2})

    def details(self) -> dict[str, Any]:
        return super().details() | {"rules": True}

    def replay_flags(self) -> list[str]:
        return ["--rules", *super().replay_flags()]

    def add(self, name: str, tally: Tally, place: int = 0) -> None:
        super().add(name, tally, place)
        self.report.data["rules"] = self._account()

    def _account(self) -> dict[str, Any]:
        names = [self.subjects[at].name for at in self.numbers if self.subjects[at].infos[0].is_registered]
        tallies = {name: self.tallies.get(name) for name in names}
        missed = [
            {"op": name, "why": _why(tally)}
            for name, tally in tallies.items()
            if tally is None or not tally.cases["checked"]
        ]
        counts = [count for tally in tallies.values() if tally for count in tally.strategies.values()]
        return {
            "registered": len(names),
            "exercised": len(names) - len(missed),
            "missed": missed,
            "strategies": {"offered": len(counts), "tried": sum(map(bool, counts))},
        }

    def closing_lines(self) -> list[str]:
        account = self.report.data["rules"] = self._account()
        missed, strategies = account["missed"], account["strategies"]
        lines = [
            f"rules: {account['exercised']} of {account['registered']} op overloads were exercised, "
            f"in {strategies['tried']} of the {strategies['offered']} strategies that they offered",
            *(f"  not exercised: {miss['op']}: {miss['why']}" for miss in missed[:_NAMED]),
        ]
        if len(missed) > _NAMED:
            lines.append(f"  and {len(missed) - _NAMED} more, which the report names")
        return [*super().closing_lines(), *lines]


def _why(tally: Tally | None) -> str:
    if tally is None:
        return "the run ended before it"
    reasons = [why for why, _ in tally.reasons.most_common(1)] + [
        finding.message for finding in tally.findings
    ]
    return next(filter(None, [*reasons, tally.internal_error, tally.stopped]), "no case was checked")
