"""What torch's own classes need while a case runs, where `__torch_function__` does not reach."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from autotest._draw.generators import resolve
from autotest._proxy.case import running_case
from autotest._proxy.custom import dual
from autotest._proxy.modules import make_dual
from autotest._proxy.tensors.tensor import DualTensor

_apply = vars(torch.autograd.Function)["apply"]
_train, _to = torch.nn.Module.train, torch.nn.Module.to


def _apply_as_one_step(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Left alone, it would run `forward` without gradients, and cut both sides' graphs."""
    if running_case() and any(isinstance(argument, DualTensor) for argument in args):
        return dual(cls.apply)(*args, **kwargs)
    return _apply.__get__(None, cls)(*args, **kwargs)


_apply_as_one_step.__name__ = "apply"

# The user's own module classes derive from the plain `Module`, as they are written outside any case.
_PATCHES: tuple[tuple[type, str, Any], ...] = (
    (torch.autograd.Function, "apply", classmethod(_apply_as_one_step)),
    (torch.nn.Module, "train", lambda self, mode=True: _train(self, resolve(mode, bool))),
    (torch.nn.Module, "to", lambda self, *args, **kwargs: _to(self, *resolve(args), **resolve(kwargs))),
    (torch.nn.Module, "to_global", lambda self, *args, **kwargs: make_dual(self).to_global(*args, **kwargs)),
)


@contextmanager
def patched(patches: Sequence[tuple[type, str, Any]]) -> Iterator[None]:
    """Each class has the attribute of that name for a while."""
    originals = [(owner, name, vars(owner).get(name)) for owner, name, _ in patches]
    for owner, name, patch in patches:
        setattr(owner, name, patch)
    try:
        yield
    finally:
        for owner, name, original in originals:
            if original is None:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def patched_torch() -> AbstractContextManager[None]:
    return patched(_PATCHES)
