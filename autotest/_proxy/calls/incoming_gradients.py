"""Notice a step whose backward writes to the gradient that it gets.

Autograd hands one tensor to several steps, as to both operands of a sum. Such a write therefore spoils other
gradients in some programs, even if all are right in this one.
"""

from collections.abc import Callable
from typing import Any

import torch

from autotest._oracle.tensors.closeness import identical
from autotest._proxy.tensors.values import frozen


class IncomingGradients:
    """Those of one side in one backward pass. `elements` gives what this rank holds of a gradient."""

    def __init__(self, elements: Callable[[Any], torch.Tensor]) -> None:
        self._elements = elements
        self._received: list[tuple[int, Any, torch.Tensor]] = []

    def receive(self, step: int, gradient: Any) -> None:
        self._received.append((step, gradient, frozen(self._elements(gradient))))

    def overwritten(self) -> list[int]:
        """The steps whose gradient has changed since they got it, in the order of the pass.

        A step that only passed its gradient on to the writer is among them, and comes before the writer.
        """
        received, self._received = self._received, []
        return [step for step, gradient, before in received if not identical(self._now(gradient), before)]

    def _now(self, gradient: Any) -> torch.Tensor:
        elements = self._elements(gradient)
        return elements if elements.layout is torch.strided else frozen(elements)
