"""What a run found, as plain data that survives a trip through JSON.

The `in_report` methods give the JSON report's fields. Those last across releases: add some, and change none.
"""

import hashlib
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

SILENT_KINDS = ("value", "shape", "dtype", "replica", "gradient", "random", "accepted", "optimizer", "data")
KINDS = (*SILENT_KINDS, "error", "desync", "hang", "crash")
STRIPED = "striped"
LAYOUT_KEYS = ("even", "uneven", "empty", STRIPED, "partial", "broadcast")
CASE_KEYS = ("checked", "rejected", "unsupported")
# What can become of the backward pass of a checked case whose inputs need gradients.
BACKWARD_KEYS = ("checked", "unsupported", "failed", "not_compared")
# What can become of a call. "with_gradient" counts the right ones whose backward pass was compared too.
CALL_KEYS = ("right", "with_gradient", "unsupported", "loud", "silent")

CallCounts = dict[str, dict[str, dict[str, int]]]  # by op, layout class and one of `CALL_KEYS`; no zeros
# Where NumPy is the reference: calls by op, under `BY_NUMPY` or else under why torch stood in.
References = dict[str, dict[str, int]]
BY_NUMPY = "numpy"
TRANSFORMERS = "transformers"  # the target of `autotest models`, whose version its findings go by
PLANS = ("tp", "ep", "fsdp")  # that `autotest models` knows
TASKS = TRAIN, GENERATE = "train", "generate"  # likewise
BODY = "test body"  # the op of a finding that no step is to blame for
SCRIPT = "script"  # that of a finding in a user's script that names no weight; the report has null
NO_GRADIENT = "no gradient was compared"
UNJUDGED = "the gradient cannot be judged"
SHAPES_ONLY = "only shapes were compared, not values"


@dataclass
class Input:
    """One tensor argument of a failing call."""

    shape: list[int]
    dtype: str
    sbp: list[str]
    placement: list[Any]
    classes: list[str]

    def in_report(self) -> dict[str, Any]:
        return {"shape": self.shape, "dtype": self.dtype, "sbp": self.sbp, "placement": self.placement}


@dataclass(frozen=True)
class Cause:
    """Where a fault lies. Findings with one `id` need the same fix, and the `id` is the same in every run."""

    id: str
    summary: str  # what is wrong, in a sentence
    op: str | None = None  # the aten op
    strategy: str | None = None  # the layouts that the op ran in, or the style that a plan gives a module
    source: str | None = None  # the file and line

    @staticmethod
    def id_of(*parts: str) -> str:
        return hashlib.sha256("\n".join(parts).encode(errors="replace")).hexdigest()[:8]


@dataclass
class Finding:
    """One way in which the target went wrong: the op, the ranks, the inputs, and how to see it again."""

    kind: str
    op: str
    ranks: list[int]
    message: str
    inputs: list[Input] = field(default_factory=list)
    error_type: str = ""  # of the exception; it tells two errors of one op apart
    step: int | None = None
    call: str = ""  # the failing call, as in a script
    context: str = ""  # for a helper: its name and arguments
    seen_in: list[str] = field(default_factory=list)  # every layout class that showed it
    known: bool = False
    reason: str = ""  # why it is known
    reproduces: bool | None = None  # None: not tried
    earlier_cases: int = 0  # how many other cases must run first
    replay: str | None = None
    script: str | None = None
    no_script: str = ""  # why there is no script
    repro: str | None = None
    backend: str = ""  # for a finding of a compiled run
    picture: dict[str, Any] | None = None  # of the wrong tensor; see `_oracle/evidence/picture.py`
    in_backward: bool = False
    of_model: bool = False  # from `check_model`
    has_own_target: bool = False  # the op's name is the reference's, and the target ran other code
    cause: Cause | None = None
    script_ranks: int | None = None  # that its script needs
    input_names: list[str] = field(default_factory=list)  # as in `call`
    optimizer_step: int | None = None  # of a user's script, counted from 1
    factor: float | None = None  # if the wrong tensor is that multiple of the right one
    settings: dict[str, str] | None = None  # from `search`: the fewest that still show it
    command: str | None = None  # from `search`: the `autotest compare` that shows it alone

    @property
    def layout_class(self) -> str:
        return layout_class({key for tensor in self.inputs for key in tensor.classes})

    @property
    def dtypes(self) -> set[str]:
        return {tensor.dtype for tensor in self.inputs}

    @property
    def identity(self) -> tuple[str, str, str, str]:
        """What shrinking must keep."""
        return self.kind, self.op, self.error_type, self.backend

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Finding":
        inputs, cause = [Input(**tensor) for tensor in data.get("inputs", [])], data.get("cause")
        return cls(**{**data, "inputs": inputs, "cause": Cause(**cause) if cause else None})

    def in_report(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "op": None if self.op == SCRIPT else self.op,
            "ranks": self.ranks,
            "known": self.known,
            "message": "\n".join(filter(None, [self.message, self.context and f"in {self.context}"])),
            "inputs": [given.in_report() for given in self.inputs],
            "input_names": self.input_names,
            "repro": self.repro,
            "repro_ranks": self.script_ranks if self.repro else None,
            "replay": self.replay,
            "call": self.call or None,
            "layout_class": self.layout_class,
            "seen_in": self.seen_in,
            "reproduces": self.reproduces,
            "no_repro_because": self.no_script or None,
            "reason": self.reason or None,
            "backend": self.backend or None,
            "picture": self.picture,
            "in_backward": self.in_backward,
            "of_model": self.of_model,
            "cause": self.cause and vars(self.cause),
            "step": self.optimizer_step,
            "factor": self.factor,
            "settings": self.settings,
            "command": self.command,
        }


def in_order(findings: Sequence[Finding]) -> list[Finding]:
    """New before known, and silent before loud."""
    return sorted(findings, key=lambda finding: (finding.known, finding.kind not in SILENT_KINDS))


def present_name(op: str) -> str:
    """Some of torch's functions pass a call on to a builtin of their name, which stored files may have."""
    return op.replace("_VariableFunctionsClass.", "torch.", op.startswith("_VariableFunctionsClass."))


def layout_class(keys: set[str]) -> str:
    return "+".join(key for key in LAYOUT_KEYS if key in keys) or "none"


def is_split_class(layout: str) -> bool:
    return not set(layout.split("+")) <= {"partial", "broadcast", "none"}


def count_call(counts: CallCounts, op: str, layout: str, result: str, times: int = 1) -> None:
    cell = counts.setdefault(op, {}).setdefault(layout, {})
    cell[result] = cell.get(result, 0) + times


def add_calls(counts: CallCounts, more: CallCounts, results: Collection[str] = CALL_KEYS) -> None:
    for op, row in more.items():
        for layout, cell in row.items():
            for result, times in cell.items():
                if result in results:
                    count_call(counts, op, layout, result, times)


def add_references(counts: References, more: References) -> None:
    for op, row in more.items():
        counts[op] = dict(Counter(counts.get(op, {})) + Counter(row))


def without_numpy(counts: References) -> References:
    """The ops for which torch stood in, with the reasons."""
    rows = {op: {why: times for why, times in row.items() if why != BY_NUMPY} for op, row in counts.items()}
    return {op: row for op, row in sorted(rows.items()) if row}


@dataclass
class Gradients:
    """What became of the backward passes of one decorated function, or of one of its cases."""

    auto_backward: bool | str = "auto"
    cases: dict[str, int] = field(default_factory=dict)  # by one of `BACKWARD_KEYS`
    reasons: dict[str, int] = field(default_factory=dict)  # why cases compared no gradient

    @property
    def is_lacking(self) -> bool:
        """Whether gradients were due, and none was compared."""
        due = self.auto_backward is True or bool(self.auto_backward and self.cases)
        return due and not self.cases.get("checked")

    def add(self, more: "Gradients") -> None:
        for own, others in ((self.cases, more.cases), (self.reasons, more.reasons)):
            for key, times in others.items():
                own[key] = own.get(key, 0) + times


@dataclass(kw_only=True)
class Comparisons:
    """What was compared, and what came of it: in one case (`Outcome`), or in all of a test's (`Tally`)."""

    findings: list[Finding] = field(default_factory=list)
    layouts: Counter[str] = field(default_factory=Counter)
    calls: CallCounts = field(default_factory=dict)
    backward_calls: CallCounts = field(default_factory=dict)  # of calls whose forward was right
    gradients: dict[str, Gradients] = field(default_factory=dict)  # by decorated function
    caught: dict[str, str] = field(default_factory=dict)  # by op, a reference's error that the body caught
    references: References = field(default_factory=dict)
    models: list[dict[str, Any]] = field(default_factory=list)  # the tables of `check_model`

    @classmethod
    def _fields_from_json(cls, data: dict[str, Any]) -> dict[str, Any]:
        """`data` with the counters, findings and gradients as objects again."""
        counters = {
            own.name: Counter(data[own.name]) for own in fields(cls) if own.default_factory is Counter
        }
        findings = [Finding.from_json(finding) for finding in data["findings"]]
        gradients = {function: Gradients(**own) for function, own in data["gradients"].items()}
        return {**data, **counters, "findings": findings, "gradients": gradients}


@dataclass
class Tally(Comparisons):
    """Everything that the cases of one test showed."""

    cases: Counter[str] = field(default_factory=Counter)
    reasons: Counter[str] = field(default_factory=Counter)  # why cases were not checked
    # One finding stands for many cases. These are the distinct ones among them, for `add_known`.
    sightings: dict[str, Finding] = field(default_factory=dict)
    left_out: Counter[str] = field(default_factory=Counter)  # parts of calls that cases could not compare
    stopped: str = ""  # why the test ended before it had run all its cases
    is_unfinished: bool = False  # it lacks cases, for another cause than a finding; `stopped` says which
    missed: str = ""  # why the checked cases do not cover what the command was asked to try
    internal_error: str = ""  # the traceback, if a bug in autotest itself has ended a command's test
    unwritten: list[str] = field(default_factory=list)  # each file that could not be written, with the cause
    shapes_only: int = 0  # checked cases in which no values were compared
    split_cases: int | None = 0  # checked cases with a distributed input; None if the target has no shards
    declined_split_cases: int = 0  # unsupported cases with one
    devices: dict[str, Any] = field(default_factory=dict)  # as in the report
    matched: list[int] = field(default_factory=list)  # entries of the known-findings file
    target: str = ""
    version: str = "0"
    compiled: Counter[str] = field(default_factory=Counter)  # cases, by each backend that was asked for
    not_compiled: Counter[str] = field(default_factory=Counter)  # why cases were not
    # The decorated functions that had a backend and compiled no case, and whether each has `check_graph`.
    never_compiled: dict[str, bool] = field(default_factory=dict)
    reference: str = "torch"
    strategies: dict[str, int] = field(
        default_factory=dict
    )  # cases, by the inputs of each that a rule offered
    run: dict[str, Any] | None = None  # of a user's script, as in the report

    @property
    def ran(self) -> dict[str, list[str]]:
        """For each op, the layout classes that it ran in."""
        return {op: list(row) for op, row in self.calls.items()}

    @property
    def backward(self) -> Gradients:
        """The backward passes of all the test's decorated functions together."""
        total = Gradients()
        for gradients in self.gradients.values():
            total.add(gradients)
        return total

    @property
    def without_gradient(self) -> dict[str, Gradients]:
        """The decorated functions that should have compared a gradient, and never did."""
        return {name: gradients for name, gradients in self.gradients.items() if gradients.is_lacking}

    @property
    def never_compared(self) -> dict[str, str]:
        """The ops that the reference rejected each time, with an error that the body caught."""
        return {op: error for op, error in self.caught.items() if op not in self.calls}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Tally":
        sightings = {key: Finding.from_json(finding) for key, finding in data["sightings"].items()}
        return cls(**{**cls._fields_from_json(data), "sightings": sightings})

    def in_report(self) -> dict[str, Any]:
        values_unchecked = {SHAPES_ONLY: self.shapes_only} if self.shapes_only else {}
        backward = self.backward
        return {
            "cases": {key: self.cases[key] for key in CASE_KEYS},
            "layouts": {key: self.layouts[key] for key in LAYOUT_KEYS},
            "findings": [finding.in_report() for finding in in_order(self.findings)],
            "unchecked_because": dict(self.reasons.most_common(5)) | values_unchecked,
            "shapes_only": self.shapes_only,
            "split_cases": self.split_cases,
            "calls": self.calls,
            "backward": {key: backward.cases.get(key, 0) for key in BACKWARD_KEYS},
            "backward_unchecked_because": dict(Counter(backward.reasons).most_common(5)),
            "backward_calls": self.backward_calls,
            "without_gradient": list(self.without_gradient),
            "stopped_because": self.internal_error or self.stopped or None,
            "never_compared": self.never_compared,
            "left_out": dict(self.left_out),
            "models": self.models,
            "compiled": dict(self.compiled),
            "not_compiled_because": dict(self.not_compiled.most_common(5)),
            "reference": self.reference,
            "with_numpy": {op: row[BY_NUMPY] for op, row in self.references.items() if BY_NUMPY in row},
            "without_numpy": without_numpy(self.references),
            "strategies": self.strategies,
            "run": self.run,
        }


@dataclass(frozen=True)
class Conclusion:
    """A test's outcome. `why` is empty for a pass, and for a failure that its findings explain."""

    outcome: str  # passed, failed, xfailed or skipped
    why: str = ""
    compared: bool = True  # the test says something about the target, even if it was skipped

    def in_report(self) -> dict[str, Any]:
        return {
            "outcome": self.outcome,
            "compared": self.compared,
            "skipped_because": self.why if self.outcome == "skipped" else None,
            "failed_because": self.why if self.outcome == "failed" and self.why else None,
        }


def name_ranks(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"
