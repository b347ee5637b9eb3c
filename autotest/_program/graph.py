"""A recorded program as one step, for a compiler, and what a compiled step looks like to a script."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autotest._program.replay import overwrite, run_call
from autotest._program.steps import Call, Var, variables

GRAPH = "compiled graph"  # the op of a finding that no single step shows
_HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Compiled:
    """The target's side of a step that goes through a backend."""

    run: Callable[..., Any]
    backend: Any
    original: Any = None  # the target's side as it was, for a single op

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)


class _NoHalves(TorchDispatchMode):
    """Turns each cast to half precision into one to float32."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and kwargs.get("dtype") in _HALVES:
            kwargs = {**kwargs, "dtype": torch.float32}
        return func(*args, **(kwargs or {}))


@dataclass(eq=False)
class Graph:
    """Calling it runs the reference, which gives the `outputs` and then the `exposed` results as made."""

    steps: list[Call]
    inputs: list[Var]
    outputs: list[Var]
    copied: list[Var]  # inputs that it writes to; AOTAutograd cannot differentiate that for a subclass
    roots: list[Var]  # the outputs that backward starts from
    unused: list[Var]  # outputs that require a gradient and get none; all further outputs are detached
    exposed: list[Var]  # results that have more than one right value
    uninitialised: list[Var]  # uninitialised memory, which both sides fill with zeros
    dtypes: dict[Var, torch.dtype]
    open_gradients: bool = False  # there is more than one right gradient
    chosen: dict[Var, torch.Tensor] = field(default_factory=dict)  # what the compiled run made of `exposed`
    eager: dict[Any, torch.Tensor] = field(default_factory=dict)  # the target's results, found right, by key
    unrounded: frozenset[int] | None = None  # with a set, it runs in float32 and rounds after the other steps

    @property
    def has_halves(self) -> bool:
        return any(dtype in _HALVES for dtype in self.dtypes.values())

    @property
    def is_random(self) -> bool:
        return any(step.draw is not None for step in self.steps)

    def is_detached(self, output: Var) -> bool:
        return output not in self.roots and output not in self.unused

    def __call__(self, *given: torch.Tensor) -> list[torch.Tensor]:
        wide = self.unrounded is not None
        tensors = {
            var: tensor.float() if wide and tensor.dtype in _HALVES else tensor
            for var, tensor in zip(self.inputs, given, strict=True)
        }
        tensors |= {var: tensors[var].clone() for var in self.copied}
        with torch.random.fork_rng(devices=[]):
            exposed = dict(each for at in range(len(self.steps)) for each in self._run(at, tensors))
        for var, tensor in zip(self.inputs, given, strict=True):
            if wide and var not in self.copied and any(var in step.changed for step in self.steps):
                overwrite(tensor, tensors[var])
        results = [
            (var, tensors[var].detach() if self.is_detached(var) else tensors[var]) for var in self.outputs
        ]
        results += [(var, exposed[var]) for var in self.exposed]
        return [tensor.to(self.dtypes[var]) if wide else tensor for var, tensor in results]

    def _run(self, at: int, tensors: dict[Var, torch.Tensor]) -> Iterator[tuple[Var, torch.Tensor]]:
        step = self.steps[at]
        with nullcontext() if self.unrounded is None else _NoHalves():
            run_call(step, tensors)
        written = [var for var in step.writes if var in tensors]
        for var in written:
            if var in self.uninitialised and var in variables(step.result):
                tensors[var].data.zero_()
            if self.unrounded is not None and at not in self.unrounded and self.dtypes[var] in _HALVES:
                overwrite(tensors[var], tensors[var].detach().to(self.dtypes[var]))
        open_results = [var for var in variables(step.outcome) if var in self.exposed]
        if self._went_another_way(step, open_results, tensors):
            for var in open_results:
                overwrite(tensors[var], self.chosen[var])
        yield from ((var, tensors[var].detach().clone()) for var in open_results)

    def _went_another_way(self, step: Call, results: list[Var], tensors: dict[Var, torch.Tensor]) -> bool:
        """With the same indices, an op such as `max` has no excuse for other values."""
        if not all(var in self.chosen and self.chosen[var].shape == tensors[var].shape for var in results):
            return False
        indices = [var for var in results if tensors[var].dtype is torch.int64]
        same = bool(indices) and all(torch.equal(tensors[var], self.chosen[var]) for var in indices)
        return step.draw is not None or not same
