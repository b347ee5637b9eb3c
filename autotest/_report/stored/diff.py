"""What broke and what got fixed between two reports. Silence is never taken for a fix."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum

from autotest._core.findings import SILENT_KINDS, CallCounts, Cause, add_calls
from autotest._report.stored.reading import Json, classes_of, showing_again


class Trend(Enum):
    """The ways in which something can change, in the order of printing, each with its heading."""

    BROKE = "Broke"
    APPEARED = "New findings, where OLD shows no comparison"
    FAILING = "Tests that now fail without a finding"
    DROPPED = "Was right, now unsupported"
    BACKWARD_DROPPED = "Backward was right, now unsupported"
    BACKWARD_UNSEEN = "Backward was right, now not compared"
    SKIPPED = "Tests that passed, and are now skipped"
    FIXED = "Fixed"
    REFUSED = "Not fixed: now unsupported"
    MASKED = "Not fixed: now fails in another way"
    UNSEEN = "Not known to be fixed: not run again"
    GAINED = "Was unsupported, now right"
    BACKWARD_GAINED = "Backward was unsupported, now right"


BREAKS = (
    Trend.BROKE,
    Trend.APPEARED,
    Trend.FAILING,
    Trend.DROPPED,
    Trend.BACKWARD_DROPPED,
    Trend.BACKWARD_UNSEEN,
    Trend.SKIPPED,
)


@dataclass(frozen=True)
class Change:
    """One line of the diff."""

    trend: Trend
    test: str
    op: str = ""
    kind: str = ""
    layout: str = ""
    detail: str = ""
    cause: Cause | None = None


@dataclass
class _Test:
    """One side of a test. The default is a test that its report lacks."""

    outcome: str = ""
    cases: dict[str, int] = field(default_factory=dict)
    findings: list[Json] = field(default_factory=list)
    calls: CallCounts | None = None  # None: the release that wrote the report did not count
    backward_calls: CallCounts = field(default_factory=dict)
    counts_apart: bool = False  # if not, `calls` has a declined backward pass as an unsupported call
    why_no_gradient: str = ""
    why_skipped: str = ""
    has_models: bool = False
    is_of_script: bool = False  # then its cases are optimizer steps
    is_fuzzed: bool = False  # then it is chance which ops take part in a backward pass

    def backward_cell(self, op: str, layout: str) -> dict[str, int]:
        return self.backward_calls.get(op, {}).get(layout, {})

    def cell_as_in(self, other: "_Test", op: str, layout: str) -> dict[str, int]:
        """The cell as the release that wrote `other` would have counted it, if that is the older one."""
        cell, declined = self.cell(op, layout), self.backward_cell(op, layout).get("unsupported", 0)
        if other.counts_apart or not declined:
            return cell
        right, unsupported = cell.get("right", 0) - declined, cell.get("unsupported", 0) + declined
        return cell | {"right": right, "unsupported": unsupported}

    def refusals(self, finding: Json, layout: str, other: "_Test") -> int:
        """How many calls were declined before they could have shown the finding."""
        op = finding["op"]
        if not finding["in_backward"]:
            return self.cell_as_in(other, op, layout).get("unsupported", 0)
        return sum(cell_of(op, layout).get("unsupported", 0) for cell_of in (self.cell, self.backward_cell))

    def cell(self, op: str, layout: str) -> dict[str, int]:
        return (self.calls or {}).get(op, {}).get(layout, {})

    def classes(self, like: Json) -> set[str]:
        """The layout classes in which the test has findings of the same op and kind."""
        alike = [
            finding
            for finding in self.findings
            if (finding["op"], finding["kind"]) == (like["op"], like["kind"])
        ]
        return {layout for finding in alike for layout in classes_of(finding)}

    def kinds(self, op: str, layout: str) -> set[str]:
        return {
            finding["kind"]
            for finding in self.findings
            if finding["op"] == op and layout in finding["seen_in"]
        }

    def right(self, finding: Json, layout: str) -> int:
        """How many calls that could have shown the finding were compared, and right."""
        if self.is_of_script:
            steps = self.cases.get("checked", 0)
            return (
                steps if self.outcome in ("passed", "xfailed") and steps >= (finding.get("step") or 0) else 0
            )
        if not finding["op"].startswith("test ") and (not self.has_models or self.calls):
            cell = self.backward_cell if finding["in_backward"] else self.cell
            return cell(finding["op"], layout).get("right", 0)
        # The test's own code or a model's layer is to blame, so there is no op to look up.
        return self.cases.get("checked", 0) if self.outcome == "passed" else 0

    @property
    def fails_unexplained(self) -> bool:
        return self.outcome == "failed" and all(finding.get("known") for finding in self.findings)


def changes(old: Json, new: Json) -> list[Change]:
    """All changes, in the order of `Trend`, and within each trend the silent kinds first."""
    before, after = _tests(old), _tests(new)
    found: list[Change] = []
    for name in {**before, **after}:
        was, now = before.get(name, _Test()), after.get(name, _Test())
        own = [
            change
            for look in (_come, _gone, _support, _backward, _outcome)
            for change in look(name, was, now)
        ]
        is_explained = any(change.trend in BREAKS for change in own)
        if (was.outcome, now.outcome) == ("passed", "skipped") and not is_explained:
            own.append(Change(Trend.SKIPPED, name, detail=now.why_skipped.partition("\n")[0]))
        found += own
    trends = list(Trend)
    return sorted(
        found,
        key=lambda each: (
            trends.index(each.trend),
            each.kind not in SILENT_KINDS,
            each.op,
            each.kind,
            each.test,
        ),
    )


def why_not_comparable(old: Json, new: Json) -> str:
    """Why it would mean nothing if no break were found."""
    if new.get("complete") is False:
        return "NEW is from a run that did not finish"
    before, after = ({test["id"] for test in report["tests"] if test["compared"]} for report in (old, new))
    if not (before and after):
        return f"{'OLD' if after else 'NEW'} has no test that compared anything"
    return "" if before & after else "no test compared anything in both runs"


def _tests(report: Json) -> dict[str, _Test]:
    """A test that ran twice is one test, which failed if either run did."""
    tests: dict[str, _Test] = {}
    for entry in report["tests"]:
        test = tests.setdefault(entry["id"], _Test())
        test.outcome = "failed" if test.outcome == "failed" else entry["outcome"]
        test.cases |= {key: test.cases.get(key, 0) + count for key, count in entry["cases"].items()}
        test.findings += entry["findings"]
        test.why_skipped = entry.get("skipped_because") or ""
        test.has_models |= bool(entry.get("models"))
        test.is_of_script = entry.get("run") is not None
        if entry.get("calls") is not None:
            test.calls = test.calls or {}
            add_calls(test.calls, entry["calls"])
        add_calls(test.backward_calls, entry["backward_calls"])
        test.counts_apart, test.is_fuzzed = not entry.get("mixes_passes"), report.get("command") == "fuzz"
        test.why_no_gradient = next(iter(entry.get("backward_unchecked_because") or ()), "")
    for finding in (finding for entry in report["tests"] for finding in entry["findings"]):
        for entry in showing_again(finding, report["tests"]):
            if finding not in (own := tests[entry["id"]].findings):
                own.append(finding)
    return tests


def _only_here(test: _Test, other: _Test) -> Iterator[tuple[Json, str, bool]]:
    """Each finding with each class in which the other side lacks it, and whether that has it elsewhere."""
    for finding in test.findings:
        theirs = other.classes(finding)
        for layout in finding["seen_in"]:
            if layout not in theirs:
                yield finding, layout, bool(theirs & classes_of(finding))


def _come(name: str, was: _Test, now: _Test) -> Iterator[Change]:
    for finding, layout, shared in _only_here(now, was):
        compared = was.right(finding, layout)
        if compared or not shared:
            detail = ("known: " if finding.get("known") else "") + " ".join(finding["message"].split())[:200]
            trend = Trend.BROKE if compared else Trend.APPEARED
            yield Change(trend, name, finding["op"], finding["kind"], layout, detail, _cause(finding))


def _cause(finding: Json) -> Cause | None:
    given = finding.get("cause")
    return given and Cause(
        given["id"], given.get("summary") or given.get("op") or "", source=given.get("source")
    )


def _gone(name: str, was: _Test, now: _Test) -> Iterator[Change]:
    for finding, layout, shared in _only_here(was, now):
        trend, detail = _fate(finding, layout, was, now)
        if trend is not Trend.UNSEEN or not shared:
            yield Change(trend, name, finding["op"], finding["kind"], layout, detail, _cause(finding))


def _fate(finding: Json, layout: str, was: _Test, now: _Test) -> tuple[Trend, str]:
    """Some right calls are not enough: the very calls that failed may now be refused, or fail earlier."""
    op, right = finding["op"], now.right(finding, layout)
    before, after = was.cell(op, layout), now.cell(op, layout)
    if others := now.kinds(op, layout) - (was.kinds(op, layout) if right else set()):
        return Trend.MASKED, f"now {' and '.join(sorted(others))}"
    if now.refusals(finding, layout, was) > (was.refusals(finding, layout, now) if right else 0):
        return Trend.REFUSED, "some calls are refused, the others right" if right else ""
    counted = (was.right(finding, layout), right) if was.counts_apart and now.counts_apart else None
    earlier, later = counted or (before.get("right", 0), after.get("right", 0))
    if right and (counted or "right" in before) and before and later <= earlier:
        return Trend.UNSEEN, "no more calls are right than before, so those that failed may not have run"
    if right:
        return Trend.FIXED, ""
    if not now.outcome:
        return Trend.UNSEEN, "the test is not in NEW"
    if now.outcome == "skipped":
        return Trend.UNSEEN, "the test was skipped"
    if now.is_of_script and now.outcome == "failed":
        return Trend.MASKED, "the script has another finding, which may hide this one"
    if now.is_of_script:
        return Trend.UNSEEN, f"NEW ended before step {finding.get('step') or 1}"
    if now.calls is None and now.outcome == "passed" and now.cases.get("checked"):
        return Trend.FIXED, "the test passes; NEW does not say in which layouts"
    if now.calls is None:
        return Trend.UNSEEN, "NEW does not say which calls it compared"
    return Trend.UNSEEN, "its gradient was not compared" if after.get(
        "right"
    ) else "no such call was compared"


def _support(name: str, was: _Test, now: _Test) -> Iterator[Change]:
    if was.calls is None or now.calls is None:
        if trend := _trend_of_support(was.cases, now.cases, "checked"):
            yield Change(trend, name, detail="in all its cases")
        return
    for op, row in was.calls.items():
        for layout in row:
            before, after = was.cell_as_in(now, op, layout), now.cell_as_in(was, op, layout)
            trend = _trend_of_support(before, after, "right")
            # Where NEW still has right forward calls, `_backward` says what was lost.
            if trend and not (trend is Trend.DROPPED and now.cell(op, layout).get("right")):
                yield Change(trend, name, op, layout=layout)


def _backward(name: str, was: _Test, now: _Test) -> Iterator[Change]:
    """The changes in backward, for calls that NEW still runs forward.

    `_support` and `_come` have the rest.
    """
    for op, row in was.backward_calls.items():
        # One layout class may go without a gradient by chance, so only the loss of all of an op's counts.
        has_finding = any(finding["op"] == op for finding in now.findings)
        unseen = not (now.backward_calls.get(op) or has_finding or now.is_fuzzed)
        for layout, before in row.items():
            trend = _trend_of_support(before, now.backward_cell(op, layout), "right")
            if trend is Trend.DROPPED:
                yield Change(Trend.BACKWARD_DROPPED, name, op, layout=layout)
            elif trend is Trend.GAINED:
                yield Change(Trend.BACKWARD_GAINED, name, op, layout=layout)
            elif unseen and before.get("right") and now.cell(op, layout).get("right"):
                yield Change(Trend.BACKWARD_UNSEEN, name, op, layout=layout, detail=now.why_no_gradient)


def _trend_of_support(before: dict[str, int], after: dict[str, int], works: str) -> Trend | None:
    def refused(counts: dict[str, int]) -> bool:
        return bool(counts.get("unsupported")) and not counts.get(works)

    if before.get(works) and refused(after):
        return Trend.DROPPED
    # A checked case may have had a finding, so only counts of calls can tell of a gain.
    gained = refused(before) and after.get("right") and not (after.get("silent") or after.get("loud"))
    return Trend.GAINED if gained else None


def _outcome(name: str, was: _Test, now: _Test) -> Iterator[Change]:
    if now.fails_unexplained and not was.fails_unexplained:
        yield Change(Trend.FAILING, name, detail=f"was {was.outcome or 'not in OLD'}")
    elif was.fails_unexplained and now.outcome == "passed":
        yield Change(Trend.FIXED, name, detail="it had failed without a finding")
