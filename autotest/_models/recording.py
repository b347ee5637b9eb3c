"""What this rank's parallel model does in one step: its outputs, their gradients, and its decisions."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch

from autotest._adapters.dtensor.internals import frozen_copy
from autotest._models.decisions import Deciding, Decision, mask_label
from autotest._models.internals import in_backward, in_shape_inference
from autotest._models.lockstep import Held
from autotest._models.observations import Key, Spot
from autotest._models.watching import Call, Watcher


def _held(tensors: Iterable[tuple[Key, list[torch.Tensor]]]) -> dict[Key, Held]:
    held: dict[Key, Held] = defaultdict(lambda: Held([]))
    for key, terms in tensors:
        held[key].pieces.append(terms)
    return dict(held)


class Recording:
    """It keeps copies of this rank's own pieces, which travel to rank 0 once the step has run."""

    def __init__(
        self, decides: bool, dropouts: Mapping[str, float], on_move: Callable[[str | None], None]
    ) -> None:
        """`decides` and `dropouts` are from the plain model's `Outline`."""
        self._decides, self._dropouts = decides, dropouts
        self.watcher = Watcher(self._keep, on_move)
        self.watcher.on_enter, self.watcher.on_leave = self._before_dropout, self._after_dropout
        self._outputs: list[tuple[Key, list[torch.Tensor]]] = []
        self._decisions: list[tuple[Key, torch.Tensor, torch.Tensor | None]] = []  # with outcome and guide
        self._dropout: tuple[int, torch.Tensor | None] = 0, None  # the decisions before it, and its input

    def run(self, action: Callable[..., Any], *args: Any) -> Any:
        with Deciding(self._note) if self._decides else nullcontext():
            return action(*args)

    def _keep(self, spot: Spot, tensor: torch.Tensor) -> None:
        self._outputs.append((spot.key, [frozen_copy(tensor)]))

    def _note(self, decision: Decision) -> None:
        if not in_backward() and not in_shape_inference():
            owner = self.watcher.calls[-1].member.name if self.watcher.calls else ""
            guide = None if decision.guide is None else frozen_copy(decision.guide)
            self._decisions.append(((owner, decision.label), frozen_copy(decision.outcome), guide))

    def _before_dropout(self, call: Call) -> None:
        if call.member.name in self._dropouts:
            given = [frozen_copy(each) for each in call.args[:1] if isinstance(each, torch.Tensor)]
            self._dropout = len(self._decisions), next(iter(given), None)

    def _after_dropout(self, call: Call, output: Any) -> None:
        """A module that stands for an `nn.Dropout` may make its mask in any way. Its zeros then show it."""
        name, (start, given) = call.member.name, self._dropout
        if name not in self._dropouts or not isinstance(output, torch.Tensor):
            return
        drawn = [(key[1].startswith("bernoulli(0"), mask.shape) for key, mask, _ in self._decisions[start:]]
        if drawn != [(True, output.shape)]:
            self._decisions[start:] = [((name, mask_label(self._dropouts[name])), frozen_copy(output), given)]

    def outputs(self) -> dict[Key, Held]:
        outputs, self._outputs = self._outputs, []
        return _held(outputs)

    def outcomes(self) -> dict[Key, Held]:
        return _held((key, [outcome]) for key, outcome, _ in self._decisions)

    def guides(self) -> dict[Key, Held]:
        return _held((key, [guide]) for key, _, guide in self._decisions if guide is not None)

    def gradients(self) -> dict[Key, Held]:
        """Only of tensors that got one in each of their calls, since calls are told apart by their order."""
        gradients, counts = self.watcher.gradients, self.watcher.counts
        held = _held((spot.key, list(gradients[spot].values())) for spot in sorted(gradients))
        gradients.clear()
        return {key: each for key, each in held.items() if len(each.pieces) == counts[key]}
