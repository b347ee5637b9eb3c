"""Plant one fault in one step of a running case, on the target's side, and measure how large it is.

The measure owes nothing to the oracle. An element's *size* is its magnitude, plus as much of its operands'
contributions as has cancelled. A contribution is an operand's element times the derivative by it.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from autotest._adapters import load_target
from autotest._adapters.dtensor.internals import frozen_copy
from autotest._core.objects.tree import leaves_of_type, map_leaves
from autotest._program.steps import Op

KINDS = ("scale", "one element", "swapped shards", "missing reduction", "NaN")
_CANDIDATES = 6  # elements whose size is worked out, of those that a fault moves furthest

Size = Callable[[int], float]


@dataclass
class Fault:
    step: int
    kind: str
    in_gradient: bool
    seed: int
    counts: bool = False  # it has moved some element by the threshold's share of its size
    dtype: str = ""
    note: str = ""

    def planted_in(self, op: Op) -> Op:
        return replace(op, target=lambda *args, **kwargs: _Site(self, op, (args, kwargs)).run())


def threshold(dtype: torch.dtype) -> float:
    return 0.1 if dtype.itemsize == 2 else 0.001


def _floats(node: Any) -> list[DTensor]:
    return [each for each in leaves_of_type(DTensor, node) if each.is_floating_point() and each.numel()]


def _whole(tensor: Any) -> torch.Tensor:
    with torch.no_grad():
        copy = frozen_copy(tensor) if isinstance(tensor, DTensor) else tensor.clone()
        return copy.full_tensor() if isinstance(copy, DTensor) else copy


def _like(tensor: DTensor, local: torch.Tensor, placement: Any) -> DTensor:
    return DTensor.from_local(
        local, tensor.device_mesh, [placement], shape=tensor.shape, stride=tensor.stride()
    )


class _Swap(torch.autograd.Function):
    """Gives `value` for `tensor`, and passes its gradient through `alter`."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor, value: list[DTensor], alter: Callable[[DTensor], DTensor]) -> Any:
        ctx.alter = alter
        return value[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return ctx.alter(gradients[0]), None, None


class _Site:
    """One call of the step that has the fault. All ranks make the same choices."""

    def __init__(self, fault: Fault, op: Op, arguments: Any) -> None:
        self.fault, self.op, self.arguments = fault, op, arguments
        self.autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        self.rng = random.Random(fault.seed)
        self.operands = {id(each): _whole(each) for each in leaves_of_type(DTensor, arguments)}
        self.incoming: dict[int, DTensor] = {}

    def run(self) -> Any:
        args, kwargs = self.arguments
        if self.fault.in_gradient:
            return self._with_wrong_gradient()
        result = self.op.target(*args, **kwargs)
        if not (results := _floats(result)):
            return result
        chosen = results[number := self.rng.randrange(len(results))]
        load_target("dtensor").read(chosen)  # so that a mask which it waits for is released in the end
        wrong = self._spoiled(chosen, lambda at: self._size(lambda outputs, _: outputs[number], at))
        if not any(chosen is each for each in _floats(self.arguments)):
            swapped = _Swap.apply(chosen, [wrong], lambda gradient: gradient)
            return map_leaves(lambda leaf: swapped if leaf is chosen else leaf, result)
        self.fault.counts &= wrong.placements == chosen.placements
        if self.fault.counts:
            chosen.to_local().detach().copy_(wrong.to_local())
        return result

    def _with_wrong_gradient(self) -> Any:
        if not (inputs := [each for each in _floats(self.arguments) if each.requires_grad]):
            return self.op.target(*self.arguments[0], **self.arguments[1])
        chosen = self.rng.choice(inputs)

        def derivative(outputs: list[torch.Tensor], operands: dict[int, torch.Tensor]) -> torch.Tensor:
            for number, gradient in self.incoming.items():
                operands[number] = _whole(gradient).double().requires_grad_()
            roots, seeds = zip(*((outputs[at], operands[at]) for at in self.incoming), strict=True)
            return torch.autograd.grad(roots, operands[id(chosen)], seeds, create_graph=True)[0]

        def alter(gradient: DTensor) -> DTensor:
            return self._spoiled(gradient, lambda at: self._size(derivative, at))

        hooked = _Swap.apply(chosen, [load_target("dtensor").copy(chosen.detach())], alter)
        args, kwargs = map_leaves(lambda leaf: hooked if leaf is chosen else leaf, self.arguments)
        result = self.op.target(*args, **kwargs)
        for number, each in enumerate(_floats(result)):
            if each.requires_grad:
                each.register_hook(lambda gradient, at=number: self._note(at, gradient))
        return result

    def _note(self, number: int, gradient: DTensor | None) -> None:
        if gradient is not None:
            self.incoming[number] = frozen_copy(gradient)  # type: ignore[assignment]

    def _size(self, of: Callable[..., torch.Tensor], at: int) -> float:
        """How much of the contributions to one element has cancelled."""
        operands = {
            key: each.double().requires_grad_() if each.is_floating_point() else each
            for key, each in self.operands.items()
        }
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            args, kwargs = map_leaves(
                lambda leaf: operands[id(leaf)].clone() if isinstance(leaf, DTensor) else leaf, self.arguments
            )
            results = leaves_of_type(torch.Tensor, self.op.reference(*args, **kwargs))
            element = of([each for each in results if each.is_floating_point()], operands).reshape(-1)[at]
            leaves = [each for each in operands.values() if each.requires_grad]
            if not element.requires_grad:
                return 0
            slopes = torch.autograd.grad(element, leaves, allow_unused=True, materialize_grads=True)
        parts = torch.cat([(slope * leaf).reshape(-1) for slope, leaf in zip(slopes, leaves, strict=True)])
        parts = parts.detach().nan_to_num(nan=0, posinf=0, neginf=0)
        return float(parts.abs().sum() - parts.sum().abs())

    def _spoiled(self, tensor: DTensor, cancelled: Size) -> DTensor:
        """A copy with the fault, if that moves an element far enough. Otherwise a faithful copy."""
        fault, right = self.fault, _whole(tensor).double()
        flat, share = right.reshape(-1), threshold(self.autocast or tensor.dtype)

        def size(at: int) -> float:
            return abs(flat[at].item()) + cancelled(at)

        with torch.no_grad():
            copy: Any = frozen_copy(tensor)
            wrong = self._with_fault(copy, right, size)
            got = _whole(wrong).double().reshape(-1)
        dist.broadcast(got, 0)  # a missing reduction leaves each rank with another tensor
        moved = (got - flat).abs().nan_to_num(nan=math.inf).masked_fill(~flat.isfinite(), 0)
        for at in (moved / flat.abs()).nan_to_num(nan=0).argsort(descending=True)[:_CANDIDATES].tolist():
            if moved[at] > 0 and moved[at] >= share * (measure := size(at)):
                fault.counts, fault.dtype = True, str(self.autocast or tensor.dtype).removeprefix("torch.")
                fault.note = (
                    f"{flat[at]:.6g} became {got[at]:.6g} at size {measure:.3g}, in {tensor.placements[0]}"
                )
                return wrong
        return copy

    def _with_fault(self, tensor: DTensor, right: torch.Tensor, size: Size) -> DTensor:
        """A scale or one element is off by one to three times the threshold."""
        kind, rng, [placement], local = self.fault.kind, self.rng, tensor.placements, tensor.to_local()
        error = threshold(self.autocast or tensor.dtype) * 3 ** rng.random() * rng.choice((-1, 1))
        wrong, at = right.clone(memory_format=torch.contiguous_format), rng.randrange(right.numel())
        if kind == "scale":
            return _like(tensor, (local.double() * (1 + error)).to(local.dtype), placement)
        if kind == "missing reduction" and placement.is_partial():
            if rng.random() < 0.5:
                return _like(tensor, local, Replicate())
            return _like(tensor, local * (dist.get_rank() == 0), placement)
        if kind == "swapped shards" and type(placement) is Shard:
            first = -(-right.shape[placement.dim] // dist.get_world_size())
            wrong = right.roll(first, placement.dim)
        elif kind in ("one element", "NaN"):
            wrong.view(-1)[at] += error * size(at) if kind == "one element" else math.nan
        if placement in (Partial("sum"), Partial("avg")):
            change = (wrong - right).where(right.isfinite(), 0)
            has_it = placement.reduce_op == "avg" or dist.get_rank() == 0  # type: ignore[attr-defined]
            return _like(tensor, (local + change).to(local.dtype) if has_it else local, placement)
        whole = DTensor.from_local(wrong.to(tensor.dtype), tensor.device_mesh, [Replicate()])
        return whole.redistribute(placements=[placement]) if hasattr(placement, "dim") else whole
