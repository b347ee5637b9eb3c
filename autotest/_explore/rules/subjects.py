"""The op overloads whose rules a sweep goes through."""

import difflib
import fnmatch
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from autotest._adapters import load_target
from autotest._catalog.opinfo import Subject
from autotest._catalog.overloads import family_of, parameters_of
from autotest._core.imports import users_module
from autotest.targets._rules import ShardingRules


@dataclass(frozen=True)
class Overload:
    """Stands where an `OpInfo` would."""

    op: Any
    name: str  # as an `OpInfo` would have it, such as `linalg.cross`
    is_registered: bool  # if not, it is a factory or gets its strategies from a decomposition
    alike: int  # how many ops have both its rule's code and its types of parameters


def rules_of(target: str) -> ShardingRules:
    if (rules := load_target(target).sharding_rules) is None:
        raise ValueError(f"--rules: the target {target} does not tell its sharding rules; dtensor does")
    return rules


def _everything(rules: ShardingRules) -> list[Subject]:
    def kind(op: Any) -> tuple[Any, ...]:
        rule = rules.rule_of(op)
        return rule and rule.source, *(str(parameter.type) for parameter in parameters_of(op))

    registered = rules.registered()
    alike = Counter(map(kind, registered))
    # A decomposition's `out=` form is left out, since it only runs the same trace once more.
    decomposed = [
        op for op in rules.decomposed() if not any(parameter.is_out for parameter in parameters_of(op))
    ]
    named = [*((str(op), op) for op in (*registered, *decomposed)), *rules.factories.items()]
    return [
        Subject(name, (Overload(op, _as_opinfo(name), at < len(registered), alike[kind(op)] or 1),))
        for at, (name, op) in enumerate(named)
    ]


def _as_opinfo(name: str) -> str:
    return re.sub("^(linalg|special)_", r"\1.", family_of(name))


def _spellings(name: str) -> list[str]:
    """`aten.add.Tensor` is also `aten.add`, `add.Tensor` and `add`."""
    if name.startswith("torch."):
        return [name]
    names = [name, name.rpartition(".")[0]]
    return names + [name.removeprefix("aten.") for name in names]


def select_rules(target: str, patterns: Sequence[str], ops_from: Sequence[str]) -> list[Subject]:
    """Those that the names or globs match, or else all. The user's modules register their rules first."""
    for given in ops_from:
        users_module("--ops-from", given)
    everything, chosen = _everything(rules_of(target)), set[str]()
    for pattern in patterns:
        wanted = pattern.strip().removeprefix("torch.ops.").replace("::", ".")
        names = [subject.name for subject in everything]
        matches = [name for name in names if any(fnmatch.fnmatchcase(s, wanted) for s in _spellings(name))]
        if not matches:
            packets = {spelling for name in names for spelling in _spellings(name)[1::2]}
            nearest = ", ".join(difflib.get_close_matches(wanted[:200], packets, 4, 0))
            hint = "" if ops_from or wanted.startswith("aten.") else "; rules of your own need --ops-from"
            raise ValueError(f"no op with a rule matches {pattern[:200]!r}; the nearest are {nearest}{hint}")
        chosen.update(matches)
    return [subject for subject in everything if subject.name in chosen or not patterns]
