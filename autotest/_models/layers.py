"""A model's submodules and tensors under the plain model's names, and their outputs as forward runs."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from autotest._program.modules import named_tensors
from autotest._program.tree import leaves

Key = tuple[str, str]  # a qualified name, and which call and which part of its output
OUTPUT, LOSS, GRADIENT, BUFFER, PARAMETER = "output", "loss", "gradient", "buffer", "parameter"
EARLY_GRADIENT = "gradient ahead of before_step"
_WRAPPERS = ("module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod")


def plain_names(model: torch.nn.Module) -> set[str]:
    return {name for name, _ in model.named_modules(remove_duplicate=False)} | set(named_tensors(model))


def _unwrapped(name: str, model: torch.nn.Module, known: Collection[str]) -> str:
    """The name without the parts that wrappers added: torch's, and any that holds just one module."""
    kept: list[str] = []
    owner: Any = model
    for part in filter(None, name.split(".")):
        children = owner._modules
        wraps = part in children and (part in _WRAPPERS or len(children) == 1)
        if not wraps or ".".join([*kept, part]) in known:
            kept.append(part)
        owner = children.get(part)
    return ".".join(kept)


def modules_of(model: torch.nn.Module, known: Collection[str]) -> dict[str, torch.nn.Module]:
    """A wrapper speaks for what it wraps, as its output is the one that the model goes on with."""
    found: dict[str, torch.nn.Module] = {}
    for name, module in model.named_modules():
        found.setdefault(_unwrapped(name, model, known), module)
    return found


def tensors_of(model: torch.nn.Module, known: Collection[str]) -> dict[str, torch.Tensor]:
    """Parameters and buffers. A tied one is there under each of its names."""
    return {_unwrapped(name, model, known): tensor for name, tensor in named_tensors(model).items()}


@contextmanager
def watching(
    modules: dict[str, torch.nn.Module], take: Callable[[Key, Any], None], inside: Callable[[str], None]
) -> Iterator[None]:
    """`take` gets each output as its module returns, and `inside` hears which module is running.

    The hooks are gone before backward, so what a checkpoint computes again is not seen twice.
    """
    calls, stack = Counter[str](), [""]

    def enter(name: str, *_: Any) -> None:
        stack.append(name)
        inside(name)

    def leave(name: str, _: Any, __: Any, output: Any) -> None:
        calls[name] += 1
        call = f" of call {calls[name]}" * (calls[name] > 1)
        for path, leaf in leaves(output):
            if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided:
                take((name, path + call), leaf)
        stack.pop()
        inside(stack[-1])

    with ExitStack() as hooks:
        for name, module in modules.items():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(partial(enter, name), prepend=True))
                hooks.enter_context(module.register_forward_hook(partial(leave, name)))
        yield


def call(model: torch.nn.Module, inputs: Any) -> Any:
    return model(**inputs) if isinstance(inputs, dict) else model(*inputs)
