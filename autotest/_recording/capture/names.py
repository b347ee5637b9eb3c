"""Tell which module of the plain model each module of the parallel one stands for.

A module that the plan kept carries its plain name with it, through wrappers, moves and deep copies. A module
that the plan made gets the name of the place where it was put.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from autotest._recording.capture.internals import is_compiled

_TAG = "_autotest_name"


def tag(model: torch.nn.Module) -> None:
    for name, module in model.named_modules():
        vars(module)[_TAG] = name


def is_tagged(module: torch.nn.Module) -> bool:
    """Whether it is a module of the plain model or of a copy, or holds one."""
    return any(_TAG in vars(inner) for inner in module.modules())


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def in_any_layer(name: str) -> str:
    """The name with `*` for each number, as in `layers.*.mlp`."""
    return ".".join("*" if part.isdecimal() else part for part in name.split("."))


def is_within(name: str, outer: str) -> bool:
    return not outer or name == outer or name.startswith(f"{outer}.")


@dataclass
class Member:
    """One module of the parallel model."""

    module: torch.nn.Module
    path: str  # in the parallel model
    name: str  # in the plain model; a module that has none there has its parent's
    speaks: bool = True  # for that name: of a wrapper and what it wraps, the wrapper does
    is_kept: bool = True  # it is the plain model's own module, and not one that the plan made
    is_hidden: bool = False  # it runs inside a compiled module
    is_partial: bool = False  # some of its layers are in another stage of a pipeline
    is_first: bool = True  # so that its arguments are the plain module's
    is_last: bool = True  # so that its output is the plain module's

    @property
    def is_whole_model(self) -> bool:
        return not self.name and self.is_first and self.is_last

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        yield from self.module.named_parameters(recurse=False, remove_duplicate=False)
        yield from self.module.named_buffers(recurse=False, remove_duplicate=False)


def members(parts: Sequence[torch.nn.Module], known: Collection[str]) -> list[Member]:
    """All modules of this rank, outer ones first. `known` has the names of the plain model's modules."""

    def walk(module: torch.nn.Module, path: str, place: str, parent: Member | None) -> Iterator[Member]:
        own = vars(module).get(_TAG)
        # A stage has an Identity in the place of each layer that another stage runs.
        is_known = place in known and not isinstance(module, torch.nn.Identity)
        name = own if own is not None else place if is_known or parent is None else parent.name
        member = Member(module, path, name, is_kept=own is not None)
        if parent:
            member.speaks, member.is_hidden = (
                name != parent.name,
                parent.is_hidden or is_compiled(parent.module),
            )
        yield member
        for key, child in module._modules.items():
            if child is not None:
                yield from walk(child, joined(path, key), joined(name, key), member)

    roots = [(part, f"[{at}]" if len(parts) > 1 else "") for at, part in enumerate(parts)]
    return [member for part, path in roots for member in walk(part, path, "", None)]


def rename_by_weights(
    found: Sequence[Member], held: Mapping[str, set[str]], plain: Mapping[str, set[str]]
) -> None:
    """Correct the names by what probing found.

    `held` has the plain weights in each tensor of the parallel model, and `plain` those in each plain module.
    """
    weights = {
        member.path: set().union(*(names for path, names in held.items() if is_within(path, member.path)))
        for member in found
    }
    astray = [member for member in found if member.name and not weights[member.path] <= plain[member.name]]
    nameless = [member for member in found if not (member.speaks or member.is_kept) and weights[member.path]]
    for member in astray:
        member.speaks = False
    taken = {member.name for member in found if member.speaks}
    for member in [*astray, *nameless]:
        free = (name for name, own in plain.items() if own == weights[member.path] and name not in taken)
        if (name := next(free, None)) is not None and not member.module._modules:
            member.name, member.speaks = name, True
            taken.add(name)


def mark_stages(found: Sequence[Member], layers: Sequence[str]) -> None:
    """`layers` has the modules with weights that any rank has, in the order in which the plain ones ran."""
    for member in found:
        inner = [name for name in layers if name != member.name and is_within(name, member.name)]
        if member.speaks and inner:
            own = {other.name for other in found if is_within(other.path, member.path)}
            member.is_partial = not own.issuperset(inner)
            member.is_first, member.is_last = inner[0] in own, inner[-1] in own
