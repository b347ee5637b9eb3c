"""From a JSON report to what the HTML page shows, sorted and grouped, so that its script only draws."""

import functools
import json
import re
import shlex
from collections import Counter
from pathlib import Path
from typing import Any

from autotest._core.findings import (
    BACKWARD_KEYS,
    CASE_KEYS,
    KINDS,
    LAYOUT_KEYS,
    SILENT_KINDS,
    STRIPED,
    CallCounts,
    Cause,
    References,
    add_calls,
    add_references,
    count_call,
)
from autotest._oracle.evidence.outline import outline
from autotest._report.stored.reading import Json, classes_of, upgraded
from autotest._report.text.layers import coverage_text
from autotest._report.text.ranks import unsplit_text
from autotest.placement import Layout, Placement, members
from autotest.sbp import Sbp, broadcast

_FINDINGS = ("loud", "silent")
_LONGEST_SCRIPT = 200_000  # bytes; a longer one is mostly the values of a tensor that did not shrink
_SPLIT = re.compile(r"S\((\d+)(?:, stripes=(\d+))?\)")


def page_data(report: Json, folder: Path) -> Json:
    """`folder` is the page's, which a script's path may be relative to."""
    tests = upgraded(report)["tests"]
    versions = [f"{name} {version}" for name, version in report["versions"].items() if name != "autotest"]
    return {
        "facts": _facts(report),
        "versions": [*versions, f"{report['target']} on {report['world_size']} ranks"],
        "rules": report.get("rules"),
        "ranks": report["world_size"],
        "complete": report.get("complete") is not False,
        "unsplit": unsplit_text(
            ((test["cases"].get("checked", 0), test.get("split_cases")) for test in tests),
            report["world_size"],
        ),
        "counted": all(test["calls"] is not None for test in tests),
        "layouts": [key for key in LAYOUT_KEYS if key != STRIPED or _has_stripes(tests)],
        "cases": {key: sum(test["cases"].get(key, 0) for test in tests) for key in CASE_KEYS},
        "backward": _backward(tests),
        "compiled": _compiled(tests),
        "ops": _ops(tests),
        "groups": _groups(tests, folder),
        "tests": [_test(test) for test in tests],
        "models": [
            {**model, "test": test["id"], "coverage": coverage_text(model)}
            for test in tests
            for model in test["models"]
        ],
        "without_numpy": _without_numpy(tests),
    }


def _has_stripes(tests: list[Json]) -> bool:
    called = (name for test in tests for row in (test.get("calls") or {}).values() for name in row)
    found = (name for test in tests for finding in test["findings"] for name in classes_of(finding))
    return any(STRIPED in layout for layout in (*called, *found))


def _facts(report: Json) -> list[list[str]]:
    """The facts about the run as text, since JavaScript would round a long seed."""
    facts = {"target": report["target"], "ranks": report["world_size"], "seed": report["seed"]}
    facts["mesh"] = "x".join(map(str, report.get("mesh") or ())) or None
    if (devices := report.get("devices")) and (devices["type"] != "cpu" or devices["shared"]):
        facts["devices"] = ", ".join(dict.fromkeys(devices["names"]))
        if devices["shared"]:
            facts["devices"] += ", shared by ranks"
        facts["backend"] = devices["backend"]
    if by_numpy := sum(test.get("reference") == "numpy" for test in report["tests"]):
        facts["reference"] = "NumPy"
        if by_numpy < len(report["tests"]):
            facts["reference"] += f", in {by_numpy} of the tests"
    command = report.get("command")
    facts |= report["versions"] | {"command": shlex.join(command) if isinstance(command, list) else command}
    return [[name, str(value)] for name, value in facts.items() if value is not None]


def _backward(tests: list[Json]) -> dict[str, int] | None:
    """None for a report from a release that did not count backward passes."""
    counted = [test["backward"] for test in tests if test.get("backward")]
    return {key: sum(test.get(key, 0) for test in counted) for key in BACKWARD_KEYS} if counted else None


def _compiled(tests: list[Json]) -> dict[str, int]:
    """Cases by backend. A zero stays: that backend was asked for, and never ran."""
    counts = Counter[str]()
    for test in tests:
        counts.update(test["compiled"])
    return dict(counts)


def _without_numpy(tests: list[Json]) -> list[Json]:
    """The ops for which torch stood in, with how many of their calls NumPy did judge."""
    reasons: References = {}
    judged = Counter[str]()
    for test in tests:
        add_references(reasons, test["without_numpy"])
        judged.update(test["with_numpy"])
    return [{"op": op, "judged": judged[op], "why": _counted(reasons[op])} for op in sorted(reasons)]


def _counted(reasons: dict[str, int]) -> list[str]:
    return [f"{count} \N{MULTIPLICATION SIGN} {why}" for why, count in reasons.items()]


def _result(finding: Json) -> str:
    return "silent" if finding["kind"] in SILENT_KINDS else "loud"


def _ops(tests: list[Json]) -> list[Json]:
    """The rows of the matrix, worst first."""
    forward: CallCounts = {}
    backward: CallCounts = {}
    for test in tests:
        add_calls(forward, _forward_calls(test))
        add_calls(backward, test["backward_calls"])
    # A zero marks a finding whose calls were not counted: shrinking led there, or the report has no counts.
    findings = [(test, finding) for test in tests for finding in test["findings"]]
    for test, finding in findings:
        counts = backward if not test.get("mixes_passes") and finding["in_backward"] else forward
        for layout in classes_of(finding):
            counts.setdefault(finding["op"], {}).setdefault(layout, {}).setdefault(_result(finding), 0)

    def order(op: str) -> tuple[bool, bool, str]:
        results = {
            result
            for counts in (forward, backward)
            for cell in counts.get(op, {}).values()
            for result in cell
        }
        return "silent" not in results, results.isdisjoint(("silent", "loud")), op.lower()

    ops = sorted({**forward, **backward}, key=order)
    refusals, apart = _refusals(tests), not any(test.get("mixes_passes") for test in tests)
    return [
        {"op": op, "cells": forward.get(op, {}), "backward": backward.get(op, {})}
        | {"why": list(refusals.get(op, ())), "counts_apart": apart}
        for op in ops
    ]


def _refusals(tests: list[Json]) -> dict[str, dict[str, None]]:
    """By op, the reasons that name it."""
    found: dict[str, dict[str, None]] = {}
    for why in (why for test in tests for why in test["unchecked_because"]):
        found.setdefault(why.partition(": ")[0].removesuffix(" in backward"), {})[why] = None
    return found


def _groups(tests: list[Json], folder: Path) -> list[Json]:
    groups: dict[str, Json] = {}
    for test in tests:
        for finding in test["findings"]:
            op, kind, layout = finding["op"], finding["kind"], finding["layout_class"]
            fresh = {"op": op, "kind": kind, "layout": layout, "result": _result(finding), "known": True}
            cause = (finding.get("cause") or {}).get("id")
            key = Cause.id_of(op, kind, layout, cause or "")
            group = groups.setdefault(
                key, {**fresh, "key": key, "cause": cause, "seen_in": [], "findings": []}
            )
            group["known"] &= bool(finding.get("known"))
            group["seen_in"] = sorted({*group["seen_in"], *classes_of(finding)})
            inputs = [_input(json.dumps(given)) for given in finding.get("inputs", [])]
            more = {"test": test["id"], "inputs": inputs}
            more["place"] = re.sub(r",.*\]$", "]", test["id"]) if test["models"] else op
            group["findings"].append({**finding, **more, **_script(finding, folder)})

    def order(group: Json) -> tuple[Any, ...]:
        kind = KINDS.index(group["kind"]) if group["kind"] in KINDS else len(KINDS)
        return group["result"] != "silent", group["known"], group["op"].lower(), kind, group["layout"]

    return sorted(groups.values(), key=order)


@functools.lru_cache(maxsize=1024)
def _input(encoded: str) -> Json:
    """An input, with who holds what around the end of its first shard, if we know its layout."""
    tensor = json.loads(encoded)
    try:
        layout = Layout(Placement("cpu", tensor["placement"]), tuple(map(_sbp, tensor["sbp"])))
        first = layout.indices(tensor["shape"], next(iter(members(layout.placement))))
    except (KeyError, IndexError, ValueError):
        return tensor
    centre = [len(held) if len(held) < size else 0 for held, size in zip(first, tensor["shape"], strict=True)]
    return outline(tensor["shape"], layout, centre) | tensor


def _sbp(text: str) -> Sbp:
    """The sbp as far as it decides which elements a rank holds. A term of a partial tensor has them all."""
    if match := _SPLIT.fullmatch(text):
        return Sbp("split", int(match[1]), stripes=int(match[2] or 1))
    if text == "B" or text.startswith("P("):
        return broadcast
    raise ValueError(text)


def _script(finding: Json, folder: Path) -> Json:
    if not (repro := finding.get("repro")):
        return {}
    for path in (Path(repro), folder / repro):
        try:
            if path.suffix == ".py" and path.is_file():
                if path.stat().st_size > _LONGEST_SCRIPT:
                    return {"script_note": "The script is too long to show here."}
                return {"script": path.read_text(encoding="utf-8", errors="replace")}
        except OSError:
            continue
    return {"script_note": "The script could not be read when this page was written."}


def _test(test: Json) -> Json:
    reasons = _counted(test["unchecked_because"])
    reasons += [f"not compiled: {reason}" for reason in _counted(test["not_compiled_because"])]
    told = "".join(test["unchecked_because"])
    more = {why: n for why, n in test["backward_unchecked_because"].items() if why not in told}
    reasons += [f"no gradient: {reason}" for reason in _counted(more)]
    reasons += [f"{op} was never compared: {why}" for op, why in test["never_compared"].items()]
    reasons += [f"not compared: {reason}" for reason in _counted(test["left_out"])]
    return {
        "id": test["id"],
        "backward": test.get("backward") or {},
        "without_gradient": bool(test.get("without_gradient")),
        "outcome": test["outcome"],
        "cases": test["cases"],
        "compiled": ", ".join(f"{count} with {name}" for name, count in test["compiled"].items()),
        "findings": len(test["findings"]),
        "why": [*filter(None, [test.get("skipped_because"), test.get("stopped_because")]), *reasons],
    }


def _forward_calls(test: Json) -> CallCounts:
    """The counts of the forward pass alone. A call whose finding is in backward has a right forward."""
    counts: CallCounts = {}
    for op, row in (test["calls"] or {}).items():
        for layout, cell in row.items():
            backward = test["backward_calls"].get(op, {}).get(layout, {})
            moved = {result: min(backward.get(result, 0), cell.get(result, 0)) for result in _FINDINGS}
            own = {result: times - moved.get(result, 0) for result, times in cell.items()}
            own["right"] = own.get("right", 0) + sum(moved.values())
            for result, times in own.items():
                if times and result != "with_gradient":
                    count_call(counts, op, layout, result, times)
    return counts
