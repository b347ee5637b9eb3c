"""What a step does besides returning: it may write to the model's arguments, and leave values on modules."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from autotest._adapters.dtensor.internals import frozen_copy
from autotest._core.objects.modules import own_attributes
from autotest._recording.capture.names import Member
from autotest._recording.capture.values import Snapshot, tensors_in, values_at, values_under
from autotest._recording.capture.watching import ModuleCall
from autotest._recording.format import Key

_SEPARATOR = "\0"  # in a path, after the module's name


@dataclass(frozen=True)
class KnownEffects:
    """What the plain model's step changes, which the other runs then record whether it changes or not."""

    arguments: list[str] = field(default_factory=list)  # paths
    attributes: list[str] = field(default_factory=list)  # paths, each after its module's name
    # By module, the attributes that it has. A plan may keep what it likes under any other name.
    names: dict[str, list[str]] = field(default_factory=dict)


def arguments_of(call: ModuleCall) -> dict[str, Any]:
    positional = {f"[{index}]": argument for index, argument in enumerate(call.args)}
    return positional | {f"[{name!r}]": argument for name, argument in call.kwargs.items()}


def attribute_key(path: str) -> Key:
    name, _, rest = path.partition(_SEPARATOR)
    return name, rest


class SideEffects:
    """Records them for one step of one side. Tell it of each module's call, and `finish` it at the end."""

    def __init__(self, members: Sequence[Member], known: KnownEffects | None, looks: bool = True) -> None:
        """Without `known`, all attributes count. Unless it `looks` for changes, it only reads the known."""
        self._known, self._looks = known, looks
        # Of a wrapper and the module in it, which have one name, the inner one has the attributes.
        self._modules = {member.name: member for member in members if member.speaks or member.is_kept}
        self._attributes_before = Snapshot(self._attributes()) if looks else None
        self._arguments_before: list[Snapshot | None] = []
        self._arguments: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._left: dict[str, list[torch.Tensor]] = defaultdict(list)
        self.signature: list[str] | None = None  # see `Step.arguments`
        self.model_calls = 0

    def _attributes(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, member in self._modules.items():
            own = own_attributes(member.module)
            if self._known is not None:  # a plan may have made a buffer of one
                own = member.module._buffers | own
                own = {key: own[key] for key in self._known.names.get(name, ()) if key in own}
            found |= {f"{name}{_SEPARATOR}.{key}": value for key, value in own.items()}
        return found

    def enter(self, call: ModuleCall) -> None:
        if call.member.is_whole_model:
            self._arguments_before.append(Snapshot(arguments_of(call)) if self._looks else None)
            if self.signature is None:
                self.signature = [path for path, _ in tensors_in(arguments_of(call))]

    def leave(self, call: ModuleCall) -> None:
        if call.member.is_whole_model:
            wanted = self._known.arguments if self._known else []
            _record(self._arguments, self._arguments_before.pop(), arguments_of(call), wanted)
        if not call.member.name:
            self.model_calls += 1
            self._record_attributes()

    def _record_attributes(self) -> None:
        paths = self._known.attributes if self._known else []
        wanted = [path for path in paths if self._should_have(*attribute_key(path))]
        if self._looks or wanted:
            _record(self._left, self._attributes_before, self._attributes(), wanted)

    def _should_have(self, name: str, path: str) -> bool:
        """A module that takes the place of another need not have that one's private attributes."""
        member = self._modules.get(name)
        if member is None or not (member.is_first and member.is_last):
            return False
        return member.is_kept or not path.startswith("._")

    def finish(self) -> None:
        self._record_attributes()

    def arguments(self) -> dict[Key, list[torch.Tensor]]:
        """After each call of the model."""
        return {("", path): tensors for path, tensors in self._arguments.items()}

    def attributes(self) -> dict[Key, list[torch.Tensor]]:
        """After each call of the model, and last at the end of the step."""
        return {attribute_key(path): tensors for path, tensors in self._left.items()}

    def attribute_objects(self) -> dict[Key, Any]:
        """What the modules hold at the known paths, and no copy of it."""
        paths = self._known.attributes if self._known else []
        values = values_under(self._attributes()) if paths else {}
        return {attribute_key(path): values[path] for path in paths if path in values}

    def known(self) -> KnownEffects:
        names = {name: list(own_attributes(member.module)) for name, member in self._modules.items()}
        return KnownEffects(list(self._arguments), list(self._left), names)


def _record(
    into: dict[str, list[torch.Tensor]], before: Snapshot | None, roots: Mapping[str, Any], wanted: list[str]
) -> None:
    if before is None and not wanted:
        return
    found = before.since(roots, wanted) if before else values_at(values_under(roots), wanted)
    for path, tensor in found.items():
        into[path].append(frozen_copy(tensor))
