"""Dual modules and optimizers.

They are the ordinary objects with dual tensors inside, so each op that they call is a step of its own,
and both sides start from the same weights.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from autotest import sbp as sbps
from autotest._core.objects.modules import named_tensors, with_tensors
from autotest._core.objects.tree import map_leaves
from autotest._proxy.case import required_case, running_case
from autotest._proxy.tensors.arguments import resolved
from autotest._proxy.tensors.tensor import DualTensor, dual_copy, one_side, side_of


class DualModule(torch.nn.Module):
    """Mixed into a module's class once its parameters and buffers are dual tensors."""

    @property
    def reference(self) -> torch.nn.Module:
        """A plain module on the reference's own tensors."""
        return self._side("reference")

    @property
    def target(self) -> torch.nn.Module:
        """A plain module on the target's own tensors."""
        return self._side("target")

    def _side(self, side: str) -> torch.nn.Module:
        return with_tensors(
            self, {name: one_side(tensor, side) for name, tensor in named_tensors(self).items()}
        )

    def to_global(self, placement: Any = None, sbp: Any = None) -> "DualModule":
        """Lay out the parameters, in place. One that lacks a split dimension is broadcast, as are buffers."""
        case = required_case("to_global")
        placement, given = case.requested_layout(placement, sbp)
        parameters = list(self.parameters())
        most = max(parameters, key=lambda each: each.ndim, default=None)
        for parameter in parameters:
            fitting = given and tuple(
                sbp
                if sbp.kind != "split" or parameter is most or -parameter.ndim <= sbp.dim < parameter.ndim
                else sbps.broadcast
                for sbp in given
            )
            case.lay_out(case.value_of(parameter), placement, fitting)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (case := running_case()) is None:
            return super().__call__(*args, **kwargs)
        args, kwargs = resolved(self.forward, args, kwargs)
        with case.rejecting():
            return super().__call__(*args, **kwargs)


class DualOptimizer:
    """Mixed into the class of an optimizer whose parameters are dual tensors."""

    @property
    def reference(self) -> Any:
        """A plain optimizer on the reference's own tensors."""
        return side_of(self, "reference")

    @property
    def target(self) -> Any:
        """A plain optimizer on the target's own tensors."""
        return side_of(self, "target")


@cache
def _mixed(mixin: type, plain: type) -> type:
    return type(plain.__name__, (mixin, plain), {"plain_class": plain, "__module__": plain.__module__})


def mix_in(mixin: type, instance: Any) -> Any:
    if not isinstance(instance, mixin):
        kind: Any = type(instance)
        instance.__class__ = _mixed(mixin, getattr(kind, "plain_class", kind))
    return instance


def make_dual(module: torch.nn.Module) -> Any:
    """Turn the module's tensors into dual ones, in place. Tied weights stay tied."""
    duals: dict[int, tuple[torch.Tensor, DualTensor]] = {}
    for part in module.modules():
        mix_in(DualModule, part)
        for name, tensor in (*part._parameters.items(), *part._buffers.items()):
            if tensor is None or isinstance(tensor, DualTensor) or torch.nn.parameter.is_lazy(tensor):
                continue
            if id(tensor) not in duals:
                dual = dual_copy(tensor)
                dual._is_param = isinstance(tensor, torch.nn.Parameter)  # type: ignore[attr-defined]
                duals[id(tensor)] = tensor, dual
            setattr(part, name, duals[id(tensor)][1])
    return module


def construct(kind: type, args: Any, kwargs: dict[str, Any]) -> Any:
    """An instance of a module or optimizer class, made inside a case."""
    case = required_case(kind.__name__)
    args, kwargs = resolved(kind, args, kwargs)
    kwargs.pop("device", None)
    if issubclass(kind, torch.nn.Module):
        with case.rejecting():
            return make_dual(kind(*args, **kwargs))

    def dual_parameters(leaf: Any) -> Any:
        if isinstance(leaf, Iterator):
            return map_leaves(dual_parameters, list(leaf))
        return case.handle(case.value_of(leaf)) if isinstance(leaf, torch.Tensor) else leaf

    args, kwargs = map_leaves(dual_parameters, (args, kwargs))
    with case.rejecting():
        return mix_in(DualOptimizer, kind(*args, **kwargs))
