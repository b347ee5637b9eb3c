"""Read a JSON report back, whichever release wrote it."""

import json
from pathlib import Path
from typing import Any

from autotest._core.findings import SCRIPT, CallCounts, add_calls, count_call, present_name
from autotest._report.stored.json_file import FORMAT

Json = dict[str, Any]

# What readers rely on. A name that ends in "?" may be missing or null, and "*" stands for any name.
_CAUSE = {"id": str, "summary?": str, "op?": str, "strategy?": str, "source?": str}
_FINDING = {
    "kind": str,
    "op?": str,
    "message": str,
    "layout_class?": str,
    "seen_in?": [str],
    "cause?": _CAUSE,
}
_TEST = {
    "id": str,
    "outcome": str,
    "cases": {"*": int},
    "findings": [_FINDING],
    "calls?": {"*": {"*": {"*": int}}},
    "backward?": {"*": int},
    "backward_calls?": {"*": {"*": {"*": int}}},
    "backward_unchecked_because?": {"*": int},
    "unchecked_because?": {"*": int},
}
_REPORT = {"seed": int, "world_size": int, "target": str, "versions": {"*": str}, "tests": [_TEST]}
_COUNTS = (  # of a test, which an older report lacks
    "unchecked_because",
    "backward_unchecked_because",
    "compiled",
    "not_compiled_because",
    "never_compared",
    "left_out",
    "with_numpy",
    "without_numpy",
)
_UNTOLD_OF_MODELS = {"passed": False, "zero_elements": 0, "added_inputs": []}
_NAMES = {str: "text", int: "a whole number", list: "a list", dict: "an object"}


def read_report(path: Path) -> Json:
    """`path` is the file, or the folder that holds `report.json`. Raises ValueError, and says why."""
    try:
        path = path / "report.json" if path.is_dir() else path
        content = path.read_bytes()
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    try:
        report = json.loads(content)  # from bytes, it sees a byte order mark and UTF-16 for itself
    except (ValueError, RecursionError) as error:
        is_page = content.lstrip()[:15].lower() == b"<!doctype html>"
        why = "this is a web page; give the JSON report" if is_page else f"cut short, or not JSON ({error})"
        raise ValueError(f"{path}: {why if content.strip() else 'the file is empty'}") from None
    if not isinstance(report, dict) or type(report.get("format")) is not int:
        raise ValueError(f'{path}: not a report of autotest, which has a number named "format"')
    if report["format"] != FORMAT:
        raise ValueError(
            f"{path}: the report has format {report['format']}, but this version of autotest reads "
            f"format {FORMAT}"
        )
    if flaw := _flaw(report, _REPORT, "report"):
        raise ValueError(f"{path}: not a report of autotest: {flaw}")
    return upgraded(report)


def upgraded(report: Json) -> Json:
    """The report as this release would have written it, as far as an older one tells.

    Two gaps remain. `calls` is None if they were not counted. And `mixes_passes` marks a test
    whose `calls` have a declined backward pass as an unsupported call.
    """
    is_audit = report.get("command") == "models"
    return report | {"tests": [_upgraded_test(test, is_audit) for test in report["tests"]]}


def _upgraded_test(test: Json, is_audit: bool) -> Json:
    has_cases = test["outcome"] == "passed" or test["findings"] or test["cases"].get("checked")
    calls = None if test.get("calls") is None else _renamed(test["calls"])
    new = {"compared": bool(has_cases), "run": None, **{name: {} for name in _COUNTS}, **test, "calls": calls}
    new["models"] = [_UNTOLD_OF_MODELS | model for model in test.get("models", [])]
    has_model = is_audit or bool(new["models"])
    new["findings"] = [_upgraded_finding(finding, has_model) for finding in test["findings"]]
    if test.get("backward_calls") is None:
        return new | {"backward_calls": _right_backward_calls(calls or {}), "mixes_passes": True}
    return new | {"backward_calls": _renamed(test["backward_calls"])}


def _upgraded_finding(finding: Json, has_model: bool) -> Json:
    """`seen_in` has the classes of the test's own cases. Shrinking may have led to another `layout_class`."""
    in_backward = finding["kind"] == "gradient" or finding["message"].startswith("in backward")
    layout = finding.get("layout_class") or "none"
    return finding | {
        "of_model": finding.get("of_model", has_model and not finding.get("inputs")),
        "op": present_name(finding.get("op") or SCRIPT),
        "in_backward": bool(finding.get("in_backward", in_backward)),
        "layout_class": layout,
        "seen_in": finding.get("seen_in") or [layout],
    }


def _renamed(calls: CallCounts) -> CallCounts:
    counts: CallCounts = {}
    for op, row in calls.items():
        add_calls(counts, {present_name(op): row})
    return counts


def _right_backward_calls(calls: CallCounts) -> CallCounts:
    counts: CallCounts = {}
    for op, row in calls.items():
        for layout, cell in row.items():
            if times := cell.get("with_gradient"):
                count_call(counts, op, layout, "right", times)
    return counts


def _flaw(value: Any, form: Any, where: str) -> str | None:
    kind: Any = form if isinstance(form, type) else type(form)
    if not isinstance(value, kind):
        return f"{where} {'is missing' if value is None else f'must be {_NAMES[kind]}'}"
    parts: list[tuple[Any, Any, str]] = []
    if isinstance(form, list):
        parts = [(item, form[0], f"{where}[{at}]") for at, item in enumerate(value)]
    elif isinstance(form, dict) and "*" in form:
        parts = [(item, form["*"], f"{where}[{name!r}]") for name, item in value.items()]
    elif isinstance(form, dict):
        for field, inner in form.items():
            name = field.removesuffix("?")
            if name == field or value.get(name) is not None:
                parts.append((value.get(name), inner, f"{where}.{name}"))
    return next(filter(None, (_flaw(*part) for part in parts)), None)


def classes_of(finding: Json) -> set[str]:
    return {finding["layout_class"], *finding["seen_in"]}


def showing_again(finding: Json, tests: list[Json]) -> list[Json]:
    """A search reports a finding once. These combinations did not pass, and have its settings."""
    if (needed := finding.get("settings")) is None:
        return []
    failed = (test for test in tests if test["outcome"] in ("failed", "xfailed") and test["run"])
    return [test for test in failed if needed.items() <= (test["run"].get("settings") or {}).items()]
