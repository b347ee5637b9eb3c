"""The known-findings file: findings that are expected, and why."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version as installed
from pathlib import Path
from typing import Any

import tomlkit
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from tomlkit.exceptions import TOMLKitError

from autotest._adapters import registered_target
from autotest._catalog.names import torch_op_names
from autotest._findings import KINDS, LAYOUT_KEYS, Finding, Tally
from autotest._hints import hint

FORMAT = 1
_REQUIRED = ("op", "kind", "layout", "reason")
_OPTIONAL = ("target", "versions", "message", "backend")


class KnownFileError(ValueError):
    pass


@dataclass(frozen=True)
class Entry:
    number: int  # counting from 1, in the file's order
    op: str
    kind: str
    layouts: tuple[frozenset[str], ...]  # with "*": these keys and any others
    reason: str
    target: str | None
    versions: SpecifierSet
    message: str
    backend: str = ""  # a bug of eager mode must not hide one of a compiler, nor the other way round

    def applies(self, target: str, version: str) -> bool:
        return self.target in (None, target) and self.versions.contains(version, prereleases=True)

    def covers(self, layout_class: str) -> bool:
        keys = set(layout_class.split("+"))
        return any(keys >= each - {"*"} if "*" in each else keys == each for each in self.layouts)

    def matches(self, finding: Finding, layout_class: str | None = None) -> bool:
        same = (self.op, self.kind, self.backend) == (finding.op, finding.kind, finding.backend)
        return same and self.message in finding.message and self.covers(layout_class or finding.layout_class)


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
    for name, given in fields.items():
        if name not in (*_REQUIRED, *_OPTIONAL):
            raise _unknown("key", name, (*_REQUIRED, *_OPTIONAL))
        texts = given if name == "layout" and isinstance(given, list) and given else [given]
        if not all(isinstance(text, str) and text.strip() for text in texts):
            raise ValueError(f"{name} must be a string that is not empty, got {given!r}")
    if missing := [name for name in _REQUIRED if name not in fields]:
        raise ValueError(f"{missing[0]} is required")
    classes = fields["layout"] if isinstance(fields["layout"], list) else [fields["layout"]]
    layouts = tuple(frozenset(re.split(r"\s*\+\s*", each.strip())) for each in classes)
    text = {name: given.strip() for name, given in fields.items() if name != "layout"}
    for key in sorted(frozenset().union(*layouts) - {*LAYOUT_KEYS, "none", "*"}):
        raise _unknown("layout", key, (*LAYOUT_KEYS, "*"))
    if text["kind"] not in KINDS:
        raise _unknown("kind", text["kind"], KINDS)
    if "target" in text:
        registered_target(text["target"])
    try:
        versions = SpecifierSet(text.get("versions", ""))
    except InvalidSpecifier:
        raise ValueError(
            f"versions must be a range such as '>=2.13,<2.14', got {text['versions']!r}"
        ) from None
    op = text["op"]
    # An entry for another version of torch may name an op that this one lacks.
    checkable = (
        op.startswith("torch.")
        and not op.startswith("torch.ops.")
        and versions.contains(installed("torch"), prereleases=True)
    )
    if checkable and op not in torch_op_names():
        raise _unknown("op", op, sorted(torch_op_names()))
    return Entry(
        number,
        text["op"],
        text["kind"],
        layouts,
        text["reason"],
        text.get("target"),
        versions,
        text.get("message", ""),
        text.get("backend", ""),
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
            raise KnownFileError(f"{path}: entry {number} ({table.get('op', 'no op')}): {error}") from None
    return entries


def add_known(path: Path, tallies: Mapping[str, Tally]) -> str:
    """Append entries for the tests' new findings, keeping all that the file holds. Says what it did."""
    entries: dict[tuple[str, ...], dict[str, Any]] = {}
    findings = ((test, finding, tally) for test, tally in tallies.items() for finding in tally.findings)
    for test, finding, tally in findings:
        if finding.known or not tally.target:
            continue
        reason = f"Seen in {test}: {' '.join(finding.message.split())[:160]}"
        entry = entries.setdefault(
            (finding.op, finding.kind, tally.target, finding.backend),
            {
                "op": finding.op,
                "kind": finding.kind,
                "layout": [],
                "target": tally.target,
                "versions": f"=={tally.version}",
                **({"backend": finding.backend} if finding.backend else {}),
                "reason": reason,
            },
        )
        entry["layout"] = sorted({*entry["layout"], finding.layout_class, *finding.seen_in})
    if entries:
        text = tomlkit.dumps({"finding": list(entries.values())})
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.write(f"\n{text}" if file.tell() else f"format = {FORMAT}\n\n{text}")
    return f"{path}: added {len(entries)} entries; give each its real reason"


def stale_entries(entries: Sequence[Entry], tallies: Sequence[Tally]) -> list[Entry]:
    """Entries that matched nothing, although their op ran in a layout that they cover."""
    stale = []
    for entry in entries:
        relevant = [tally for tally in tallies if entry.applies(tally.target, tally.version)]
        relevant = [tally for tally in relevant if not entry.backend or tally.compiled[entry.backend]]
        ran = any(entry.covers(layout) for tally in relevant for layout in tally.ran.get(entry.op, []))
        if ran and not any(entry.number in tally.matched for tally in relevant):
            stale.append(entry)
    return stale
