"""The plain side, on rank 0: the model as it is, and the same in a higher precision.

Only the weights are kept. Each run makes its own copy of the model from them, and lets go of it afterwards.
"""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from autotest._models.copies import Template
from autotest._models.errors import Expected, Size, error_between
from autotest._models.following import Follower
from autotest._models.observations import BUFFER, GRADIENT, LOSS, OUTPUT, PARAMETER, Spot
from autotest._models.plain_pass import Pass, Precision, Take
from autotest._models.training import Training
from autotest._oracle.closeness import is_half
from autotest._program.memory import trim_heap
from autotest._program.replay import is_inexact
from autotest._proxy.running import UsageError

_PERTURBATIONS = 6


def _wider(tensor: torch.Tensor) -> torch.Tensor:
    """Always a new tensor."""
    if not is_inexact(tensor.dtype):
        return tensor.clone()
    wide = (
        torch.complex128 if tensor.is_complex() else torch.float32 if is_half(tensor.dtype) else torch.float64
    )
    return tensor.to(wide, copy=True)


@dataclass(frozen=True)
class Outline:
    """What the parallel side has to know of the plain model's step."""

    shapes: dict[str, list[int]]  # of the model's outputs, by path
    layers: list[str]  # the modules with weights of their own, in the order in which they ran
    decides: bool  # it draws random numbers or chooses indices
    dropouts: dict[str, float]  # for each `nn.Dropout` that drew, the share that it keeps
    trains: bool  # some weight gets a gradient


class Plain:
    """The reference of `check_model`. After each phase, `expected` has what that phase should give."""

    def __init__(self, template: Template, training: Training, alive: Callable[[], None]) -> None:
        """`alive` tells the supervisor that the run is getting on."""
        self.template, self.training, self._alive = template, training, alive
        self.expected: dict[str, dict[Spot, Expected]] = {}
        self._state = {name: each.detach() for name, each in template.distinct.items()}  # by first name
        self._next: dict[str, torch.Tensor] = {}  # what the step has made of it so far
        self._gradients: dict[str, torch.Tensor] = {}
        self._outputs: dict[Spot, torch.Tensor] = {}  # the parallel model's, where they were right
        self._optimizers: dict[bool, tuple[dict[str, torch.nn.Parameter], Any]] = {}
        self._follower: Follower | None = None
        self._usual = 0.0  # of the outputs
        self._is_perturbed, self._is_backward = True, False
        as_given = Precision(torch.clone, torch.clone)
        # Where a model cannot run in one precision, as with constants in its own dtype, the next is taken.
        self._precise, self._own = [Precision(_wider, _wider), as_given], [as_given]
        if (low := training.compute_dtype) is not None:
            cast = Precision(
                lambda each: each.to(low if each.is_floating_point() else each.dtype, copy=True), torch.clone
            )
            self._own = [cast, replace(as_given, autocast=low)]

    def _new_pass(self, precision: Precision) -> Pass:
        return Pass(
            self.template, self._state, self.training, self._batch, precision, self._follower, self._alive
        )

    def _run(self, precisions: list[Precision], action: Callable[[Pass], None]) -> Pass:
        while True:
            try:
                action(run := self._new_pass(precisions[0]))
                return run
            except Exception as error:
                if len(precisions) == 1 or isinstance(error, UsageError):
                    raise
                del precisions[0]

    def rehearse(self, batch: Any) -> Outline:
        """Run the step by itself, which also shows any mistake in the user's functions."""
        self._state |= self._next
        self._batch, self._follower, self.expected = batch, None, {}
        self._next, self._gradients, self._outputs = {}, {}, {}
        run = self.rehearsal = self._run(self._own, Pass.rehearse)
        owners = {name.rpartition(".")[0] for name in self.template.parameters}
        layers = [name for name in run.watcher.ran if name in owners]
        return Outline(run.shapes, layers, bool(run.decided), run.dropouts, run.trains)

    def forward(self, follower: Follower | None) -> None:
        """Expect the outputs."""
        self._follower, self._is_backward = follower, False
        self._expect()

    def backward(self) -> None:
        """Expect the loss, the gradients and the buffers.

        Each submodule's output is replaced by the parallel model's, which was judged. So a ReLU near zero
        goes the same way on all sides, and the gradients differ only by what backward does.
        """
        self._is_backward = True
        self._expect()
        for name, each in self.last.changed.items():
            self._next[name] = each.to(self._state.get(name, each).dtype)

    def _through(self, run: Pass, take: Take, moved: Callable[..., torch.Tensor] = torch.detach) -> None:
        if self._is_backward:
            run.backward(take, self._outputs, moved)
        else:
            run.forward(take)

    def _expect(self) -> None:
        """One run in each precision. Only the precise one's tensors are kept."""

        def precisely(run: Pass) -> None:
            self.expected = {}
            self._through(run, self._keep)

        self._is_perturbed = False
        self.last = self._run(self._precise, precisely)
        self._run(self._own, lambda run: self._through(run, self._measure))
        low = self.training.compute_dtype
        mixed = {low, torch.float32, *(each.dtype for each in self._state.values())} if low else set()
        for phase, found in self.expected.items():
            errors = [
                each.relative(each.noise) for each in found.values() if each.size.norm and each.noise.norm
            ]
            usual = self._usual if phase in (LOSS, BUFFER) else statistics.median_low(errors or [0])
            self._usual = usual if phase == OUTPUT else self._usual
            for each in found.values():
                each.usual, each.other_dtypes = usual, {dtype for dtype in mixed if dtype.is_floating_point}

    def _keep(self, phase: str, spot: Spot, tensor: torch.Tensor) -> None:
        """Nothing writes to a gradient or a weight once it has been taken, so they need no copy."""
        value = tensor.detach() if phase in (GRADIENT, PARAMETER) else tensor.detach().clone()
        self.expected.setdefault(phase, {})[spot] = Expected(value)

    def _measure(self, phase: str, spot: Spot, tensor: torch.Tensor) -> None:
        """Where the two runs parted ways, or this one overflows, the parallel model should do as this one."""
        known = self.expected.get(phase, {}).get(spot)
        error = error_between(tensor.detach(), known.value) if known else Size(float("inf"), float("inf"))
        if error.peak == float("inf"):
            self._keep(phase, spot, _wider(tensor.detach()))
        else:
            self.expected[phase][spot].noise = error
        self.expected[phase][spot].dtype = tensor.dtype

    def perturb(self) -> bool:
        """Learn, once for each run, what a rounding of the weights does. It shows cancellation and kinks."""
        if self._is_perturbed:
            return False
        # NumPy's generator, since one of torch's would be taken for the model's own draws.
        self._is_perturbed, generator, own = True, np.random.default_rng(0), self._own[0]

        def measure(phase: str, spot: Spot, tensor: torch.Tensor) -> None:
            if (expected := self.expected.get(phase, {}).get(spot)) is not None:
                error = error_between(tensor.detach(), expected.value)
                expected.perturbed |= error if error.peak < float("inf") else Size()

        def moved(tensor: torch.Tensor) -> torch.Tensor:
            """Half of the elements go to a neighbouring number. No sign changes, and zeros stay."""
            if not tensor.is_floating_point():
                return tensor
            way = torch.as_tensor(generator.integers(-1, 3, tuple(tensor.shape), dtype=np.int8))
            return torch.nextafter(tensor, tensor * (1 + way * (way < 2))).where(tensor.isfinite(), tensor)

        for _ in range(_PERTURBATIONS):
            self._through(self._new_pass(replace(own, nudge=moved)), measure, moved)
        return True

    def adopt(self, phase: str, spot: Spot, tensor: torch.Tensor) -> None:
        """Go on from the parallel model's tensor, so that its rounding does not add up."""
        name = self.template.first_name.get(spot.name, spot.name)
        if phase == OUTPUT:
            self._outputs[spot] = tensor
        elif phase == GRADIENT and self.training.optimizer:
            self._gradients[name] = tensor
        elif phase in (PARAMETER, BUFFER):
            self._next[name] = tensor.to(self._state.get(name, tensor).dtype)

    def step(self) -> None:
        """Take the optimizer's step, after which the parameters are what is expected."""
        gradients = {
            name: self._gradients.get(name, self.expected[GRADIENT][Spot(name)].value)
            if sparse is None
            else sparse
            for name, sparse in self.last.has_gradient.items()
        }
        self.expected, self._gradients, self._outputs = {}, {}, {}
        own = self._stepped(False, dict(gradients))
        self._expect_weights(PARAMETER, self._stepped(True, gradients), own)
        self._next |= own

    def _stepped(self, is_precise: bool, gradients: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The weights after the step. It empties `gradients` as it goes, to save memory."""
        assert self.training.optimizer is not None
        parameters, optimizer = self._optimizers.get(is_precise) or ({}, None)
        trim_heap(elements := sum(each.numel() for each in self._state.values()))
        for name in dict.fromkeys(map(self.template.first_name.__getitem__, self.template.parameters)):
            weight = (_wider if is_precise else torch.clone)(self._next.get(name, self._state[name]))
            parameters.setdefault(
                name, torch.nn.Parameter(weight, name in self.template.trainable)
            ).data = weight
            if name in gradients:
                parameters[name].grad = gradients.pop(name).to(weight.dtype, copy=True)
        optimizer = optimizer or self.training.optimizer(iter(parameters.values()))
        self._optimizers[is_precise] = parameters, optimizer
        trim_heap(elements)
        optimizer.step()
        self._alive()
        weights = {name: each.detach() for name, each in parameters.items()}
        for each in parameters.values():
            each.grad, each.data = None, each.new_empty(0)
        trim_heap(elements)
        return weights

    def expect_as_given(self) -> None:
        """Expect the parameters and buffers before any step."""
        self.expected = {}
        parameters = {name: each for name, each in self._state.items() if name in self.template.parameters}
        buffers = {name: each for name, each in self._state.items() if name not in parameters}
        for phase, tensors in ((PARAMETER, parameters), (BUFFER, buffers)):
            self._expect_weights(phase, tensors, tensors)
        for each in self.expected.get(BUFFER, {}).values():
            if (low := self.training.compute_dtype) is not None and each.dtype.is_floating_point:
                each.usual, each.other_dtypes = torch.finfo(low).eps / 2, {low}

    def _expect_weights(
        self, phase: str, precise: dict[str, torch.Tensor], own: dict[str, torch.Tensor]
    ) -> None:
        self._is_perturbed = True
        for name, first in self.template.first_name.items():
            if first in own:
                self._keep(phase, Spot(name), precise[first])
                self._measure(phase, Spot(name), own[first])
