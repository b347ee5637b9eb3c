"""The JSON report's file, and its fields about the whole run. Those of a test are in `_core/findings.py`."""

import json
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from autotest import __version__
from autotest._core.disk import write_whole
from autotest._core.findings import Conclusion, Tally
from autotest._report.stored.outputs import Outputs

FORMAT = 1
_PARTS_OF_TORCH = ("dtensor", "torch")


class JsonReport:
    """The report of one run, which is written again whenever a test is added."""

    def __init__(
        self,
        path: Path | None,
        seed: int,
        size: int,
        target: str,
        *,
        about: dict[str, Any] | None = None,
        outputs: Outputs | None = None,
    ) -> None:
        """`about` has further top-level fields. Without a `path` the report is only kept in `data`.

        A wrong path raises `OSError` here. A full disk, and any later failure, is left with `outputs`.
        """
        self._path, self._outputs = path, outputs or Outputs()
        self._lines: list[str] = []  # the tests, encoded once
        self._asked_for, self._targets = target, set[str]()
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
        self.write(is_first=True)

    def add(self, test: str, conclusion: Conclusion, tally: Tally) -> None:
        """The file is whole after every test, so a run that is killed keeps its results."""
        entry = {"id": test, **conclusion.in_report(), **tally.in_report()}
        if tally.target and tally.target not in _PARTS_OF_TORCH:
            self.data["versions"][tally.target] = tally.version
        if tally.devices:
            self.data["devices"] = tally.devices
        self._targets |= {tally.target} - {""}
        # Models run on torch, whichever target was asked for.
        self.data["target"] = "dtensor" if self._targets == {"dtensor"} else self._asked_for
        self.data["tests"].append(entry)
        self._lines.append(json.dumps(entry))
        self.write()

    def sort(self, places: Mapping[str, int]) -> None:
        """Put the tests in the order of their places, by their ids."""
        pairs = sorted(
            zip(self.data["tests"], self._lines, strict=True), key=lambda each: places[each[0]["id"]]
        )
        self.data["tests"], self._lines = [test for test, _ in pairs], [line for _, line in pairs]

    def write_to(self, path: Path, outputs: Outputs) -> None:
        """For a report that was put together in memory."""
        self._path, self._outputs = path, outputs
        self.write()

    def write(self, is_first: bool = False) -> None:
        """Write the file again. Call this also after changing a top-level field of `data`."""
        if self._path is None:
            return
        head = json.dumps({name: value for name, value in self.data.items() if name != "tests"})
        tests = ",\n".join(self._lines)
        with self._outputs.writing(self._path, replaces_report=True, is_first=is_first):
            write_whole(self._path, f'{head[:-1]}, "tests": [\n{tests}\n]}}\n')
