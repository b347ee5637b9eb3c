"""What a search has shown: the tests of its report, and its closing lines."""

import itertools
import shlex
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from autotest._core.findings import Conclusion, Finding, Tally
from autotest._report.exit_status import ExitStatus
from autotest._report.text.runs import script_headline
from autotest._runs.search.results import Results
from autotest._runs.search.shrinking import Fault, distinct_faults, untried_parts
from autotest._runs.search.space import Combination, settings_text
from autotest._runs.verdict import Verdict

_MOST_UNTRIED = 1000  # combinations that are listed because their reference fails
_MOST_NAMED = 3  # combinations for one reason


class Summary:
    """Each finding stands in the test of its smallest combination, and the other tests point to that."""

    def __init__(self, results: Results, options: Sequence[str] = ()) -> None:
        """`options` are those that `autotest compare` needs to do the same as the search."""
        self._results, self._space, self._options = results, results.space, options
        self.faults = distinct_faults(results)

    def about(self) -> dict[str, Any]:
        """The report's field `search`."""
        space = self._space
        return {
            "vary": {own.name: list(own.values) for own in space.settings if not own.is_for_both},
            "both": {own.name: list(own.values) for own in space.settings if own.is_for_both},
            "pairs": space.pair_count,
            "covered_pairs": len(self._results.covered_pairs()),
            "combinations": space.size,
        }

    def tests(self) -> Iterator[tuple[str, Conclusion, Tally]]:
        results, space = self._results, self._space
        for combination, verdict in results.verdicts.items():
            findings = [self._reported(fault) for fault in self.faults if fault.combination == combination]
            findings += [finding for finding in verdict.findings if finding.known]
            shown = replace(verdict, findings=findings, settings=space.values(combination))
            yield space.name(combination), self.conclusion(combination), shown.tally
        broken = [
            own for own in results.verdicts if own == space.reference_of(own) and results.is_broken(own)
        ]
        lost = (own for reference in broken for own in space.compared_with(reference))
        for own in itertools.islice((own for own in lost if own not in results.verdicts), _MOST_UNTRIED):
            untried = Verdict(space.name(own), str(space.command_of(own)), settings=space.values(own))
            yield untried.name, self.conclusion(own), untried.tally

    def conclusion(self, combination: Combination) -> Conclusion:
        results = self._results
        verdict = results.verdicts.get(combination)
        if verdict and (findings := results.findings(combination)):
            if any(fault.combination == combination for fault in self.faults):
                return Conclusion("failed")
            fault = next(fault for fault in self.faults if fault.explains(combination, findings[0]))
            where = self._space.name(fault.combination)
            return Conclusion(
                "failed", f"it shows the finding of {where} again: {script_headline(findings[0])}"
            )
        if verdict and results.has_passed(combination):
            return verdict.conclusion
        reference = self._space.reference_of(combination)
        if verdict and verdict.is_refused:
            why = f"the script refused it: {_failure(verdict)}"
        elif verdict and combination == reference and results.is_broken(reference):
            why = f"the reference fails: {_failure(verdict)}"
        elif verdict and not results.is_broken(reference):
            why = _failure(verdict)
        else:
            why = f"its reference fails; see {self._space.name(reference)}"
        return Conclusion("skipped", why, compared=False)

    @property
    def status(self) -> ExitStatus:
        """A script may refuse a combination. Any other that was not judged keeps the search from passing."""
        if self.faults:
            return ExitStatus.FAILED
        has_passed = any(map(self._results.has_passed, self._results.verdicts))
        return ExitStatus.OK if has_passed and not self._unjudged() else ExitStatus.NOTHING_COMPARED

    def progress_line(self, combination: Combination) -> str:
        """Reasons wait for the end, where each is given once."""
        results, verdict = self._results, self._results.verdicts[combination]
        if findings := results.findings(combination):
            outcome = script_headline(findings[0])
        elif results.has_passed(combination):
            outcome = "only known findings" if verdict.findings else "passed"
        else:
            outcome = "refused" if verdict.is_refused else "not compared"
        return f"{self._space.name(combination)}: {outcome}"

    def lines(self) -> Iterator[str]:
        results = self._results
        for fault in self.faults:
            finding = self._reported(fault)
            where = f"with {settings_text(finding.settings)}" if finding.settings else "with the first values"
            yield from (f"{script_headline(finding)}, {where}", _indented(finding.message))
            yield from (f"  to see it alone: {finding.command}", "")
        yield from self._reason_lines(
            "Refused by the script", [own for own in results.verdicts if self._is_refused(own)]
        )
        yield from self._reason_lines("Not compared", self._unjudged())
        if undecided := sum(bool(verdict.undecided) for verdict in results.verdicts.values()):
            yield f"The report lists what could not be decided in {_counted(undecided, 'combination')}."
        yield self._coverage_line()

    def _is_refused(self, combination: Combination) -> bool:
        """Also if it is the reference that the script refuses."""
        verdicts = self._results.verdicts
        both = (combination, self._space.reference_of(combination))
        return not self._results.is_judged(combination) and any(
            own in verdicts and verdicts[own].is_refused for own in both
        )

    def _unjudged(self) -> list[Combination]:
        results = self._results
        return [own for own in results.verdicts if not (results.is_judged(own) or self._is_refused(own))]

    def _reason_lines(self, title: str, combinations: list[Combination]) -> Iterator[str]:
        """Reasons that end in the same line are one, since the lines before it name the command."""
        results, space = self._results, self._space
        groups: dict[str, list[Combination]] = {}
        for combination in combinations:
            reference = space.reference_of(combination)
            if combination == reference or not results.is_broken(reference):
                groups.setdefault(_last_line(_failure(results.verdicts[combination])), []).append(combination)
        for group in groups.values():
            names = [space.name(own) for own in group[:_MOST_NAMED]]
            if len(group) > _MOST_NAMED:
                names.append(f"and {len(group) - _MOST_NAMED} more")
            yield from (f"{title}: {'; '.join(names)}", _indented(_failure(results.verdicts[group[0]])))
            if any(own == space.reference_of(own) and results.is_broken(own) for own in group):
                yield "  A reference fails in this way, so the combinations that need it were left out."
            yield ""

    def _coverage_line(self) -> str:
        results, about = self._results, self.about()
        outcomes = Counter(
            "refused" if self._is_refused(own) else self.conclusion(own).outcome for own in results.verdicts
        )
        names = {"xfailed": "with known findings", "skipped": "not compared"}
        counts = ", ".join(
            f"{count} {names.get(outcome, outcome)}" for outcome, count in sorted(outcomes.items())
        )
        tried = f"Tried {len(results.verdicts):,} of {about['combinations']:,} combinations"
        sentences = [f"{_counted(len(self.faults), 'finding')}.", f"{tried} ({counts or 'none finished'})."]
        if about["pairs"]:
            sentences.append(f"Covered {about['covered_pairs']:,} of {about['pairs']:,} pairs of values.")
        return " ".join(sentences)

    def _reported(self, fault: Fault) -> Finding:
        space, notes = self._space, [fault.finding.message]
        if variants := dict.fromkeys(
            settings_text(space.changed_values(own.combination)) for own in fault.variants
        ):
            notes.append(f"it also shows with {'; '.join(variants)}")
        if any(untried_parts(self._results, fault.combination)):
            notes.append("the search ended before it had shrunk this finding, so fewer settings may show it")
        return replace(
            fault.finding,
            message="\n".join(notes),
            settings=space.changed_values(fault.combination),
            command=shlex.join(space.compare_words(fault.combination, self._options)),
        )


def _failure(verdict: Verdict) -> str:
    return verdict.new[0].message if verdict.new else verdict.obstacle or "it ended without a message"


def _last_line(text: str) -> str:
    return text.rstrip().rpartition("\n")[2]


def _indented(text: str) -> str:
    return textwrap.indent(text.rstrip(), "  ")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
