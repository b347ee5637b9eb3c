"""The JSON report. Its format lasts across releases: fields may be added, and none changes."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from autotest import __version__
from autotest.findings import CASE_KEYS, LAYOUT_KEYS, Finding, Tally
from autotest.report.terminal import in_order

FORMAT = 1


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
    }


class JsonReport:
    def __init__(self, path: Path, seed: int, size: int, target: str) -> None:
        self._path = path
        self._tests: list[str] = []
        versions = {name: version(name) for name in ("torch", "numpy")} | {"autotest": __version__}
        self._head = {
            "format": FORMAT,
            "seed": seed,
            "world_size": size,
            "target": target,
            "versions": versions,
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    def add(self, test: str, outcome: str, tally: Tally) -> None:
        """The file is whole after every test, so a run that is killed keeps its results."""
        entry = {
            "id": test,
            "outcome": outcome,
            "cases": {key: tally.cases[key] for key in CASE_KEYS},
            "layouts": {key: tally.layouts[key] for key in LAYOUT_KEYS},
            "findings": [_finding(each) for each in in_order(tally.findings)],
            "unchecked_because": dict(tally.reasons.most_common(5)),
        }
        self._tests.append(json.dumps(entry))
        self._write()

    def _write(self) -> None:
        scratch = self._path.with_name(f".{self._path.name}.part")
        tests = ",\n".join(self._tests)
        scratch.write_text(f'{json.dumps(self._head)[:-1]}, "tests": [\n{tests}\n]}}\n', encoding="ascii")
        scratch.replace(self._path)
