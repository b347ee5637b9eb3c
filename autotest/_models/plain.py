"""The plain side, on rank 0: the model as it is, and a copy in a higher precision."""

import copy
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from autotest._models.errors import Expected, Size, error_between
from autotest._models.layers import (
    BUFFER,
    EARLY_GRADIENT,
    GRADIENT,
    LOSS,
    OUTPUT,
    PARAMETER,
    Key,
    call,
    watching,
)
from autotest._models.losses import Loss
from autotest._oracle.closeness import is_half
from autotest._program.modules import named_tensors
from autotest._program.replay import is_inexact, overwrite
from autotest._program.tree import map_leaves
from autotest._proxy.running import UsageError

Take = Callable[[str, Key, torch.Tensor], None]
_PERTURBATIONS = 6


@dataclass(frozen=True)
class Training:
    """What the user does with a model, on both sides."""

    loss: Loss
    optimizer: Callable[[Any], Any] | None
    before_step: Callable[[torch.nn.Module], Any] | None


def _wider(tensor: Any) -> Any:
    if not isinstance(tensor, torch.Tensor) or not is_inexact(tensor.dtype):
        return tensor
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.to(torch.float32 if is_half(tensor.dtype) else torch.float64)


def copied(inputs: Any) -> Any:
    return map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, torch.Tensor) else leaf, inputs)


class Plain:
    """The reference of `check_model`. After each phase, `expected` has what that phase should give."""

    def __init__(
        self, model: torch.nn.Module, inputs: Any, training: Training, alive: Callable[[], None]
    ) -> None:
        """`alive` tells the supervisor that the run is getting on."""
        self.model, self.inputs, self.training, self._alive = model, inputs, training, alive
        self.precise = copy.deepcopy(model)._apply(_wider)
        self._precise_inputs = map_leaves(_wider, inputs)
        self.is_wider = True
        self.expected: dict[str, dict[Key, Expected]] = {}
        self._followed: dict[Key, torch.Tensor] | None = (
            None  # in a backward run: the parallel model's outputs
        )
        self._accepted: dict[Key, torch.Tensor] = {}
        self._optimizers: list[Any] = []
        self._buffers: dict[str, torch.Tensor] = {}  # as the step found them
        self._usual = 0.0  # of the outputs
        self._is_perturbed = False

    def forward(self) -> dict[str, list[int]]:
        """Expect the outputs. Returns the shapes of the model's own, by path."""
        self._buffers = {name: each.clone() for name, each in self.model.named_buffers()}
        self._followed, self._accepted = None, {}
        self._run()
        outputs = self.expected.get(OUTPUT, {})
        if not any(not name for name, _ in outputs):
            raise UsageError("check_model: the model's output has no tensor, so there is nothing to compare")
        return {path: list(each.value.shape) for (name, path), each in outputs.items() if not name}

    def backward(self) -> None:
        """Expect the loss, the gradients and the buffers.

        Each submodule's output is replaced by the parallel model's, which was judged. So a ReLU near zero
        goes the same way on all sides, and the gradients differ only by what backward does.
        """
        self._followed = self._accepted
        self._run()

    def _run(self) -> None:
        """One pass of each model. Only the precise one's tensors are kept."""
        self.expected, self._is_perturbed = {}, False
        try:
            self._pass(self.precise, self._precise_inputs, self._keep)
        except Exception:
            if not self.is_wider or self._optimizers:
                raise
            # It may have constants in its own dtype. If the fault is another, it is raised again.
            self.is_wider, self.precise, self._precise_inputs = False, copy.deepcopy(self.model), self.inputs
            self.expected = {}
            self._pass(self.precise, self._precise_inputs, self._keep)
        self._pass(self.model, self.inputs, self._measure)
        for part, found in self.expected.items():
            errors = [
                each.relative(each.noise) for each in found.values() if each.size.norm and each.noise.norm
            ]
            usual = self._usual if part in (LOSS, BUFFER) else statistics.median_low(errors or [0])
            self._usual = usual if part == OUTPUT else self._usual
            for each in found.values():
                each.usual = usual

    def _keep(self, part: str, key: Key, tensor: torch.Tensor) -> None:
        self.expected.setdefault(part, {})[key] = Expected(tensor.detach().clone())

    def _error(self, part: str, key: Key, tensor: torch.Tensor) -> tuple[Expected, Size]:
        """Where the two runs parted ways, as a router may make them, the plain one counts."""
        known = self.expected.get(part, {}).get(key)
        if known is None or known.value.shape != tensor.shape:
            self._keep(part, key, _wider(tensor))
        return self.expected[part][key], error_between(tensor.detach(), self.expected[part][key].value)

    def _measure(self, part: str, key: Key, tensor: torch.Tensor) -> None:
        expected, error = self._error(part, key, tensor)
        expected.dtype, expected.noise = tensor.dtype, error
        if error.peak == float("inf"):  # it overflows, and then so should the parallel model
            self._keep(part, key, _wider(tensor))
            self.expected[part][key].dtype = tensor.dtype

    def perturb(self) -> bool:
        """Learn, once for each run, what a rounding of the weights does. It shows cancellation and kinks."""
        if self._is_perturbed:
            return False
        self._is_perturbed, generator = True, torch.Generator().manual_seed(0)

        def measure(part: str, key: Key, tensor: torch.Tensor) -> None:
            if (expected := self.expected.get(part, {}).get(key)) is not None:
                error = error_between(tensor.detach(), expected.value)
                expected.perturbed |= error if error.peak < float("inf") else Size()

        def moved(tensor: torch.Tensor) -> torch.Tensor:
            """Half of the elements go to a neighbouring number. No sign changes, and zeros stay."""
            if not tensor.is_floating_point():
                return tensor
            way = torch.randint(-1, 3, tensor.shape, generator=generator, dtype=torch.int8)
            return torch.nextafter(tensor, tensor * (1 + way * (way < 2))).where(tensor.isfinite(), tensor)

        for _ in range(_PERTURBATIONS):
            perturbed = copy.deepcopy(self.model)
            for weight in perturbed.parameters():
                weight.data = moved(weight.data)
            self._pass(perturbed, self.inputs, measure, moved)
        return True

    def _pass(
        self, model: torch.nn.Module, inputs: Any, take: Take, moved: Callable[..., Any] = torch.detach
    ) -> None:
        model.zero_grad()
        for name, buffer in model.named_buffers():
            buffer.data = self._buffers.get(name, buffer).to(buffer.dtype, copy=True)
        state, running = torch.get_rng_state(), [""]

        def inside(name: str) -> None:
            if not torch.equal(state, torch.get_rng_state()):
                kind = type(model.get_submodule(running[0])).__name__
                raise UsageError(
                    f"check_model: {kind} {running[0]!r} draws random numbers, as active dropout does, so "
                    "the two sides cannot agree; call model.eval() first, or set its dropout to 0"
                )
            running[0] = name
            self._alive()

        def see(key: Key, tensor: torch.Tensor) -> None:
            if self._followed is None:
                take(OUTPUT, key, tensor)
            elif key in self._followed and not tensor.is_leaf and self._followed[key].shape == tensor.shape:
                overwrite(tensor, moved(self._followed[key]))

        with watching(dict(model.named_modules()), see, inside):
            output = call(model, copied(inputs))
        if self._followed is None:
            return
        loss = self.training.loss.of_plain(output)
        if self.training.loss.function:  # any other is an output, or made up
            take(LOSS, (LOSS, ""), loss)
        if loss.requires_grad:
            order = _backward(model, loss)
            if before_step := self.training.before_step:
                _take_gradients(order, partial(take, EARLY_GRADIENT))
                before_step(model)
            _take_gradients(order, partial(take, GRADIENT))
        for name, buffer in model.named_buffers(remove_duplicate=False):
            take(BUFFER, (name, ""), buffer)

    def adopt(self, part: str, key: Key, tensor: torch.Tensor) -> None:
        """Go on from the parallel model's tensor, so that its rounding does not add up."""
        if part == OUTPUT:
            self._accepted[key] = tensor
            return
        for model in (self.model, self.precise):
            own = named_tensors(model)[key[0]]
            if part != GRADIENT:
                own.data.copy_(tensor)
            elif own.grad is not None and not own.grad.is_sparse:
                own.grad.copy_(tensor)

    def step(self) -> None:
        """Take the optimizer's step, after which the parameters are what is expected."""
        assert self.training.optimizer is not None
        models = self.precise, self.model
        self._optimizers = self._optimizers or [self.training.optimizer(each.parameters()) for each in models]
        self.expected, self._followed, self._accepted = {}, None, {}
        for optimizer in self._optimizers:
            optimizer.step()
            self._alive()
        self.expect_weights(PARAMETER)

    def expect_weights(self, *parts: str) -> None:
        self.expected, self._is_perturbed = {}, True
        for model, take in ((self.precise, self._keep), (self.model, self._measure)):
            for name, tensor in named_tensors(model).items():
                if (part := PARAMETER if isinstance(tensor, torch.nn.Parameter) else BUFFER) in parts:
                    take(part, (name, ""), tensor)


def _backward(model: torch.nn.Module, loss: torch.Tensor) -> dict[str, torch.Tensor]:
    """Run backward, and give the parameters in the order in which it reached their layers."""
    parameters = {
        name: each for name, each in model.named_parameters(remove_duplicate=False) if each.requires_grad
    }
    reached: dict[int, int] = {}

    def note(parameter: torch.Tensor) -> None:
        reached.setdefault(id(parameter), len(reached))

    hooks = [each.register_post_accumulate_grad_hook(note) for each in parameters.values()]
    loss.backward()
    for hook in hooks:
        hook.remove()

    def position(name: str) -> int:
        """A layer's weight comes before its bias, whichever autograd finishes first."""
        owner = model.get_submodule(name.rpartition(".")[0])
        mates = [parameters[name]] if owner._modules else owner.parameters()
        return min(reached.get(id(each), len(reached)) for each in mates)

    return {name: parameters[name] for name in sorted(parameters, key=position)}


def _take_gradients(parameters: dict[str, torch.Tensor], take: Callable[[Key, torch.Tensor], None]) -> None:
    for name, each in parameters.items():
        take((name, ""), torch.zeros_like(each) if each.grad is None else each.grad.to_dense())
