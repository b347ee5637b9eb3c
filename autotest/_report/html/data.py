"""From a JSON report to what the HTML page shows, sorted and grouped, so that its script only draws."""

import shlex
from collections import Counter
from pathlib import Path

from autotest._core.findings import BACKWARD_KEYS, CASE_KEYS, PLANS, References, add_references
from autotest._report.html.findings import finding_groups
from autotest._report.html.ops import layout_columns, op_rows, without_layers_as_calls
from autotest._report.html.tests import counted, entry_of
from autotest._report.stored.reading import Json, upgraded
from autotest._report.text.ranks import unsplit_text

_VIEWS = {"watch": "run", "compare": "run", "search": "search", "models": "models"}  # by command


def page_data(report: Json, folder: Path) -> Json:
    """`folder` is the page's, which a script's path may be relative to."""
    tests, command = list(map(without_layers_as_calls, upgraded(report)["tests"])), report.get("command")
    ops = op_rows(tests)
    has_only_models = not ops and any(test["models"] for test in tests)
    view = _VIEWS.get(str(command), "models" if has_only_models else "ops")
    is_of_script = view in ("run", "search")
    versions = [f"{name} {version}" for name, version in report["versions"].items() if name != "autotest"]
    split_cases = ((test["cases"].get("checked", 0), test.get("split_cases")) for test in tests)
    return {
        "view": view,
        "facts": _script_facts(report, tests) if is_of_script else _facts(report),
        "versions": versions
        if is_of_script
        else [*versions, f"{report['target']} on {report['world_size']} ranks"],
        "rules": report.get("rules"),
        "ranks": report["world_size"],
        "complete": report.get("complete") is not False,
        "unsplit": "" if is_of_script else unsplit_text(split_cases, report["world_size"]),
        "counted": view != "ops" or all(test["calls"] is not None for test in tests),
        "layouts": layout_columns(tests),
        "plans": PLANS,
        "cases": {key: sum(test["cases"].get(key, 0) for test in tests) for key in CASE_KEYS},
        "backward": _backward(tests),
        "compiled": _compiled(tests),
        "ops": ops,
        "groups": finding_groups(tests, folder),
        "tests": [entry_of(test, command) for test in tests],
        "without_numpy": _without_numpy(tests),
        "run": tests[0]["run"] if view == "run" and tests else None,
        "search": _search(report.get("search") or {}, tests) if view == "search" else None,
    }


def _script_facts(report: Json, tests: list[Json]) -> list[list[str]]:
    facts = {"command": report["command"], "seed": report["seed"], **report["versions"]}
    run = tests[0]["run"] if tests else None
    if run and report["command"] == "search":
        facts |= {"first run": _with_ranks(run["command"], run["ranks"])}
    elif run:
        facts |= {"run": _with_ranks(run["command"], run["ranks"])}
        facts |= {"reference": run["reference"] and _with_ranks(run["reference"], run["reference_ranks"])}
    return [[name, str(value)] for name, value in facts.items() if value is not None]


def _with_ranks(command: str, ranks: int | None) -> str:
    return f"{command} ({ranks} {'rank' if ranks == 1 else 'ranks'})" if ranks else command


def _search(search: Json, tests: list[Json]) -> Json:
    """The settings as a list, since JavaScript would put names that are numbers first."""
    settings = [
        {"name": name, "values": list(map(str, values)), "is_for_both": option == "both"}
        for option in ("vary", "both")
        for name, values in search.get(option, {}).items()
    ]
    counts = {name: search.get(name, 0) for name in ("pairs", "covered_pairs")}
    # A combination whose reference fails is listed without having been started.
    counts["tried"] = sum(bool(test["run"]["ranks"]) for test in tests)
    return counts | {"settings": settings, "combinations": search.get("combinations", len(tests))}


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
    """None for a report from a release that did not count backward passes. Models are counted apart."""
    counted = [
        test["backward"] for test in tests if test.get("backward") and (test["calls"] or not test["models"])
    ]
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
    return [{"op": op, "judged": judged[op], "why": counted(reasons[op])} for op in sorted(reasons)]
