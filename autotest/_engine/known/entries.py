"""The known-findings file: findings that are expected, and why."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version as installed
from pathlib import Path
from typing import Any

import tomlkit
import torch
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from tomlkit.exceptions import TOMLKitError

from autotest._adapters import registered_target
from autotest._catalog.names import reported_name, torch_op_names
from autotest._core.disk import write_whole
from autotest._core.findings import KINDS, LAYOUT_KEYS, STRIPED, TRANSFORMERS, Finding, Tally, present_name
from autotest._core.hints import hint
from autotest._engine.error_signature import error_signature, without_numbers
from autotest._program.replay import dtype_name
from autotest._program.steps import TO_GLOBAL

FORMAT = 1
_REQUIRED = ("op", "kind", "layout", "reason")
_OPTIONAL = ("target", "versions", "message", "backend", "test", "error", "dtype", "cause", "intermittent")
_LISTS = ("layout", "dtype")
_DTYPES = sorted({dtype_name(value) for value in vars(torch).values() if isinstance(value, torch.dtype)})
OUTSIDE_CASES = ("test setup", "test call", "test teardown", "test done")  # ops of findings that always fail


class KnownFileError(ValueError):
    """A mistake in the known-findings file. Its message names the entry and the cause."""


@dataclass(frozen=True)
class Entry:
    """One `[[finding]]` of the file, which matches the findings that have all its keys."""

    number: int  # counting from 1, in the file's order
    op: str  # this and `kind` may be empty if there is a `cause`
    kind: str
    layouts: tuple[frozenset[str], ...]  # with "*": these keys and any others
    reason: str
    target: str | None
    versions: SpecifierSet
    message: str
    backend: str = ""  # a bug of eager mode must not hide one of a compiler, nor the other way round
    test: str = ""
    error: str = ""  # see `error_signature`
    dtypes: frozenset[str] = frozenset()
    cause: str = ""  # its id
    intermittent: bool = False  # only some seeds or numbers of ranks show it

    @property
    def subject(self) -> str:
        return self.op or f"cause {self.cause}"

    def is_for(self, test: str) -> bool:
        """`test` is an id as in the report. Without parameters, the entry's id stands for all of them."""
        return self.test in ("", test, test.partition("[")[0])

    def applies(self, target: str, version: str) -> bool:
        return self.target in (None, target) and self.versions.contains(version, prereleases=True)

    def covers(self, layout_class: str) -> bool:
        """A class that does not name stripes stands for splits with and without them."""
        keys = set(layout_class.split("+"))
        return any(
            keys >= pattern - {"*"} if "*" in pattern else pattern in (keys, keys - {STRIPED})
            for pattern in self.layouts
        )

    def matches(self, finding: Finding, layout_class: str | None = None) -> bool:
        return (
            self.op in ("", finding.op)
            and self.kind in ("", finding.kind)
            and self.backend == finding.backend
            and self.cause in ("", finding.cause and finding.cause.id)
            and self.message in finding.message
            and self.covers(layout_class or finding.layout_class)
            and (not self.dtypes or finding.dtypes <= self.dtypes)
            and (not self.error or self.error in (finding.error_type, error_signature(finding)))
        )


def _document(path: Path) -> tomlkit.TOMLDocument:
    try:
        return tomlkit.parse(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise KnownFileError(f"{path}: {error.strerror}") from error
    except (TOMLKitError, UnicodeDecodeError) as error:
        raise KnownFileError(f"{path}: not valid TOML in UTF-8: {error}") from error


def _unknown(what: str, given: Any, options: Sequence[str]) -> ValueError:
    advice = hint(str(given).lower(), options, listed=options[:12], quote="'")
    return ValueError(f"unknown {what} {given!r}; {advice}")


def _entry(number: int, fields: dict[str, Any]) -> Entry:
    fields = dict(fields)
    if not isinstance(intermittent := fields.pop("intermittent", False), bool):
        raise ValueError(f"intermittent must be true or false, without quotes, got {intermittent!r}")
    for name, given in fields.items():
        if name not in (*_REQUIRED, *_OPTIONAL):
            raise _unknown("key", name, (*_REQUIRED, *_OPTIONAL))
        texts = given if name in _LISTS and isinstance(given, list) and given else [given]
        if not all(isinstance(text, str) and text.strip() for text in texts):
            raise ValueError(f"{name} must be a string that is not empty, got {given!r}")
    if "cause" in fields:
        fields = {"op": "", "kind": "", "layout": "*", **fields, "cause": fields["cause"].strip().lower()}
        if not re.fullmatch("[0-9a-f]{8}", fields["cause"]):
            raise ValueError(f"cause must be the eight hex digits of a cause's id, got {fields['cause']!r}")
    if missing := [name for name in _REQUIRED if name not in fields]:
        raise ValueError(f"{missing[0]} is required")
    classes = fields["layout"] if isinstance(fields["layout"], list) else [fields["layout"]]
    layouts = tuple(frozenset(re.split(r"\s*\+\s*", word.strip())) for word in classes)
    text = {name: given.strip() for name, given in fields.items() if name not in _LISTS}
    dtypes = [fields["dtype"]] if isinstance(fields.get("dtype"), str) else fields.get("dtype", [])
    dtypes = [word.strip().removeprefix("torch.") for word in dtypes]
    for dtype in sorted(set(dtypes) - set(_DTYPES)):
        raise _unknown("dtype", dtype, _DTYPES)
    for key in sorted(frozenset().union(*layouts) - {*LAYOUT_KEYS, "none", "*"}):
        raise _unknown("layout", key, (*LAYOUT_KEYS, "*"))
    if text["kind"] not in (*KINDS, ""):
        raise _unknown("kind", text["kind"], KINDS)
    if text.get("target", TRANSFORMERS) != TRANSFORMERS:
        registered_target(text["target"])
    try:
        versions = SpecifierSet(text.get("versions", ""))
    except InvalidSpecifier:
        raise ValueError(
            f"versions must be a range such as '>=2.13,<2.14', got {text['versions']!r}"
        ) from None
    op = present_name(text["op"])
    # An entry for another version of torch may name an op that this one lacks.
    checkable = (
        op.startswith("torch.")
        and not op.startswith("torch.ops.")
        and versions.contains(installed("torch"), prereleases=True)
    )
    if checkable and op not in torch_op_names():
        if (reported := reported_name(op)) and reported != op:
            raise ValueError(f"unknown op {op!r}, which can never match; did you mean {reported!r}?")
        raise _unknown("op", op, sorted(torch_op_names()))
    return Entry(
        number,
        op,
        text["kind"],
        layouts,
        text["reason"],
        text.get("target"),
        versions,
        text.get("message", ""),
        text.get("backend", ""),
        text.get("test", ""),
        without_numbers(text.get("error", "")),
        frozenset(dtypes),
        text.get("cause", ""),
        intermittent,
    )


def read_known(path: Path) -> list[Entry]:
    content = _document(path).unwrap()
    if (version := content.pop("format", FORMAT)) != FORMAT:
        raise KnownFileError(
            f"{path}: format = {version!r}, but this version of autotest reads format {FORMAT}"
        )
    tables = content.pop("finding", [])
    for name in content:
        raise KnownFileError(f"{path}: {_unknown('key', name, ('format', 'finding'))}")
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise KnownFileError(f"{path}: each entry must start with [[finding]], in double brackets")
    entries = []
    for number, table in enumerate(tables, 1):
        try:
            entries.append(_entry(number, table))
        except ValueError as error:
            subject = table.get("op", table.get("cause", "no op"))
            raise KnownFileError(f"{path}: entry {number} ({subject}): {error}") from None
    return entries


def add_known(path: Path, tallies: Mapping[str, Tally]) -> str:
    """Append entries for the tests' new findings, keeping all that the file holds. Says what it did.

    Raises `OSError` if the file cannot be written, which then is as it was.
    """
    before = path.read_bytes() if path.is_file() else b""
    entries: dict[tuple[str, ...], dict[str, Any]] = {}
    try:
        present = read_known(path) if before else []
    except KnownFileError:  # it is being edited, and its author will hear of that in the next run
        present = []
    for test, tally in tallies.items():
        own = [
            entry for entry in present if entry.is_for(test) and entry.applies(tally.target, tally.version)
        ]
        for finding, layout in _seen(tally):
            if not any(entry.matches(finding, layout) for entry in own):
                fields = _fields(test, tally, finding)
                key = tuple(f"{name}={given}" for name, given in fields.items() if name != "reason")
                entry = entries.setdefault(key, fields)
                entry["layout"] = sorted({*entry["layout"], layout})
    if entries:
        text = tomlkit.dumps({"finding": list(entries.values())})
        text = f"\n{text}" if before else f"format = {FORMAT}\n\n{text}"
        write_whole(path, before + text.encode(errors="replace"))
    return f"{path}: added {len(entries)} entries; give each its real reason"


def _seen(tally: Tally) -> Iterator[tuple[Finding, str]]:
    """Each new finding as it was shrunk and as the test's own cases showed it, with its layout class."""
    for finding in tally.findings if tally.target else ():
        if not finding.known and finding.op not in OUTSIDE_CASES:
            alike = [other for other in tally.sightings.values() if other.identity == finding.identity]
            others = set(finding.seen_in) - {other.layout_class for other in alike}
            yield from ((finding, layout) for layout in (finding.layout_class, *sorted(others)))
            yield from ((other, other.layout_class) for other in alike)


def _fields(test: str, tally: Tally, finding: Finding) -> dict[str, Any]:
    """A name that is not torch's, such as `<lambda>`, may mean something else in every test.

    A script's weights keep their names in `watch`, `compare` and each combination of a search.
    """
    is_torchs = (finding.op.startswith("torch.") or finding.op == TO_GLOBAL) and not finding.has_own_target
    narrowing = {
        "dtype": sorted(finding.dtypes),
        "error": error_signature(finding),
        "test": "" if is_torchs or tally.run else test,
        "backend": finding.backend,
    }
    return {
        "op": finding.op,
        "kind": finding.kind,
        "layout": [],
        **{name: given for name, given in narrowing.items() if given},
        "target": tally.target,
        "versions": f"=={tally.version}",
        "reason": f"Seen in {test}: {' '.join(finding.message.split())[:160]}",
    }
