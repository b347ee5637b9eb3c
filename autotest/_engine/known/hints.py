"""Point out the entries of a known-findings file that did not match, and those that never can."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from autotest._catalog.names import reported_name
from autotest._core.findings import BODY, SILENT_KINDS, Tally
from autotest._engine.known.entries import OUTSIDE_CASES, Entry


def stale_lines(path: Path, entries: Sequence[Entry], tallies: Mapping[str, Tally]) -> list[str]:
    """Entries that matched nothing, although their op ran in a layout that they cover."""
    lines = []
    for entry in (entry for entry in entries if not entry.intermittent):
        relevant = [
            tally
            for test, tally in tallies.items()
            if entry.is_for(test) and entry.applies(tally.target, tally.version)
        ]
        relevant = [tally for tally in relevant if not entry.backend or tally.compiled[entry.backend]]
        ran = any(entry.covers(layout) for tally in relevant for layout in tally.ran.get(entry.op, []))
        if ran and not any(entry.number in tally.matched for tally in relevant):
            lines.append(f"  entry {entry.number} ({entry.op}, {entry.kind or entry.cause})")
    head = f"{path}: these did not reproduce, although their ops ran in their layouts:"
    return [head, *lines] if lines else []


def hint_lines(path: Path, entries: Sequence[Entry], tallies: Mapping[str, Tally]) -> list[str]:
    """A line for each flaw of an entry that matched nothing.

    A name such as `add` may be that of the user's own function, so it gets a hint only if no such op ran.
    """
    matched = {number for tally in tallies.values() for number in tally.matched}
    failing = {finding.op for tally in tallies.values() for finding in tally.findings if not finding.known}
    ran = {
        op for tally in tallies.values() for op in (*tally.calls, *(finding.op for finding in tally.findings))
    }
    return [
        f"{path}: entry {entry.number} ({entry.subject}) {flaw}"
        for entry in entries
        if entry.number not in matched
        for flaw in (
            *(() if entry.op in (*ran, "") else _flaws_of_op(entry.op, failing)),
            *_other_flaws(entry),
        )
    ]


def _flaws_of_op(op: str, failing: set[str]) -> Iterator[str]:
    name = reported_name(op)
    if op in OUTSIDE_CASES:
        yield "can never match: a hang or a crash outside any case always fails its test"
    elif any(sign in op for sign in "*?["):
        yield "can never match: op is compared exactly, and takes no pattern"
    elif name and name != op and op.startswith("torch."):
        yield f"can never match: findings name this op '{name}'"
    elif name and name != op:
        yield f"can never match torch's op, which findings name in full; did you mean '{name}'?"
    elif "<locals>." in op:
        yield f"can never match: findings name this function '{op.rpartition('<locals>.')[2]}'"
    elif op.startswith("torch.ops.aten.") and not name:
        yield f"can never match with torch {torch.__version__}, which has no such op"
    elif not name and op != BODY:
        short = [name for name in sorted(failing) if name.rpartition(".")[2] == op.rpartition(".")[2]]
        for near in (short or difflib.get_close_matches(op, sorted(failing), 1, 0.8))[:1]:
            yield f"names no op that ran; did you mean '{near}'?"


def _other_flaws(entry: Entry) -> Iterator[str]:
    for keys in entry.layouts:
        text, named = "+".join(sorted(keys, key=lambda key: (key == "*", key))), keys - {"*"}
        if "none" in named and len(named) > 1:
            yield f"can never match in layout '{text}': 'none' is for a finding without inputs, and so alone"
        elif entry.op == BODY and named - {"none"}:
            yield f"can never match in layout '{text}': the test's body has no inputs; write 'none'"
        elif entry.target == "torch" and named - {"none", "broadcast"}:
            yield f"can never match in layout '{text}': on the target torch, every tensor is 'broadcast'"
    if entry.kind in SILENT_KINDS and entry.op == BODY:
        yield f"can never match: a {entry.kind} finding is always in an op, never in the test's body"
    if entry.error and entry.kind not in ("error", "desync", ""):
        yield f"can never match: a {entry.kind} finding has no exception for the key 'error' to match"
    if any(specifier.operator in ("==", "===") and "+" in specifier.version for specifier in entry.versions):
        yield "can never match: a target's version is taken without the part after '+'"
    elif not _is_satisfiable(entry.versions):
        yield f"can never match: no version is {entry.versions}"


def _is_satisfiable(versions: SpecifierSet) -> bool:
    """If a range holds any version, it holds one at a bound, or just above one, or the lowest of all."""
    candidates = ["0"]
    for specifier in versions:
        try:
            bound = Version(specifier.version.removesuffix(".*"))
        except InvalidVersion:  # `===` takes any text
            return True
        candidates += [str(bound), f"{bound.base_version}.0.0.1", f"{bound.base_version}.1"]
        candidates += [f"{bound.base_version}.dev0", f"{bound.base_version}.post999", f"{bound.major + 1}"]
        if bound.is_prerelease:
            return True
    return any(versions.contains(candidate, prereleases=True) for candidate in candidates)
