"""Merge the reports that the ranks sent for one test into the one that pytest shows."""

from collections.abc import Mapping, Sequence
from typing import Any

import pytest

from autotest._core.findings import name_ranks

PHASES = ("setup", "call", "teardown")
FOLLOWED = "autotest_followed"  # on a report: this rank failed only because another one had left
SHARED = "autotest_shared"  # on a report: the failure is a verdict of all ranks together

ByRank = Mapping[int, Sequence[pytest.TestReport]]


def merge(by_rank: ByRank, size: int) -> list[pytest.TestReport]:
    """A failure on any rank beats a skip, which beats a pass. After a rerun, the last try counts."""
    own = {
        rank: list({report.when: report for report in reports if type(report) is pytest.TestReport}.values())
        for rank, reports in sorted(by_rank.items())
    }
    explained = any(
        not report.passed and not hasattr(report, FOLLOWED) for reports in own.values() for report in reports
    )
    merged: list[pytest.TestReport] = []
    for phase in PHASES:
        reports = {
            rank: report for rank, reports in own.items() for report in reports if report.when == phase
        }
        if phase == "call":
            if merged and not merged[0].passed:
                continue
            merged += _subtests(by_rank)
        if reports:
            merged.append(_one(reports, size, explained))
    return merged


def _one(reports: dict[int, pytest.TestReport], size: int, explained: bool) -> pytest.TestReport:
    counting = {
        rank: report for rank, report in reports.items() if not (explained and hasattr(report, FOLLOWED))
    }
    failed = {rank: report for rank, report in counting.items() if report.failed}
    skipped = [report for report in counting.values() if report.skipped]
    # Under an xfail mark, the rank that failed as expected speaks for those that passed.
    if any(hasattr(report, "wasxfail") for report in skipped):
        failed = {
            rank: report
            for rank, report in failed.items()
            if not report.longreprtext.startswith("[XPASS(strict)]")
        }
    chosen = next(iter([*failed.values(), *skipped, *counting.values()]), None)
    if chosen is None:
        chosen = next(iter(reports.values()))
        chosen.outcome, chosen.longrepr = "passed", None
    if failed and not hasattr(chosen, SHARED):
        _name_ranks(chosen, failed, size)
    chosen.sections = [
        (f"{title} (rank {rank})", text) for rank, own in reports.items() for title, text in own.sections
    ]
    chosen.duration = max(report.duration for report in reports.values())
    return chosen


def _name_ranks(chosen: pytest.TestReport, failed: dict[int, pytest.TestReport], size: int) -> None:
    texts: dict[str, list[int]] = {}
    for rank, report in failed.items():
        texts.setdefault(_gist(report), []).append(rank)
    (_, first), *others = texts.items()
    if len(first) == size:
        return
    notes = [(f"the failure above was on {name_ranks(first)} of {size}", "")]
    notes += [(f"failure on {name_ranks(ranks)}", failed[ranks[0]].longreprtext) for _, ranks in others]
    longrepr: Any = chosen.longrepr
    if hasattr(longrepr, "addsection"):
        for title, text in notes:
            longrepr.addsection(title, text)
        if longrepr.reprcrash:
            longrepr.reprcrash.message = f"[{name_ranks(first)}] {longrepr.reprcrash.message}"
    else:
        chosen.longrepr = "\n".join(
            [chosen.longreprtext, *(f"{title}\n{text}".strip() for title, text in notes)]
        )


def _gist(report: pytest.TestReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    return report.longreprtext if crash is None else str(crash)


def _subtests(by_rank: ByRank) -> list[pytest.TestReport]:
    """Each subtest once: as it went on a rank where it failed, if there is one."""
    found: dict[tuple[str | None, int], pytest.TestReport] = {}
    for _, reports in sorted(by_rank.items()):
        for number, report in enumerate(sub for sub in reports if type(sub) is not pytest.TestReport):
            key = report.head_line, number
            if key not in found or (report.failed and not found[key].failed):
                found[key] = report
    return list(found.values())


def failure(item: pytest.Item, phase: Any, text: str) -> pytest.TestReport:
    """The report of a phase whose workers sent none. Without `text`, it passed."""
    keywords: Any = dict.fromkeys(item.keywords, 1)
    outcome: Any = "failed" if text else "passed"
    return pytest.TestReport(item.nodeid, item.location, keywords, outcome, text or None, phase)
