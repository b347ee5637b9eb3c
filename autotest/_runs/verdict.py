"""What `watch` or `compare` has made of a script, and its entry in the report."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from autotest._core.findings import Conclusion, Finding, Tally
from autotest._engine.known.entries import Entry
from autotest._runs.sightings import Sighting

TARGET = "torch"
Curves = dict[str, dict[int, list[tuple[int, float | None]]]]  # by quantity and rank; None is not finite


@dataclass
class Verdict:
    """The findings are in the order of cause and effect."""

    name: str  # the test's id
    command: str
    known: Sequence[Entry] = ()
    reference: str | None = None
    ranks: int = 0
    reference_ranks: int | None = None
    version: str = "0"  # of the script's torch
    steps: int = 0  # that were checked
    findings: list[Finding] = field(default_factory=list)
    sightings: list[Sighting] = field(default_factory=list)  # the same, with their places in that order
    obstacle: str = ""  # why it cannot pass, although it may have no finding
    is_refused: bool = False  # every rank exited before any forward pass
    has_reference_failed: bool = False  # `obstacle` says how
    layout: list[str] = field(default_factory=list)  # which ranks are replicas, shards or stages
    forced: list[str] = field(default_factory=list)  # what was changed to line the runs up
    undecided: list[str] = field(default_factory=list)  # what was seen, and could not be judged
    curves: Curves = field(default_factory=dict)
    tensors: list[dict[str, Any]] = field(default_factory=list)
    settings: dict[str, str] | None = None  # of a combination that `search` has tried
    matched: set[int] = field(default_factory=set)  # entries of the known-findings file

    @property
    def new(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.known]

    def _entries_for(self, finding: Finding) -> list[Entry]:
        entries = (
            entry for entry in self.known if entry.is_for(self.name) and entry.applies(TARGET, self.version)
        )
        return [entry for entry in entries if entry.matches(finding)]

    def is_known(self, finding: Finding) -> bool:
        return bool(self._entries_for(finding))

    def add(self, found: Sighting) -> bool:
        """Marks it if it is known. False if the same was found before."""
        finding = found.finding
        for entry in self._entries_for(finding):
            finding.known, finding.reason = True, entry.reason
            self.matched.add(entry.number)
        if any((old.identity, old.known) == (finding.identity, finding.known) for old in self.findings):
            return False
        self.sightings = sorted([*self.sightings, found])
        self.findings = [sighting.finding for sighting in self.sightings]
        return True

    def withdraw(self, found: Sighting) -> None:
        """For one that another finding explains."""
        self.sightings = [sighting for sighting in self.sightings if sighting is not found]
        self.findings = [sighting.finding for sighting in self.sightings]

    def leave_undecided(self, notes: Iterable[str]) -> None:
        self.undecided = list(dict.fromkeys([*self.undecided, *notes]))

    @property
    def conclusion(self) -> Conclusion:
        if self.new:
            return Conclusion("failed")
        if self.obstacle:
            return Conclusion("skipped", self.obstacle, compared=False)
        return Conclusion("xfailed" if self.findings else "passed")

    @property
    def tally(self) -> Tally:
        """Each step that was checked counts as a case."""
        names = (
            "command reference ranks reference_ranks steps layout forced undecided curves tensors settings"
        )
        return Tally(
            findings=self.findings,
            cases=Counter(checked=self.steps),
            split_cases=None,
            matched=sorted(self.matched),
            target=TARGET,
            version=self.version,
            run={name: getattr(self, name) for name in names.split()} | {"refused": self.is_refused},
        )
