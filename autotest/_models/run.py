"""Take the plain and the parallel model through their training steps, and compare after each phase."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from autotest._adapters.dtensor.internals import frozen_copy
from autotest._models import layers
from autotest._models.comparison import UNCOMPARED, WRONG, Comparison, Row, first_wrong
from autotest._models.layers import BUFFER, EARLY_GRADIENT, GRADIENT, LOSS, OUTPUT, PARAMETER, Key
from autotest._models.lockstep import Lockstep
from autotest._models.losses import Axis
from autotest._models.observations import Observation
from autotest._models.plain import Plain, Training, copied
from autotest._models.readings import Layouts
from autotest._program.modules import named_tensors
from autotest._proxy.errors import is_our_bug, our_bug_text
from autotest._proxy.running import InternalError


class ModelRun:
    """The training loop of `check_model`. Only rank 0 has the plain model, the comparison and the rows."""

    def __init__(
        self, ranks: Lockstep, model: torch.nn.Module, axes: list[Axis], layouts: Layouts, training: Training
    ) -> None:
        self.ranks, self.axes, self.layouts, self.training = ranks, axes, layouts, training
        self.title, self.names = type(model).__name__, layers.plain_names(model)
        self.rows: dict[tuple[str, str], Row] = {}  # each tensor's worst, over the steps
        self.steps = 0
        self._ties = _ties(named_tensors(model))

    def _row(self, seen: Observation) -> Row:
        try:
            return self.comparison.judge(seen)
        except Exception as error:
            if is_our_bug(error):  # it runs between the target's collectives, and would be blamed on those
                raise InternalError(our_bug_text(error)) from error
            raise

    def _rows(self, phase: str, tensors: Callable[[], dict[Key, Any]]) -> list[Row]:
        def compare() -> list[Row]:
            wanted = [] if self.ranks.link.rank else list(self.plain.expected.get(phase, {}))
            return list(map(self._row, self.ranks.observe(phase, self.steps, wanted, tensors())))

        return self.ranks.in_parallel(self.title, compare)

    def _judge(self, phase: str, tensors: Callable[[], dict[Key, Any]], early: Sequence[Row] = ()) -> None:
        """End the run with a finding for the first tensor that diverges."""
        rows = self._rows(phase, tensors)
        culprit = first_wrong(rows, early)
        for row in [*rows, *(each for each in early if each is culprit)]:
            row.name = row.name or self.title
            kept = self.rows.get((row.name, row.what))
            if kept is None or row.status in (WRONG, UNCOMPARED) or row.excess > kept.excess:
                self.rows[row.name, row.what] = row
        found = (culprit.name, culprit.kind, self._message(culprit), culprit.ranks) if culprit else None
        self.ranks.end_if_wrong(found)

    def _message(self, row: Row) -> str:
        when = f"in step {row.step}" if row.step else "as parallelize left it"
        what = {LOSS: "the loss", EARLY_GRADIENT: f"ahead of before_step, the gradient of {row.name}"}
        usual = f"{row.what} {row.name}" if row.what in (PARAMETER, BUFFER) else f"{row.what} of {row.name}"
        lines = [f"{when}, {what.get(row.what, f'the {usual}')} is the first to diverge"]
        if row.error is not None and row.excess > 1:
            lines[0] += f": error {row.error:.2g}, allowed {row.allowed:.2g}, read as [{row.layout}]"
        now = _ties(layers.tensors_of(self.parallel, self.names))
        if lost := self._ties.get(row.name, set()) - now.get(row.name, set()):
            lines.append(
                f"the plain model ties it to {', '.join(sorted(lost))}, and the parallel one does not"
            )
        return "\n".join([*lines, row.note])

    def _state(self, part: str) -> dict[Key, Any]:
        tensors = layers.tensors_of(self.parallel, self.names)
        if part in (PARAMETER, BUFFER):
            return {(name, ""): each.detach() for name, each in tensors.items()}
        gradients = {
            name: torch.zeros_like(each) if each.grad is None else each.grad
            for name, each in tensors.items()
            if isinstance(each, torch.nn.Parameter)
        }
        return {
            (name, ""): each.to_dense() if each.is_sparse else each.detach()
            for name, each in gradients.items()
        }

    def start(self, plain: Callable[[Callable[[], None]], Plain], parallelize: Callable[[], Any]) -> None:
        def prepare() -> None:
            self.plain = plain(self.ranks.alive)
            self.comparison = Comparison(self.plain, self.axes, self.layouts)
            self.plain.expect_weights(PARAMETER, BUFFER)

        self.ranks.on_rank_0(prepare)
        self.parallel = self.ranks.in_parallel("parallelize", parallelize)
        for part in (PARAMETER, BUFFER):
            self._judge(part, partial(self._state, part))
        if make := self.training.optimizer:
            self._optimizer = self.ranks.in_parallel("optimizer", lambda: make(self.parallel.parameters()))

    def step(self, inputs: Any) -> None:
        def plain_backward() -> bool:
            self.plain.backward()
            return GRADIENT in self.plain.expected

        self.steps += 1
        shapes = self.ranks.on_rank_0(lambda: self.plain.forward())
        outputs: dict[Key, Any] = {}

        def keep(key: Key, tensor: torch.Tensor) -> None:
            outputs[key] = frozen_copy(tensor)

        def forward() -> Any:
            self.parallel.zero_grad()
            modules = layers.modules_of(self.parallel, self.names)
            with layers.watching(modules, keep, lambda name: self.ranks.inside(name or self.title)):
                return layers.call(self.parallel, copied(inputs))

        output = self.ranks.in_parallel(self.title, forward)
        self._judge(OUTPUT, lambda: outputs)
        has_gradients = self.ranks.on_rank_0(plain_backward)
        loss = self.ranks.in_parallel(LOSS, lambda: self.training.loss.of_rank(output, shapes, self.axes))
        self._judge(LOSS, lambda: {(LOSS, ""): loss.detach()})
        if has_gradients:
            self._backward(loss)
        self._judge(BUFFER, lambda: self._state(BUFFER))
        if has_gradients and self.training.optimizer:
            self.ranks.on_rank_0(lambda: self.plain.step())
            self.ranks.in_parallel("optimizer", self._optimizer.step)
            self._judge(PARAMETER, lambda: self._state(PARAMETER))

    def _backward(self, loss: torch.Tensor) -> None:
        """`before_step` may finish the gradients, as by an all-reduce, so they count as it leaves them."""
        self.ranks.in_parallel("backward", lambda: loss.backward() if loss.requires_grad else None)
        early = []
        if before_step := self.training.before_step:
            early = self._rows(EARLY_GRADIENT, lambda: self._state(GRADIENT))
            self.ranks.in_parallel("before_step", lambda: before_step(self.parallel))
        self._judge(GRADIENT, lambda: self._state(GRADIENT), early)


def _ties(tensors: dict[str, torch.Tensor]) -> dict[str, set[str]]:
    names: dict[int, set[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(id(tensor), set()).add(name)
    return {name: names[id(tensor)] - {name} for name, tensor in tensors.items()}
