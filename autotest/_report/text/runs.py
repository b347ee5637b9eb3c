"""The findings and the summary of a user's script, as text."""

import textwrap
from collections.abc import Sequence

from autotest._core.findings import SCRIPT, Finding, name_ranks


def script_headline(finding: Finding) -> str:
    place = "" if finding.op == SCRIPT else f" in {finding.op}"
    step = f" in step {finding.optimizer_step}," if finding.optimizer_step else ""
    return (
        f"{finding.kind} finding{place}{',' if place and step else ''}{step} on {name_ranks(finding.ranks)}"
    )


def script_finding_text(finding: Finding) -> str:
    if finding.known:
        return f"known: {script_headline(finding)}: {finding.reason}"
    return f"{script_headline(finding)}\n{textwrap.indent(finding.message, '  ')}"


def listed(title: str, lines: Sequence[str]) -> list[str]:
    return [f"{title}:", *(textwrap.indent(line, "  ") for line in lines)] if lines else []
