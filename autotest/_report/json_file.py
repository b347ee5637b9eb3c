"""The JSON report. Its format lasts across releases: fields may be added, and none changes."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from autotest import __version__
from autotest._findings import BY_NUMPY, CASE_KEYS, LAYOUT_KEYS, Finding, Tally, without_numpy
from autotest._report.terminal import SHAPES_ONLY, in_order

FORMAT = 1
_PARTS_OF_TORCH = ("dtensor", "torch")


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "kind": finding.kind,
        "op": finding.op,
        "ranks": finding.ranks,
        "known": finding.known,
        "message": "\n".join(filter(None, [finding.message, finding.context and f"in {finding.context}"])),
        "inputs": [
            {"shape": each.shape, "dtype": each.dtype, "sbp": each.sbp, "placement": each.placement}
            for each in finding.inputs
        ],
        "repro": finding.repro,
        "replay": finding.replay,
        "call": finding.call or None,
        "layout_class": finding.layout_class,
        "seen_in": finding.seen_in,
        "reproduces": finding.reproduces,
        "no_repro_because": finding.no_script or None,
        "reason": finding.reason or None,
        "backend": finding.backend or None,
        "picture": finding.picture,
    }


def _values_unchecked(tally: Tally) -> dict[str, int]:
    return {SHAPES_ONLY: tally.shapes_only} if tally.shapes_only else {}


class JsonReport:
    def __init__(
        self, path: Path | None, seed: int, size: int, target: str, *, about: dict[str, Any] | None = None
    ) -> None:
        """`about` has further top-level fields. Without a `path` the report is only kept in `data`."""
        self._path = path
        self._lines: list[str] = []  # the tests, encoded once
        versions = {name: version(name) for name in ("torch", "numpy")} | {"autotest": __version__}
        self.data: dict[str, Any] = {
            "format": FORMAT,
            "seed": seed,
            "world_size": size,
            "target": target,
            "versions": versions,
            **(about or {}),
            "tests": [],
        }
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
        self.write()

    def add(self, test: str, outcome: str, tally: Tally, *, skipped_because: str | None = None) -> None:
        """The file is whole after every test, so a run that is killed keeps its results."""
        entry = {
            "id": test,
            "outcome": outcome,
            "cases": {key: tally.cases[key] for key in CASE_KEYS},
            "layouts": {key: tally.layouts[key] for key in LAYOUT_KEYS},
            "findings": [_finding(each) for each in in_order(tally.findings)],
            "unchecked_because": dict(tally.reasons.most_common(5)) | _values_unchecked(tally),
            "skipped_because": skipped_because,
            "shapes_only": tally.shapes_only,
            "calls": tally.calls,
            "models": tally.models,
            "compiled": dict(tally.compiled),
            "not_compiled_because": dict(tally.not_compiled.most_common(5)),
            "reference": tally.reference,
            "with_numpy": {op: row[BY_NUMPY] for op, row in tally.references.items() if BY_NUMPY in row},
            "without_numpy": without_numpy(tally.references),
        }
        if tally.target and tally.target not in _PARTS_OF_TORCH:
            self.data["versions"][tally.target] = tally.version
        self.data["tests"].append(entry)
        self._lines.append(json.dumps(entry))
        self.write()

    def write(self) -> None:
        """Also to be called after changing a top-level field of `data`."""
        if self._path is None:
            return
        head = json.dumps({name: value for name, value in self.data.items() if name != "tests"})
        scratch = self._path.with_name(f".{self._path.name}.part")
        tests = ",\n".join(self._lines)
        scratch.write_text(f'{head[:-1]}, "tests": [\n{tests}\n]}}\n', encoding="ascii")
        scratch.replace(self._path)
