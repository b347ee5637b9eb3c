"""Capture what this rank's model does in one step: outputs, their gradients, decisions and side effects."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from autotest._adapters.dtensor.internals import frozen_copy
from autotest._recording.capture.decisions import Decision, DecisionMode, mask_label
from autotest._recording.capture.internals import in_backward, in_shape_inference
from autotest._recording.capture.names import Member
from autotest._recording.capture.pieces import LocalPieces, one_term_each
from autotest._recording.capture.side_effects import KnownEffects, SideEffects
from autotest._recording.capture.watching import ModuleCall, Watcher
from autotest._recording.capture.work import WorkDigest
from autotest._recording.format import Key, TensorId


class StepCapture:
    """It keeps copies of this rank's own pieces, until they are asked for."""

    def __init__(
        self,
        members: Sequence[Member],
        effects: KnownEffects,
        dropouts: Mapping[str, float] | None,
        on_move: Callable[[str | None], None],
        work: WorkDigest | None = None,
    ) -> None:
        """`dropouts` has the share that each `nn.Dropout` keeps, or is None if the model decides nothing."""
        self._members, self._dropouts, self._work = members, dropouts, work
        self.side_effects = SideEffects(members, effects)
        self.watcher = Watcher(self._keep, on_move, self._enter, self._leave)
        self._outputs: dict[Key, list[torch.Tensor]] = defaultdict(list)
        self._decisions: list[tuple[Key, torch.Tensor, torch.Tensor | None]] = []  # with outcome and guide
        self._dropout: tuple[int, torch.Tensor | None] = 0, None  # the decisions before it, and its input

    def watching(self) -> AbstractContextManager[None]:
        return self.watcher.watching(self._members)

    def run(self, action: Callable[..., Any], *args: Any) -> Any:
        with ExitStack() as modes:
            if self._dropouts is not None:
                modes.enter_context(DecisionMode(self._note))
            if self._work is not None:
                modes.enter_context(self._work)
            return action(*args)

    def _keep(self, tensor: TensorId, value: torch.Tensor) -> None:
        self._outputs[tensor.key].append(frozen_copy(value))

    def _note(self, decision: Decision) -> None:
        if not in_backward() and not in_shape_inference():
            owner = self.watcher.running[-1].member.name if self.watcher.running else ""
            guide = None if decision.guide is None else frozen_copy(decision.guide)
            self._decisions.append(((owner, decision.label), frozen_copy(decision.outcome), guide))

    def _enter(self, call: ModuleCall) -> None:
        self.side_effects.enter(call)
        if self._dropouts and call.member.name in self._dropouts:
            is_given = call.args and isinstance(call.args[0], torch.Tensor)
            self._dropout = len(self._decisions), frozen_copy(call.args[0]) if is_given else None

    def _leave(self, call: ModuleCall, output: Any) -> None:
        """A module that stands for an `nn.Dropout` may make its mask in any way. Its zeros then show it."""
        self.side_effects.leave(call)
        name, (start, given) = call.member.name, self._dropout
        if not self._dropouts or name not in self._dropouts or not isinstance(output, torch.Tensor):
            return
        drawn = [(key[1].startswith("bernoulli(0"), mask.shape) for key, mask, _ in self._decisions[start:]]
        if drawn != [(True, output.shape)]:
            self._decisions[start:] = [((name, mask_label(self._dropouts[name])), frozen_copy(output), given)]

    @property
    def decision_count(self) -> int:
        return len(self._decisions)

    def outputs(self) -> dict[Key, LocalPieces]:
        outputs, self._outputs = self._outputs, defaultdict(list)
        return one_term_each(outputs)

    def outcomes(self) -> dict[Key, LocalPieces]:
        found = defaultdict(list)
        for key, outcome, _ in self._decisions:
            found[key].append(outcome)
        return one_term_each(found)

    def guides(self) -> dict[Key, LocalPieces]:
        found = defaultdict(list)
        for key, _, guide in self._decisions:
            if guide is not None:
                found[key].append(guide)
        return one_term_each(found)

    def gradients(self) -> dict[Key, LocalPieces]:
        """Only of tensors that got one in each of their calls, since calls are told apart by their order."""
        gradients, calls, found = self.watcher.gradients, self.watcher.flow.calls, defaultdict(list)
        for tensor in sorted(gradients):
            found[tensor.key].append(list(gradients.pop(tensor).values()))
        return {key: LocalPieces(pieces) for key, pieces in found.items() if len(pieces) == calls[key]}
