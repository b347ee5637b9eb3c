"""What a run and a decorator ask of the engine."""

import math
from dataclasses import dataclass, field
from typing import Any

from autotest._adapters import find_target
from autotest._engine.compile.backends import Backend, find_backend

INTERNAL = "internal"


@dataclass(frozen=True)
class Settings:
    """The same for all tests of a run."""

    seed: int = 0
    cases: int | None = None
    target: str = "dtensor"
    timeout: float = 60
    one_machine: bool = True
    silent_calls: int = 300  # of the body, to shrink one silent finding
    loud_calls: int = 300
    exploring: bool = False  # no person wrote the calls, so one that crashes the reference is just rejected
    graph: str | None = None  # "off", or the run's backend
    graph_cases: int = 3  # how many cases of one decorated function are compiled


@dataclass(frozen=True)
class Options:
    """A decorator's arguments."""

    n: int = 50
    auto_backward: bool | str = "auto"
    rtol: float | None = None
    atol: float | None = None
    pcc: float | None = None
    check_dtype: bool = True
    check_graph: bool | Backend | None = None  # None: only if the run names a backend
    check_errors: bool = False
    include_complex: bool = False
    target: str | None = None
    reference: str = "torch"
    min_ranks: int = 1
    # For dialects, and no arguments of `@autotest`:
    check_values: bool = field(default=True, metadata={INTERNAL: True})
    floor: tuple[float, float] | None = field(default=None, metadata={INTERNAL: True})  # see `Strictness`

    def __post_init__(self) -> None:
        for name in ("n", "min_ranks"):
            self._require(
                name, type(getattr(self, name)) is int and getattr(self, name) > 0, "a positive integer"
            )
        for name in ("check_dtype", "check_errors", "include_complex"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        for name in ("rtol", "atol"):
            self._require(name, _is_tolerance(getattr(self, name)), "None or a finite number, 0 or more")
        backward = self.auto_backward
        self._require(
            "auto_backward", isinstance(backward, bool) or backward == "auto", "True, False or 'auto'"
        )
        self._require("reference", self.reference in ("torch", "numpy"), "'torch' or 'numpy'")
        is_threshold = self.pcc is None or (_is_tolerance(self.pcc) and 0 < self.pcc <= 1)
        self._require("pcc", is_threshold, "None or a number above 0 and at most 1, such as 0.999")
        graph = self.check_graph
        is_backend = isinstance(graph, bool | str | None) or callable(graph)
        self._require("check_graph", is_backend, "True, False, a backend's name or a callable backend")
        if isinstance(graph, str):
            find_backend(graph)
        if self.target is not None:
            find_target(self.target)

    def _require(self, name: str, holds: bool, what: str) -> None:
        if not holds:
            raise ValueError(f"@autotest: {name} must be {what}, got {name}={getattr(self, name)!r}")


def _is_tolerance(given: Any) -> bool:
    return given is None or (
        isinstance(given, int | float) and not isinstance(given, bool) and 0 <= given < math.inf
    )
