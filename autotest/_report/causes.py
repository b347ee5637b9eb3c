"""A command's findings as text, grouped by their causes."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass

from autotest._findings import SILENT_KINDS, Cause, Finding, Tally


@dataclass
class Group:
    """The new findings that have one cause, each with its test."""

    cause: Cause
    findings: list[tuple[str, Finding]]

    @property
    def is_silent(self) -> bool:
        return any(each.kind in SILENT_KINDS for _, each in self.findings)

    @property
    def reach(self) -> list[str]:
        """The tests in which it shows. One that shows it without any option stands for its variants too."""
        tests = list(dict.fromkeys(test for test, _ in self.findings))
        return [each for each in tests if "," not in each or f"{each.partition(',')[0]}]" not in tests]


def by_cause(tallies: Mapping[str, Tally]) -> list[Group]:
    """Silent ones first, and then those that reach furthest."""
    groups: dict[str, Group] = {}
    for test, tally in tallies.items():
        for each in tally.findings:
            if each.cause and not each.known:
                groups.setdefault(each.cause.id, Group(each.cause, [])).findings.append((test, each))
    return sorted(groups.values(), key=lambda each: (not each.is_silent, -len(each.reach), each.cause.id))


def group_lines(group: Group) -> list[str]:
    cause = group.cause
    test, first = next((each for each in group.findings if each[1].kind in SILENT_KINDS), group.findings[0])
    rows = [
        ("source", cause.source),
        ("in", ", ".join(group.reach)),
        ("example", f"{first.kind} finding in {first.op}" + f" of {test}" * first.of_model),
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
