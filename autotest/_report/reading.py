"""Read a JSON report back, whichever release wrote it."""

import json
from pathlib import Path
from typing import Any

from autotest._findings import add_calls, present_name
from autotest._report.json_file import FORMAT

Json = dict[str, Any]

# What readers rely on. A name that ends in "?" may be missing or null, and "*" stands for any name.
_CAUSE = {"id": str, "summary?": str, "op?": str, "strategy?": str, "source?": str}
_FINDING = {"kind": str, "op": str, "message": str, "layout_class?": str, "seen_in?": [str], "cause?": _CAUSE}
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
    for test in report["tests"]:
        has_cases = test["outcome"] == "passed" or test["findings"] or test["cases"].get("checked")
        test.setdefault("compared", bool(has_cases))
    return with_present_names(report)


def with_present_names(report: Json) -> Json:
    """The report with each op under the name that it has in this release."""
    tests = []
    for test in report["tests"]:
        renamed = {"findings": [each | {"op": present_name(each["op"])} for each in test["findings"]]}
        for field in (each for each in ("calls", "backward_calls") if test.get(each)):
            counts: Any = renamed.setdefault(field, {})  # type: ignore[arg-type]
            for op, row in test[field].items():
                add_calls(counts, {present_name(op): row})
        tests.append(test | renamed)
    return report | {"tests": tests}


def _flaw(value: Any, form: Any, where: str) -> str | None:
    kind: Any = form if isinstance(form, type) else type(form)
    if not isinstance(value, kind):
        return f"{where} {'is missing' if value is None else f'must be {_NAMES[kind]}'}"
    parts: list[tuple[Any, Any, str]] = []
    if isinstance(form, list):
        parts = [(each, form[0], f"{where}[{at}]") for at, each in enumerate(value)]
    elif isinstance(form, dict) and "*" in form:
        parts = [(each, form["*"], f"{where}[{name!r}]") for name, each in value.items()]
    elif isinstance(form, dict):
        for field, inner in form.items():
            name = field.removesuffix("?")
            if name == field or value.get(name) is not None:
                parts.append((value.get(name), inner, f"{where}.{name}"))
    return next(filter(None, (_flaw(*part) for part in parts)), None)


def shrunk_class(finding: Json) -> str:
    return finding.get("layout_class") or "none"


def sighted_classes(finding: Json) -> list[str]:
    """Where the test's own cases showed it. Shrinking may have led to a class that they never had."""
    return finding.get("seen_in") or [shrunk_class(finding)]


def classes_of(finding: Json) -> set[str]:
    return {shrunk_class(finding), *sighted_classes(finding)}
