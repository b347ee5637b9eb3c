"""Take the plain and the parallel model through their steps, with all ranks in step.

Each stretch of the user's parallel code is a step of the running case, so that an error, a hang or a crash
in it is reported like any other, under the name of the module that was running.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from autotest._adapters.dtensor.internals import frozen_copy
from autotest._models import transfer
from autotest._models.comparison import UNCOMPARED, WRONG, Comparison, Row, first_wrong
from autotest._models.layers import (
    BUFFER,
    EARLY_GRADIENT,
    GRADIENT,
    LOSS,
    OUTPUT,
    PARAMETER,
    Key,
    call,
    modules_of,
    plain_names,
    tensors_of,
    watching,
)
from autotest._models.losses import Axis
from autotest._models.plain import Plain, Training, copied
from autotest._models.readings import Layouts
from autotest._program.modules import named_tensors
from autotest._program.steps import WHOLE_MODEL, Call, Modes
from autotest._proxy.recorder import FAILED, Recorder
from autotest._proxy.running import UsageError, outside_any_case
from autotest._ranks.link import Level
from autotest._world import world
from autotest.placement import Placement

_PATIENCE = 10  # times the timeout, for what is not one module's forward


class Over(Exception):
    """All ranks raise it together, once there is a finding."""


class ModelRun:
    def __init__(
        self,
        recorder: Recorder,
        model: torch.nn.Module,
        axes: list[Axis],
        layouts: Layouts,
        training: Training,
    ) -> None:
        self.recorder, self.link = recorder, recorder.link
        self.axes, self.layouts, self.training = axes, layouts, training
        self.title, self.names = type(model).__name__, plain_names(model)
        self.rows: dict[tuple[str, str], Row] = {}  # on rank 0: each tensor's worst, over the steps
        self._ties = _ties(named_tensors(model))
        self._where = ""

    def _alive(self, leading: bool = False) -> None:
        """While rank 0 is `leading`, only its clock runs, and the others wait for as long as it gets on."""
        waits = leading and self.link.rank
        self.link.status.restart_clock(0 if waits else _PATIENCE * self.recorder.limits.timeout)

    def _inside(self, name: str) -> None:
        self._where = name or self.title
        self.link.status.restart_clock(self.recorder.limits.timeout)
        self.link.status.update(op=self._where)

    def _begin(self, name: str) -> int:
        step = Call(
            replace(WHOLE_MODEL, name=name), (), {}, Placement(world.device, range(world.size)), Modes.now()
        )
        return self.recorder.begin(step, [])

    def _in_parallel(self, name: str, action: Callable[[], Any]) -> Any:
        recorder, index = self.recorder, self._begin(name)
        self._where = name
        self._alive()
        if recorder.is_skipped(index, []):  # it hung or crashed here before
            recorder.end(index)
            raise Over
        result = recorder.attempt(index, outside_any_case()(action))
        ok = recorder.meet(index, result is not FAILED) is not None
        if not ok:
            events = [event for event in recorder.trace.seen.events if event.step == index]
            for event in events:  # a model that the target declines does not run, which is no pass
                event.kind = "raised" if event.kind == "refused" else event.kind
            raised = any(event.kind == "raised" for event in events)
            places = self.link.exchange(Level.STEP, "where the model stopped", [not raised, self._where])
            step: Any = recorder.trace.program[index]
            step.op = replace(step.op, name=min(places.values(), key=lambda place: place[0])[1])
        recorder.end(index)
        if not ok:
            raise Over
        return result

    def _on_rank_0(self, action: Callable[[], Any]) -> Any:
        """Its result, which must fit into JSON, on every rank."""
        result, failure = None, None
        self._alive(leading=True)
        try:
            if self.link.rank == 0:
                with outside_any_case():
                    result = action()
        except Exception as error:
            failure = error
        text = failure and (
            str(failure) if isinstance(failure, UsageError) else f"the plain model raised {failure!r}"
        )
        result, text = self.link.exchange(Level.STEP, "the plain model", [result, text])[0]
        self._alive()
        if text:
            raise failure or UsageError(text)
        return result

    def _compare(self, part: str, tensors: dict[Key, Any]) -> list[Row]:
        """One tensor at a time goes to rank 0, which alone gets rows."""
        own = [[*key, isinstance(each, DTensor)] for key, each in tensors.items()]
        wanted = [] if self.link.rank else list(self.plain.expected.get(part, {}))
        replies = self.link.exchange(Level.STEP, f"the model's {part}", [wanted, own])
        held = [{(name, path): whole for name, path, whole in reply[1]} for reply in replies.values()]
        rows = []
        for name, path in replies[0][0]:
            key, gathered, is_whole = (name, path), None, False
            self._alive(leading=True)
            if all(key in each for each in held):
                tensor, is_whole = tensors.pop(key), all(each[key] for each in held)
                tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
                shapes = self.link.exchange(Level.STEP, f"the shape of {key}", transfer.description(tensor))
                gathered = transfer.gather(tensor, list(shapes.values()))
            if self.link.rank == 0:
                rows.append(self.comparison.judge(part, key, gathered, is_whole))
        return rows

    def _judge(
        self, part: str, tensors: Callable[[], dict[Key, Any]], early: list[Row] | None = None
    ) -> None:
        """End the run with a finding for the first tensor that diverges."""
        rows = self._rows(part, tensors)
        culprit = first_wrong(rows, early or ())
        for row in [*rows, *[culprit] * (culprit in (early or ()))]:
            assert row is not None
            row.name = row.name or self.title
            kept = self.rows.get((row.name, row.what))
            if kept is None or row.status in (WRONG, UNCOMPARED) or row.excess > kept.excess:
                self.rows[row.name, row.what] = row
        found = self.link.exchange(
            Level.STEP, "the verdict", culprit and [vars(culprit), self._message(culprit)]
        )[0]
        if found:
            row, index = Row(**found[0]), self._begin(found[0]["name"])
            self.recorder.note(index, row.kind, found[1], ranks=row.ranks)
            self.recorder.end(index)
            raise Over

    def _rows(self, part: str, tensors: Callable[[], dict[Key, Any]]) -> list[Row]:
        return self._in_parallel(self.title, lambda: self._compare(part, tensors()))

    def _message(self, row: Row) -> str:
        when = f"in step {row.step}" if row.step else "as parallelize left it"
        what = {LOSS: "the loss", EARLY_GRADIENT: f"ahead of before_step, the gradient of {row.name}"}
        usual = f"{row.what} {row.name}" if row.what in (PARAMETER, BUFFER) else f"{row.what} of {row.name}"
        lines = [f"{when}, {what.get(row.what, f'the {usual}')} is the first to diverge"]
        if row.error is not None and row.excess > 1:
            lines[0] += f": error {row.error:.2g}, allowed {row.allowed:.2g}, read as [{row.layout}]"
        now = _ties(tensors_of(self.parallel, self.names))
        if lost := self._ties.get(row.name, set()) - now.get(row.name, set()):
            lines.append(
                f"the plain model ties it to {', '.join(sorted(lost))}, and the parallel one does not"
            )
        return "\n".join([*lines, row.note])

    def _state(self, part: str) -> dict[Key, Any]:
        tensors = tensors_of(self.parallel, self.names)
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
            self.plain = plain(self._alive)
            self.comparison = Comparison(self.plain, self.axes, self.layouts)
            self.plain.expect_weights(PARAMETER, BUFFER)

        self._on_rank_0(prepare)
        self.parallel = self._in_parallel("parallelize", parallelize)
        for part in (PARAMETER, BUFFER):
            self._judge(part, lambda part=part: self._state(part))  # type: ignore[misc]
        if make := self.training.optimizer:
            self._optimizer = self._in_parallel("optimizer", lambda: make(self.parallel.parameters()))

    def step(self, inputs: Any) -> None:
        def plain_forward() -> Any:
            self.comparison.step += 1
            return self.plain.forward()

        def plain_backward() -> bool:
            self.plain.backward()
            return GRADIENT in self.plain.expected

        shapes = self._on_rank_0(plain_forward)
        outputs: dict[Key, Any] = {}

        def forward() -> Any:
            self.parallel.zero_grad()
            modules = modules_of(self.parallel, self.names)
            with watching(modules, lambda key, each: outputs.update({key: frozen_copy(each)}), self._inside):
                return call(self.parallel, copied(inputs))

        output = self._in_parallel(self.title, forward)
        self._judge(OUTPUT, lambda: outputs)
        has_gradients = self._on_rank_0(plain_backward)
        loss = self._in_parallel(LOSS, lambda: self.training.loss.of_rank(output, shapes, self.axes))
        self._judge(LOSS, lambda: {(LOSS, ""): loss.detach()})
        if has_gradients:
            self._backward(loss)
        self._judge(BUFFER, lambda: self._state(BUFFER))
        if has_gradients and self.training.optimizer:
            self._on_rank_0(lambda: self.plain.step())
            self._in_parallel("optimizer", self._optimizer.step)
            self._judge(PARAMETER, lambda: self._state(PARAMETER))

    def _backward(self, loss: torch.Tensor) -> None:
        """`before_step` may finish the gradients, as by an all-reduce, so they count as it leaves them."""
        self._in_parallel("backward", lambda: loss.backward() if loss.requires_grad else None)
        early = None
        if before_step := self.training.before_step:
            early = self._rows(EARLY_GRADIENT, lambda: self._state(GRADIENT))
            self._in_parallel("before_step", lambda: before_step(self.parallel))
        self._judge(GRADIENT, lambda: self._state(GRADIENT), early)


def _ties(tensors: dict[str, torch.Tensor]) -> dict[str, set[str]]:
    names: dict[int, set[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(id(tensor), set()).add(name)
    return {name: names[id(tensor)] - {name} for name, tensor in tensors.items()}
