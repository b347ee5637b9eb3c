"""Every private torch API that `check_model` uses. `tests/e2e/test_private_apis.py` watches them."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode


def in_backward() -> bool:
    """A forward pass that runs now is a checkpoint's recomputation."""
    return torch._C._current_graph_task_id() != -1


def is_fake(tensor: Any) -> bool:
    """DDP runs the parts of a compiled graph on tensors without values, while it compiles them."""
    return fake_tensor.is_fake(tensor)


def in_shape_inference() -> bool:
    """A pipeline first runs its stages on made-up tensors, to learn the shapes of their messages."""
    frame, functions = inspect.currentframe(), set()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == "torch.distributed.pipelining.stage":
            functions.add(frame.f_code.co_name)
    return bool(functions) and not any(name.endswith("_one_chunk") for name in functions)


def next_node_number() -> int:
    """Autograd numbers its nodes in the order in which they are made."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def hooks_of(tensor: torch.Tensor) -> list[dict[int, Any]]:
    """The dicts from which autograd calls the tensor's hooks."""
    return [
        hooks for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if hooks is not None
    ]


def version_kept(tensor: torch.Tensor) -> AbstractContextManager[None]:
    """Autograd does not count the writes within, which must go to other memory than the tensor's own."""
    return torch.autograd._unsafe_preserve_version_counter(tensor)


def takes_cpu_data(tensor: torch.Tensor) -> bool:
    """Whether a CPU tensor can be assigned to its `.data`."""
    return torch._has_compatible_shallow_copy_type(tensor, torch.empty(0))


def has_backward_pre_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_pre_hooks)


def is_compiled(module: torch.nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


@contextmanager
def around_calls(module: Any, enter: Callable[..., None], leave: Callable[..., None]) -> Iterator[None]:
    """Forward hooks that run outside all others. `Module.compile` would take ordinary ones into its graph."""
    if (compiled := module._compiled_call_impl) is None:
        with (
            module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True),
            module.register_forward_hook(leave),
        ):
            yield
        return

    def call(*args: Any, **kwargs: Any) -> Any:
        enter(module, args, kwargs)
        leave(module, args, output := compiled(*args, **kwargs))
        return output

    module._compiled_call_impl = call
    try:
        yield
    finally:
        module._compiled_call_impl = compiled


class WatchingMode(TorchDispatchMode):
    """A dispatch mode under which `torch.compile` compiles as it does without one."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


class ModelOnlyMode(WatchingMode):
    """One that need not see our copies. Others learn from those what compiled code has read and made."""


@contextmanager
def unwatched() -> Iterator[None]:
    """Leaves the innermost `ModelOnlyMode`s meanwhile, which make each small op several times slower."""
    modes = []
    while (count := torch._C._len_torch_dispatch_stack()) and isinstance(
        torch._C._get_dispatch_stack_at(count - 1), ModelOnlyMode
    ):
        modes.append(torch._C._pop_torch_dispatch_stack(None))
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_dispatch_stack(mode)


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of an aten op by name, with the defaults filled in."""
    parameters = op._schema.arguments
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs
