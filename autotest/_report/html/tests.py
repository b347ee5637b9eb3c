"""The page's tests: why each fell short, its tables of layers, and its cells in a matrix of tests."""

import itertools
import re
from collections import Counter

from autotest._report.html.findings import is_of_op, result_of
from autotest._report.stored.reading import Json, classes_of
from autotest._report.text.layers import coverage_text

_MODEL_TEST = re.compile(r"(?P<type>[^\[]+)\[(?P<plan>[^,\]]*)(?P<generates>,generate(?=[,\]]))?")
_RESULTS = {"passed": "right", "skipped": "unsupported", "xfailed": "known"}  # by outcome


def counted(reasons: dict[str, int]) -> list[str]:
    return [f"{count} \N{MULTIPLICATION SIGN} {why}" for why, count in reasons.items()]


def entry_of(test: Json, command: object) -> Json:
    run = test["run"] or {}
    of_ops = [finding for finding in test["findings"] if is_of_op(finding, test)]
    if command == "search":
        result, cells = _RESULTS.get(test["outcome"], "failed"), _pairs(run.get("settings") or {})
        if test["outcome"] == "skipped" and not run.get("refused"):
            result = "unjudged"
    else:
        result, cells = _worst_result(test), _model_cells(test, command)
    return {
        "id": test["id"],
        "outcome": test["outcome"],
        "result": result,
        "cells": cells,
        "ops": sorted({*(test["calls"] or ()), *(finding["op"] for finding in of_ops)}),
        "layouts": _results_by_layout(test, of_ops),
        "backward": test.get("backward") or {},
        "without_gradient": bool(test.get("without_gradient")),
        "cases": test["cases"],
        "compiled": ", ".join(f"{count} with {name}" for name, count in test["compiled"].items()),
        "findings": len(test["findings"]),
        "why": _reasons(test),
        "models": [_model(model) for model in test["models"]],
        "settings": run.get("settings") or {},
        "undecided": run.get("undecided", []),
        "forced": run.get("forced", []),
    }


def _worst_result(test: Json) -> str:
    results = {result_of(finding) for finding in test["findings"]}
    by_outcome = _RESULTS.get(test["outcome"], "failed")
    return next((result for result in ("silent", "loud") if result in results), by_outcome)


def _pairs(settings: dict[str, str]) -> list[tuple[str, str]]:
    values = [f"{name}={value}" for name, value in settings.items()]
    return list(itertools.product(values, values))


def _model_cells(test: Json, command: object) -> list[tuple[str, str]]:
    """The architecture by plan and task; or, for a user's own test, the model's class by mesh."""
    if command == "models" and (match := _MODEL_TEST.match(test["id"])):
        return [(match["type"], f"{match['plan']} {'generate' if match['generates'] else 'train'}")]
    cells = [(model["model"], _mesh_text(model)) for model in test["models"]]
    if not cells and test["findings"]:  # it ended before it had left a table
        return [(test["id"], "unknown")]
    return list(dict.fromkeys(cells))


def _mesh_text(model: Json) -> str:
    return ", ".join(f"{axis}={size}" for axis, size in model["mesh"].items())


def _results_by_layout(test: Json, findings: list[Json]) -> dict[str, list[str]]:
    results: dict[str, set[str]] = {}
    for row in (*(test["calls"] or {}).values(), *test["backward_calls"].values()):
        for layout, cell in row.items():
            results.setdefault(layout, set()).update(cell)
    for finding in findings:
        for layout in classes_of(finding):
            results.setdefault(layout, set()).add(result_of(finding))
    return {layout: sorted(own) for layout, own in results.items()}


def _reasons(test: Json) -> list[str]:
    """Each reason once, although the one for the outcome often quotes others."""
    reasons = list(filter(None, (test.get(f"{how}_because") for how in ("skipped", "failed", "stopped"))))
    if len(reasons) > 1 and reasons[-1] in reasons[0]:
        reasons.pop()
    for label, field in (
        ("", "unchecked_because"),
        ("not compiled: ", "not_compiled_because"),
        ("no gradient: ", "backward_unchecked_because"),
        ("not compared: ", "left_out"),
    ):
        told = "\n".join(reasons)
        reasons += [
            label + text for text in counted({why: n for why, n in test[field].items() if why not in told})
        ]
    told = "\n".join(reasons)
    never = {f"{op} was never compared": why for op, why in test["never_compared"].items()}
    return reasons + [f"{what}: {why}" for what, why in never.items() if what not in told]


def _model(model: Json) -> Json:
    statuses = Counter(row["status"] for row in model["layers"])
    statuses["right"] += model.get("right_rows_left_out", 0)
    has_gradient_row = any(
        row["what"] == "gradient" and row["status"] != "not compared" for row in model["layers"]
    )
    return {
        "title": f"{model['model']} on {_mesh_text(model)}",
        "layers": model["layers"],
        "left_out": model.get("right_rows_left_out", 0),
        "statuses": +statuses,
        "coverage": coverage_text(model),
        "has_gradients": bool(model.get("compared_elements") or has_gradient_row),
    }
