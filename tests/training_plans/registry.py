"""The plans by name, with what each should give."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

PLANS = {}
_DTYPES = ("float32", "bfloat16")


@dataclass
class Plan:
    run: Callable
    sort: str  # right, fault or mistake
    ranks: int
    kind: str = ""
    op: str = ""  # in these two, "|" separates alternatives
    words: str = ""

    def flaw(self, test, output):
        """What is wrong with this plan's test in a report, if anything. `output` is the terminal's."""
        findings = [(each["kind"], each["op"], each["message"]) for each in test["findings"]]
        if self.sort == "right":
            rows = [row for model in test["models"] for row in model["layers"]]
            is_as_due = any(self.words in row["layout"] + row["note"] for row in rows) and all(
                model["compared_elements"] for model in test["models"] if model["trainable_elements"]
            )
        elif self.sort == "fault":
            is_as_due = [
                kind in self.kind.split("|") and op in self.op.split("|") and self.words in message
                for kind, op, message in findings
            ] == [True]
        else:
            is_as_due = not findings and self.words in output
        if is_as_due and test["outcome"] == ("passed" if self.sort == "right" else "failed"):
            return None
        return f"{test['id']} {test['outcome']} with {findings}, unlike {self}"


def runs(ranks, seeds=0):
    """The name, dtype and seed of each run. Without `seeds`, each plan runs once, in one of the dtypes."""
    return [
        (name, dtype, seed)
        for name, plan in PLANS.items()
        if plan.ranks == ranks
        for dtype in (
            _DTYPES if seeds and plan.sort != "mistake" else [_DTYPES[zlib.crc32(name.encode()) % 2]]
        )
        for seed in range(seeds if seeds and plan.sort == "right" else 1)
    ]


def _entering(sort, ranks, name="", **expected):
    def register(function):
        PLANS[name or function.__name__] = Plan(function, sort, ranks, **expected)
        return function

    return register


def right(ranks=2, words="", name=""):
    """`words` must be in the layout or the note of some row."""
    return _entering("right", ranks, name, words=words)


def fault(kind, op, words="", ranks=2, name=""):
    return _entering("fault", ranks, name, kind=kind, op=op, words=words)


def mistake(words):
    return _entering("mistake", 2, words=words)
