"""The verdicts of a search so far. Every decision follows from them alone, so a search can resume."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from autotest._core.findings import SILENT_KINDS, Finding
from autotest._runs.search.space import Combination, Pair, Space, pairs_in
from autotest._runs.verdict import Verdict


@dataclass
class Results:
    space: Space
    verdicts: dict[Combination, Verdict] = field(default_factory=dict)  # in the order in which they came

    def is_broken(self, reference: Combination) -> bool:
        """Whether the reference has failed when it was compared with itself."""
        verdict = self.verdicts.get(reference)
        return verdict is not None and (verdict.is_refused or _may_be_the_references_fault(verdict))

    def is_open(self, combination: Combination) -> bool:
        """Whether a comparison could still tell something."""
        return combination not in self.verdicts and not self.is_broken(self.space.reference_of(combination))

    def open_combinations(self) -> Iterator[Combination]:
        for reference in self.space.references():
            if not self.is_broken(reference):
                yield from (own for own in self.space.compared_with(reference) if own not in self.verdicts)

    def findings(self, combination: Combination) -> list[Finding]:
        """The new ones. Neither a refusal is one, nor a failure that the reference has too."""
        verdict, reference = self.verdicts[combination], self.space.reference_of(combination)
        if verdict.is_refused:
            return []
        if not self.is_broken(reference):
            return verdict.new
        shared = {finding.identity for finding in self.verdicts[reference].new if _is_loud(finding)}
        return [finding for finding in verdict.new if finding.identity not in shared]

    def has_passed(self, combination: Combination) -> bool:
        verdict = self.verdicts[combination]
        return not (verdict.new or verdict.obstacle or verdict.is_refused or verdict.has_reference_failed)

    def is_judged(self, combination: Combination) -> bool:
        return self.has_passed(combination) or bool(self.findings(combination))

    def covered_pairs(self) -> set[Pair]:
        return {pair for own in self.verdicts if self.is_judged(own) for pair in pairs_in(own)}

    def doubted_references(self) -> Iterator[Combination]:
        """Those to compare with themselves, so that a broken one does not use up the time.

        A reference that failed once may only have failed on the data that one run forced on it.
        """
        has_worked = any(
            not (verdict.is_refused or _may_be_the_references_fault(verdict))
            for verdict in self.verdicts.values()
        )
        for combination, verdict in self.verdicts.items():
            reference = self.space.reference_of(combination)
            if reference not in self.verdicts and (verdict.has_reference_failed or not has_worked):
                yield reference


def _is_loud(finding: Finding) -> bool:
    return finding.kind not in SILENT_KINDS


def _may_be_the_references_fault(verdict: Verdict) -> bool:
    return verdict.has_reference_failed or any(map(_is_loud, verdict.new))
