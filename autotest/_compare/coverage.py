"""How much a comparison has really looked at. Zero against zero, or NaN against NaN, shows nothing."""

import re

import torch

from autotest._compare.comparison import Stage, StageResult
from autotest._compare.rows import Row
from autotest._recording.format import INPUTS, Phase, Recording, Status

_OWN_LOSS = re.compile(r"|\['loss'\]|\.loss")  # the paths at which a model's output has its loss


def _compact(mask: torch.Tensor) -> torch.Tensor:
    """Most masks are true throughout, and then need no memory."""
    return torch.tensor(True).expand_as(mask) if mask.all() else mask


class Coverage:
    """It adds up the results of any number of comparisons of one model."""

    def __init__(self) -> None:
        self.split: set[str] = set()  # the parameters of which some rank holds only a part, or nothing
        # For each weight that got a gradient, the elements at which that has been finite; and also not zero.
        self._finite: dict[str, torch.Tensor] = {}
        self._shown: dict[str, torch.Tensor] = {}
        self._has_results = False  # something that the user sees was compared, and was not just zero
        self._losses: list[bool] = []  # whether each was finite
        self.step_without_numbers = 0  # the first in which no output of the plain model was finite

    @property
    def compared_elements(self) -> int:
        return sum(int(shown.count_nonzero()) for shown in self._shown.values())

    @property
    def zero_elements(self) -> int:
        """Those whose gradient was zero on both sides each time."""
        return sum(int(finite.count_nonzero()) for finite in self._finite.values()) - self.compared_elements

    def add(self, result: StageResult, reference: Recording) -> None:
        """The reference must still have the stage's tensors."""
        step, compared = reference.steps[result.step], [row for row in result.rows if row.error is not None]
        if result.stage == Stage.START:
            split = {row.name for row in result.rows if row.is_split and row.phase == Phase.PARAMETER}
            self.split |= {reference.first_names[name] for name in split}

        def is_result(row: Row) -> bool:
            if row.phase == Phase.OUTPUT:
                return row.tensor in step.flow.nodes and step.flow.node(row.tensor).caller is None
            return row.phase in (Phase.LOSS, Phase.ARGUMENT, Phase.GENERATED) or row.tensor.path.startswith(
                INPUTS
            )

        def is_loss(row: Row) -> bool:
            is_own = row.phase == Phase.OUTPUT and not row.name and _OWN_LOSS.fullmatch(row.tensor.path)
            return row.phase == Phase.LOSS or bool(
                is_own and not step.tensors[row.phase][row.tensor.key].pieces[0][0].ndim
            )

        results = list(filter(is_result, compared))
        self._has_results |= any(row.shows_something for row in results)
        self._losses += [row.is_finite for row in results if is_loss(row)]
        outputs = [row for row in results if row.phase == Phase.OUTPUT]
        if outputs and not any(row.is_finite for row in outputs):
            self.step_without_numbers = self.step_without_numbers or result.step
        for row in compared:
            if row.phase == Phase.GRADIENT and row.status in (Status.RIGHT, Status.BLANK) and not row.missing:
                name, value = (
                    reference.first_names[row.name],
                    step.tensors[row.phase][row.tensor.key].pieces[0][0],
                )
                finite = value.isfinite()
                self._finite[name] = _compact(finite | self._finite.get(name, False))
                self._shown[name] = _compact(finite & (value != 0) | self._shown.get(name, False))

    @property
    def lacks_gradients(self) -> bool:
        """Whether there were gradients to compare, and none of them has shown anything."""
        return bool(self._shown) and not self.compared_elements

    @property
    def is_blinded_by_loss(self) -> bool:
        return bool(self._shown) and (self.lacks_gradients or (bool(self._losses) and not any(self._losses)))

    def gap(self) -> str:
        """Why a comparison that found nothing is no pass, if it is none."""
        if self._losses and not any(self._losses):
            return "the plain model's loss is not finite, so neither it nor its gradient could be compared"
        if name := next((name for name, finite in self._finite.items() if not finite.all()), None):
            return f"the plain model's gradient of {name} is not finite, so it could not be compared"
        if self.lacks_gradients:
            return "all gradients of the plain model are zero, so none could be compared"
        if not (self._has_results or self.compared_elements):
            return (
                "nothing was compared: each output and gradient is zero, not finite, or left out by layouts"
            )
        return ""
