"""A command's findings as text, grouped by their causes."""

import re
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from autotest._core.findings import SILENT_KINDS, Cause, Finding, Tally

_MOST_OPS = 12  # that a cause lists in the terminal


@dataclass
class CauseGroup:
    """The new findings that have one cause, each with its test."""

    cause: Cause
    findings: list[tuple[str, Finding]]

    @property
    def is_silent(self) -> bool:
        return any(finding.kind in SILENT_KINDS for _, finding in self.findings)

    @property
    def example(self) -> tuple[str, Finding]:
        return min(self.findings, key=lambda each: (each[1].kind not in SILENT_KINDS, not each[1].repro))

    @property
    def reach(self) -> list[str]:
        return reach_of((test, finding.op, finding.of_model) for test, finding in self.findings)


def reach_of(places: Iterable[tuple[str, str, bool]]) -> list[str]:
    """The ops, or the tests if it is of a model. A model without an option stands for its variants too."""
    names = list(dict.fromkeys(test if of_model else op for test, op, of_model in places))
    firsts = {name: re.sub(r",(?!generate[],]).*", "]", name) for name in names}
    return [name for name, first in firsts.items() if first == name or first not in names]


def by_cause(tallies: Mapping[str, Tally]) -> list[CauseGroup]:
    """Silent ones first, and then those that reach furthest."""
    groups: dict[str, CauseGroup] = {}
    for test, tally in tallies.items():
        for finding in tally.findings:
            if finding.cause and not finding.known:
                group = groups.setdefault(finding.cause.id, CauseGroup(finding.cause, []))
                group.findings.append((test, finding))
    return sorted(groups.values(), key=lambda group: (not group.is_silent, -len(group.reach), group.cause.id))


def strategy_text(cause: Cause) -> str:
    return " ".join(filter(None, [cause.op, cause.strategy]))


def group_lines(group: CauseGroup) -> list[str]:
    (test, first), reach = group.example, group.reach
    cause = first.cause or group.cause
    more = f" and {len(reach) - _MOST_OPS} more" if len(reach) > _MOST_OPS and not first.of_model else ""
    example = f"{first.kind} finding in {first.op}"
    if first.of_model:
        example += f" of {test}"
    rows = [
        ("strategy", strategy_text(cause)),
        ("source", cause.source),
        ("in", ", ".join(reach[:_MOST_OPS] if more else reach) + more),
        ("example", example),
        ("script", first.repro),
    ]
    lines = [f"  {cause.id}  {cause.summary}"]
    for name, text in rows:
        start = f"    {name + ':':<9} "
        if text and name == "in":
            lines += textwrap.wrap(
                text,
                110,
                initial_indent=start,
                subsequent_indent=" " * len(start),
                break_long_words=False,
                break_on_hyphens=False,
            )
        elif text:
            lines.append(start + text)
    return lines
