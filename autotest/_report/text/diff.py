"""The difference between two reports as lines of text."""

from collections.abc import Sequence
from dataclasses import replace

from autotest._core.findings import SILENT_KINDS
from autotest._report.stored.diff import BREAKS, Change, Trend, why_not_comparable
from autotest._report.stored.reading import Json

# Top-level fields that decide which cases run.
_CONDITIONS = {"seed": "seeds", "world_size": "numbers of ranks", "target": "targets", "dtype": "dtypes"}
_MOST_NAMED = 5


def diff_lines(old: Json, new: Json, changes: Sequence[Change]) -> list[str]:
    lines = [_side("OLD", old), _side("NEW", new), *(f"note: {caution}" for caution in _cautions(old, new))]
    entries: dict[Change, list[str]] = {}  # with their layout classes
    for change in changes:
        entries.setdefault(replace(change, layout=""), []).append(change.layout)
    for trend in Trend:
        if chosen := [change for change in entries if change.trend is trend]:
            lines += ["", f"{trend.value} ({len(chosen)})"]
            for group in _by_cause(chosen):
                own = [line for change in group for line in _entry(change, entries[change])]
                if cause := group[0].cause:
                    head = f"  cause {cause.id}: {cause.summary}"
                    if cause.source:
                        head += f" ({cause.source})"
                    own = [head, *(f"  {line}" for line in own)]
                lines += own
    broke, fixed = (sum(change.trend in trends for change in entries) for trends in (BREAKS, [Trend.FIXED]))
    other = len(entries) - broke - fixed
    lines += ["", f"{broke} broke, {fixed} fixed, {other} changed otherwise"] if entries else [""]
    if why := why_not_comparable(old, new):
        lines.append(f"The runs cannot be compared in full: {why}.")
    elif not entries:
        lines.append("No change in the tests that both ran." if _ran(old) - _ran(new) else "No change.")
    return [_printable(line) for line in lines]


def _by_cause(changes: Sequence[Change]) -> list[list[Change]]:
    """Silent ones first, and then those that reach furthest. A change without a cause stands alone."""
    groups: dict[str | int, list[Change]] = {}
    for at, change in enumerate(changes):
        groups.setdefault(change.cause.id if change.cause else at, []).append(change)

    def order(group: list[Change]) -> tuple[bool, int]:
        reach = len({(change.op, change.test) for change in group}) if group[0].cause else 0
        return group[0].kind not in SILENT_KINDS, -reach

    return sorted(groups.values(), key=order)


def _side(name: str, report: Json) -> str:
    versions = ", ".join(f"{package} {version}" for package, version in report["versions"].items())
    findings = sum(len(test["findings"]) for test in report["tests"])
    unit = "steps" if any(test["run"] for test in report["tests"]) else "cases"
    cases = f"; checked {unit}: {sum(test['cases'].get('checked', 0) for test in report['tests'])}"
    if backward := [test["backward"] for test in report["tests"] if test.get("backward") and not test["run"]]:
        cases += f" forward, {sum(counts.get('checked', 0) for counts in backward)} backward"
    return (
        f"{name}: {versions}; {report['target']} on {report['world_size']} ranks, seed {report['seed']}; "
        f"tests: {len(report['tests'])}, findings: {findings}{cases}"
    )


def _cautions(old: Json, new: Json) -> list[str]:
    notes = [
        f"the {what} differ ({old[name]} and {new[name]}), so the runs did not try the same cases"
        for name, what in _CONDITIONS.items()
        if name in old and name in new and old[name] != new[name]
    ]
    for name, report, other in (("OLD", old, new), ("NEW", new, old)):
        if report.get("complete") is False:
            notes.append(f"{name} is from a run that did not finish")
        if any(test.get("calls") is None for test in report["tests"]):
            notes.append(f"{name} is from a release that did not record which calls it compared")
        elif _mixes_passes(report) and not _mixes_passes(other):
            notes.append(f"{name} is from a release that counted a declined backward as an unsupported call")
        if alone := sorted(_ran(report) - _ran(other)):
            more = f" and {len(alone) - _MOST_NAMED} more" if len(alone) > _MOST_NAMED else ""
            notes.append(f"only {name} ran {', '.join(alone[:_MOST_NAMED])}{more}")
    return notes


def _mixes_passes(report: Json) -> bool:
    return any(test.get("mixes_passes") for test in report["tests"])


def _ran(report: Json) -> set[str]:
    return {test["id"] for test in report["tests"] if test["outcome"] != "skipped"}


def _entry(change: Change, layouts: list[str]) -> list[str]:
    classes = ", ".join(dict.fromkeys(layouts))
    what = f"{change.kind} in {change.op}" if change.kind else change.op
    where = "" if classes == "none" else f" [{classes}]"
    head = f"  {what}{where}  test {change.test}" if what else f"  {change.test}"
    return [head, f"      {change.detail}"] if change.detail else [head]


def _printable(line: str) -> str:
    """Text from tests must not steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)
