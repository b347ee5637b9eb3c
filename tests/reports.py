"""Small JSON reports, made without running anything."""

from pathlib import Path

RELEASED = (
    Path(__file__).parent / "fixtures" / "report-0.1.0.json"
)  # a real one, with its paths made relative


def finding(op="torch.add", kind="value", layout="even", seen_in=None, **fields):
    tensor = {"shape": [3], "dtype": "float32", "sbp": ["S(0)"], "placement": [0, 1]}
    basics = {"kind": kind, "op": op, "ranks": [0], "known": False, "message": "wrong", "inputs": [tensor]}
    return basics | {"layout_class": layout, "seen_in": seen_in or [layout], **fields}


def entry(name="add", *findings, op="torch.add", outcome=None, **cells):
    """Each further keyword is a layout class of `op`, with its counts."""
    return {
        "id": name,
        "outcome": outcome or ("failed" if findings else "passed"),
        "cases": {"checked": 5, "rejected": 0, "unsupported": 0},
        "findings": list(findings),
        "calls": {op: cells} if cells else {},
    }


def report(*tests, **fields):
    head = {"format": 1, "seed": 0, "world_size": 2, "target": "dtensor", "versions": {"torch": "2.13.0"}}
    return head | {"tests": list(tests), **fields}
