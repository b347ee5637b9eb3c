"""The exit status of `benchmarks/discovery.py`, for given medians."""

import importlib
import math
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("aimed", "uniform", "status"),
    [
        (3, 3.5, 0),
        (1, 1, 0),
        (20, math.inf, 0),
        (4, 1, 1),
        (6, 4.5, 1),
        (3, 3, 1),
        (20.5, 50, 1),
        (math.inf, math.inf, 1),
    ],
)
def test_a_missed_goal_is_named_and_fails(monkeypatch, capsys, aimed, uniform, status):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    discovery = importlib.import_module("discovery")
    medians = {"aimed": {"easy": 1, "hard": aimed}, "uniform": {"easy": 9, "hard": uniform}}
    monkeypatch.setattr(discovery, "medians", lambda target, drawing, options: medians[drawing])
    assert discovery.main() == status
    assert ("Goal missed: hard" in capsys.readouterr().err) == bool(status)
