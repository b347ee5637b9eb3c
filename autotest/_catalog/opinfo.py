"""Ops that come with sample inputs: torch's `op_db` and `module_db`, and the user's own `OpInfo`s.

All of `torch.testing._internal` that the package uses is imported here, and only on demand: it takes seconds.
"""

import difflib
import fnmatch
import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from autotest._core.imports import collector_paused, users_module


@dataclass(frozen=True)
class Subject:
    """An op, with the `OpInfo` of each of its variants; or a module, with its `ModuleInfo`."""

    name: str
    infos: tuple[Any, ...]
    home: str | None = None  # the user's module that it came from


def _internal(name: str) -> ModuleType:
    # The import would forbid all later changes of `torch.backends` flags.
    with mock.patch.object(torch.backends, "disable_global_flags"), collector_paused():
        return importlib.import_module(f"torch.testing._internal.{name}")


@cache
def op_db() -> list[Any]:
    return _internal("common_methods_invocations").op_db


def optim_db() -> list[Any]:
    return _internal("common_optimizers").optim_db


def operands_of(info: Any) -> int:
    """1 or 2 for an elementwise op, and 0 for any other."""
    core = _internal("opinfo.core")
    return 1 if isinstance(info, core.UnaryUfuncInfo) else 2 * isinstance(info, core.BinaryUfuncInfo)


def is_module(info: Any) -> bool:
    return hasattr(info, "module_cls")


def users_infos(given: str) -> list[Subject]:
    torchs_own, kind = {id(info) for info in op_db()}, _internal("opinfo.core").OpInfo
    module = users_module("--ops-from", given)
    members = [value if isinstance(value, list | tuple) else [value] for value in vars(module).values()]
    infos = {id(info): info for member in members for info in member if isinstance(info, kind)}
    return _by_name([info for key, info in infos.items() if key not in torchs_own], module.__name__)


def _users_ops(given: str) -> list[Subject]:
    if not (own := users_infos(given)):
        raise ValueError(
            f"--ops-from={given}: it has no OpInfo of its own at the top level, alone or in a list"
        )
    return own


def _by_name(infos: Sequence[Any], home: str | None = None) -> list[Subject]:
    names = dict.fromkeys(info.name for info in infos)
    return [Subject(name, tuple(info for info in infos if info.name == name), home) for name in names]


def _spellings(info: Any) -> list[str]:
    names = [info.name, getattr(info, "full_name", info.name)]
    names += [alias.name for alias in getattr(info, "aliases", ())]
    if getattr(info, "inplace_variant", None):
        names += [f"{name}_" for name in names]
    return [home + name for home in ("", "torch.", "torch.Tensor.") for name in names]


def _unknown(pattern: str, names: list[str], modules: bool) -> ValueError:
    wanted = pattern.removeprefix("torch.").lower()

    def likeness(name: str) -> float:
        pairs = ((wanted, name.lower()), (wanted.rpartition(".")[2], name.rpartition(".")[2].lower()))
        return sum(
            difflib.SequenceMatcher(None, *pair).ratio() * (1 + 2 * at) for at, pair in enumerate(pairs)
        )

    nearest = ", ".join(sorted(names, key=likeness, reverse=True)[:4])
    hint = "; modules need --modules" if not modules and pattern.rpartition(".")[2][:1].isupper() else ""
    return ValueError(f"no op matches {pattern!r}; the nearest are {nearest}{hint}")


def select(patterns: Sequence[str], modules: bool = False, ops_from: Sequence[str] = ()) -> list[Subject]:
    """The subjects that the names or globs match. Without any: the user's own ops, or else all."""
    own = [subject for given in ops_from for subject in _users_ops(given)]
    classes = _by_name(_internal("common_modules").module_db) if modules else []
    # One of the user's takes the place of torch's of the same name.
    everything = list({found.name: found for found in (*_by_name(op_db()), *classes, *own)}.values())
    if not patterns:
        return own + classes if own else everything
    chosen: set[int] = set()
    infos = [info for subject in everything for info in subject.infos]
    for pattern in patterns:
        matches = [info for info in infos if pattern.removeprefix("torch.") == info.name] or [
            info for info in infos if any(fnmatch.fnmatchcase(name, pattern) for name in _spellings(info))
        ]
        if not matches:
            raise _unknown(pattern[:200], [subject.name for subject in everything], modules)
        chosen.update(map(id, matches))
    return [
        Subject(subject.name, variants, subject.home)
        for subject in everything
        if (variants := tuple(info for info in subject.infos if id(info) in chosen))
    ]
