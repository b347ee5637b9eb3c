"""Which tensors a case has, and where they get their layouts."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from autotest._core.world import world
from autotest._draw.choices import Choices
from autotest._draw.generators import NOTHING, resolve
from autotest._draw.layouts import (
    as_sbp,
    checked_layout,
    checked_placement,
    draw_layout,
    is_plain,
)
from autotest._draw.meshes import draw_placement, placements
from autotest._draw.values import value_rng
from autotest._proxy.calls.iterators import Iterators
from autotest._proxy.target.placing import place
from autotest._proxy.target.recorder import Recorder, describe
from autotest._proxy.tensors.external import ExternalTensors
from autotest._proxy.tensors.running import Stop, UsageError
from autotest._proxy.tensors.tensor import DualTensor, add_backend_attributes
from autotest._proxy.tensors.values import Value
from autotest.placement import Layout, Placement, members, mesh_shape
from autotest.sbp import Sbp
from autotest.targets.protocol import as_used, holdable


class Scope:
    """The tensors of one case: how each enters it, and gets its placement and its layout.

    A tensor gets a layout only when it is first used, so that it can share the placement of those it meets.
    """

    def __init__(self, recorder: Recorder, choices: Choices, explicit: bool) -> None:
        add_backend_attributes()
        self.recorder, self.choices = recorder, choices
        self.explicit = explicit  # under @globaltest, a tensor that is given no layout is broadcast
        self.layouts: dict[str, int] = {}
        self.outsider_at: int | None = None  # the steps so far, when the body last saw what it does not hold
        self.compared = False
        self._placement: Placement | None = None
        self.external = ExternalTensors(recorder)
        self.iterators = Iterators()
        self.undo = ExitStack()  # what dual calls have changed in the body's objects, which may be fixtures
        self.uncalled: dict[int, str] = {}  # by id: callables that the user's code returned, until their call
        self._not_compared: dict[str, None] = {}

    def close(self) -> None:
        self.recorder.target.end_case()
        self.undo.close()
        self.external.leave()

    def new_tensor(self, reference: torch.Tensor, name: str | None = None) -> DualTensor:
        """A dual tensor that has no layout yet. A drawn one has a `name`; any other is a constant."""
        return DualTensor(Value(reference, self.recorder, name))

    def handle(self, value: Value) -> DualTensor:
        handle = value.handle()
        return handle if handle is not None and handle._state is value else DualTensor(value)

    def value_of(self, tensor: torch.Tensor) -> Value:
        if not isinstance(tensor, DualTensor):
            own = self.recorder.by_reference.get(id(tensor))
            return own if own and own.reference is tensor else self.external.adopt(tensor)
        outside = tensor._state
        if outside.owner is not self.recorder:
            self.external.borrow(tensor)
            if outside.piece and not (outside.floating or outside.lost) and is_plain(outside.piece.layout):
                self.lay_out(tensor._state, outside.piece.layout.placement, outside.piece.layout.sbp)
        return tensor._state

    def in_use(self, tensor: torch.Tensor) -> Value:
        """A new tensor that `to_global` gave a layout is, when used, the tensor in that layout."""
        value = self.value_of(tensor)
        return value.laid_out_as or value

    def laid_out(self, tensor: torch.Tensor) -> Value:
        value = self.in_use(tensor)
        self._meet([value])
        return value

    def peek(self, tensor: torch.Tensor) -> Value:
        """The tensor's value, for a body that looks at the target's side. Ends the body if there is none."""
        value = self.laid_out(tensor)
        self.compared = True
        if value.placement and self.recorder.link.rank not in members(value.placement):
            self.outsider_at = len(self.recorder.trace.program)
        if value.target is None:
            raise Stop
        return value

    def placement(self) -> Placement:
        """The last one that the body named, or else a drawn one."""
        if self._placement is None:
            everyone = placements()[0]
            self._placement = everyone if self.explicit else draw_placement(self.choices)
        return self._placement

    def lay_out(self, value: Value, placement: Placement, sbp: tuple[Sbp, ...] | None) -> None:
        """Build a layout directly. One that has a layout already starts again from its present elements."""
        name = value.name or self.choices.name("constant")
        if sbp is None:
            target = self.recorder.target
            layout = draw_layout(self.choices, name, placement, value.reference, target.partials)
            layout = holdable(target, layout, value.reference.shape)
        else:
            layout = checked_layout(placement, sbp, value.reference)
        if value.var is not None:
            self.recorder.retire(value)
        layout = as_used(self.recorder.target, layout)
        for key in describe(tuple(value.reference.shape), value.reference.dtype, layout).classes:
            self.layouts[key] = self.layouts.get(key, 0) + 1
        place(
            self.recorder, value, layout, value_rng(self.choices, f"{name}.terms") if layout.pending else None
        )

    def _meet(self, values: Sequence[Value]) -> Placement:
        """Give each tensor a layout, on the placement of those that have one."""
        settled = [value for value in values if value.placement and not (value.floating and value.is_leaf)]
        settled.sort(key=lambda value: value.floating)
        placement = (settled[0].placement if settled else None) or self.placement()
        for value in values:
            if value.var is None or (value not in settled and value.placement != placement):
                constant = value.name is None
                self.lay_out(
                    value, placement, Layout.broadcast(placement).sbp if constant or self.explicit else None
                )
                value.floating = constant
        return placement

    def requested_layout(
        self, placement: Any, sbp: Any, current: Placement | None = None
    ) -> tuple[Placement, tuple[Sbp, ...] | None]:
        """The arguments of `to_global`, checked, and with the placement filled in."""
        placement, sbp = (None if each is NOTHING else each for each in resolve((placement, sbp)))
        given = None if sbp is None else as_sbp(sbp)
        if placement is not None:
            self._placement = checked_placement(placement)
            if (device := self._placement.type) not in ("cpu", world.device):
                raise UsageError(f"placement={placement!r} needs a run with --autotest-device={device}")
        elif current is None and self._placement is None and given and (len(given) > 1 or not self.explicit):
            self._placement = draw_placement(self.choices, axes=len(given))
        chosen = placement or current or self.placement()
        if given and not isinstance(sbp, list | tuple):
            given *= len(mesh_shape(chosen))  # one value stands for every axis
        return chosen, given

    def not_compared(self, what: str) -> None:
        self._not_compared[what] = None

    @property
    def left_out(self) -> list[str]:
        """What dual calls have returned or changed, and the case could not compare."""
        return list(dict.fromkeys([*self._not_compared, *self.uncalled.values()]))
