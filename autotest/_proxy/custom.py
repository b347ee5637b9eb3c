"""`dual`, which makes the user's own code dual."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from autotest._catalog.names import op_name
from autotest._core.objects.modules import (
    SHARED,
    TARGETS_OWN,
    call_first,
    holding,
    named_tensors,
    plain_attributes,
    with_tensors,
)
from autotest._core.objects.nests import LOOK_INSIDE, Copier
from autotest._program.steps import Op
from autotest._proxy.calls.objects import DualObject, call_custom
from autotest._proxy.case import running_case
from autotest._proxy.modules import DualModule, make_dual, mix_in
from autotest._proxy.namespace import unproxied
from autotest._proxy.tensors.arguments import resolved
from autotest._proxy.tensors.tensor import DualTensor, dual_copy, one_side
from autotest._proxy.user_code.module_state import module_state

__all__ = ["dual"]


class _WholeModule(DualModule):
    """A module whose call is one step, in which each side runs its own code on its own tensors."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if running_case() is None:
            return self.reference(*args, **kwargs)
        op = Op(op_name(self.plain_class), call_first, call_first, custom=True, compare=self._compare)  # type: ignore[arg-type]
        args, kwargs = resolved(self.forward, args, kwargs, nested=False)
        return call_custom(op, (self, *args), kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name != "training" and not name.startswith("_") and name in vars(self):
            vars(self)[TARGETS_OWN] = {**vars(self).get(TARGETS_OWN, {}), name: SHARED}

    def _side(self, side: str) -> torch.nn.Module:
        state = module_state(self)
        own = Copier(lambda node: one_side(node, side) if isinstance(node, DualTensor) else LOOK_INSIDE)
        return holding(state.modules[side], own(dict(state)))


def _dual_module(reference: Any, target: Any, compare: Any, origins: Any = None) -> torch.nn.Module:
    if not isinstance(target, torch.nn.Module):
        raise TypeError(f"dual: the reference is a module, so the target must be one too, got {target!r}")
    ours, theirs = (
        {name: tuple(tensor.shape) for name, tensor in named_tensors(m).items()} for m in (reference, target)
    )
    if odd := sorted(name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name)):
        raise ValueError(
            f"dual: both modules must have the same parameters and buffers, but {odd[0]!r} is "
            f"{ours.get(odd[0], 'missing')} in one and {theirs.get(odd[0], 'missing')} in the other"
        )
    module = mix_in(_WholeModule, make_dual(with_tensors(reference, {})))
    vars(module).update(
        _compare=compare and _after_module(compare),
        _twin=(module if target is reference else target, origins),
    )
    return module


def _keeps_state(thing: Any) -> bool:
    """Whether it is an instance of the user's own class, of which each side needs its own."""
    return type(thing).__module__.partition(".")[0] not in (
        "builtins",
        "abc",
        "functools",
        "torch",
        "numpy",
    ) and not isinstance(thing, type)


def _after_module(compare: Callable[..., Any]) -> Callable[..., Any]:
    return lambda actual, expected, _, *args, **kwargs: compare(actual, expected, *args, **kwargs)


class _ModuleClass(DualObject):
    """What `dual` makes of a module class. Calling it gives a module whose call is one step."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = resolved(self.reference, args, kwargs)
        case = running_case()
        with case.rejecting() if case else nullcontext():
            reference = self.reference(*args, **kwargs)
        target = reference if self.target is self.reference else self.target(*args, **kwargs)
        origins = {"reference": (self.reference, args, kwargs), "target": (self.target, args, kwargs)}
        made = {"classes": origins, "attributes": plain_attributes(reference)}
        return _dual_module(reference, target, self._compare, made)


def dual(reference: Any = None, target: Any = None, *, compare: Callable[..., Any] | None = None) -> Any:
    """Make a function, class, module or custom op dual. Also works as a decorator.

    A call is one step: `reference` gets plain tensors and `target`, by default the same code, gets the
    target's own. `compare(actual, expected, *args, **kwargs)` replaces the comparison of the results. It
    gets whole, plain tensors and asserts on them.
    """
    if compare is not None and not callable(compare):
        raise TypeError(f"dual: compare must be callable, got {compare!r}")
    if reference is None:
        if target is not None or compare is None:
            raise TypeError("dual: reference must be a function, class or module, got None")
        return lambda decorated: dual(decorated, compare=compare)
    if isinstance(reference, DualObject):
        reference, target = reference.reference, reference.target if target is None else target
    reference = unproxied(reference)
    target = (
        reference
        if target is None
        else unproxied(target.target if isinstance(target, DualObject) else target)
    )
    if isinstance(reference, torch.Tensor):
        if target is not reference:
            raise TypeError("dual: a tensor takes no target; its target side is built from its elements")
        if case := running_case():
            return case.handle(case.value_of(reference))
        return reference if isinstance(reference, DualTensor) else dual_copy(reference)
    if isinstance(reference, torch.nn.Module):
        return _dual_module(reference, target, compare)
    if callable(reference) and not callable(target):
        raise TypeError(f"dual: the reference is callable, so the target must be too, got {target!r}")
    if isinstance(reference, str | bytes | int | float):
        raise TypeError(f"dual: reference must be a function, class or module, got {reference!r}")
    if target is reference and _keeps_state(reference):
        target = copy.deepcopy(reference)
    is_module_class = isinstance(reference, type) and issubclass(reference, torch.nn.Module)
    return (_ModuleClass if is_module_class else DualObject)(reference, target, compare=compare)
