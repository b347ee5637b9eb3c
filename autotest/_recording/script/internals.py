"""The private APIs of torch that the probe's own machinery needs. Those of wrappers are in `trainers/`."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch

from autotest._recording.script.events import Ranks

F = TypeVar("F", bound=Callable[..., Any])
_LIBRARY: list[torch.library.Library] = []  # its kernels go when it does


@contextmanager
def unobserved() -> Iterator[None]:
    """Selective checkpointing and FLOP counters count each op that their mode sees."""
    core = torch._C
    with (
        core.DisableTorchFunction(),
        core._DisableTorchDispatch(),
        core._DisableFuncTorch(),
        core._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


def is_transformed() -> bool:
    """Under `torch.func`, a module's weights and arguments are stand-ins."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def _skip(function: Any, with_callees: bool) -> None:
    frames: Any = torch._C._dynamo.eval_frame
    actions = frames._FrameAction
    strategy = frames._FrameExecStrategy(actions.SKIP, actions.SKIP if with_callees else actions.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)


def hidden_from_dynamo(function: F) -> F:
    """As `torch.compiler.disable`, whose import of dynamo would take seconds."""
    _skip(function, with_callees=True)
    vars(function)["_torchdynamo_disable"] = True
    return function


def transparent_to_dynamo(function: F) -> F:
    """Dynamo compiles what it calls, as if it were not there."""
    _skip(function, with_callees=False)
    return function


def is_rehearsal(devices: Collection[torch.device]) -> bool:
    """No kernel runs while DTensor works out a shape, or while a device's graph is captured."""
    if torch._C._meta_in_tls_dispatch_include() or torch._C._get_dispatch_mode(
        torch._C._TorchDispatchModeKey.FAKE
    ):
        return True
    modules = (torch.get_device_module(device.type) for device in devices if device.type != "cpu")
    return any(getattr(module, "is_current_stream_capturing", bool)() for module in modules)


def _register(op: Any, kernel: Callable[..., Any], key: str) -> None:
    _LIBRARY[:] = _LIBRARY or [torch.library.Library("aten", "IMPL")]
    _LIBRARY[0].impl(op, transparent_to_dynamo(kernel), key, with_keyset=True)


def replace_composite(op: Any, kernel: Callable[..., Any]) -> None:
    """For each back end by its name, since a composite op's own kernel goes before one for `Autograd`."""
    keys = torch._C.DispatchKey.__members__
    for back_end in (name for name in keys if f"Sparse{name}" in keys):
        if torch._C._parse_dispatch_key(key := f"Autograd{back_end}") is not None:
            _register(op, kernel, key)


def around(op: Any, before: Callable[..., Any], after: Callable[..., Any] = lambda *_: None) -> None:
    """Hook an op that has no kernel for `BackendSelect`. Unlike a mode, it changes no other op's path."""
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        before(op, args)
        result = op.redispatch(keys & below, *args, **kwargs)
        after(op, args, result)
        return result

    _register(op, kernel, "BackendSelect")


def collective_counts() -> dict[Ranks, int]:
    """How many collectives and messages this rank has begun, by the ranks of each group."""
    counts: dict[Ranks, int] = {}
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        for group, ranks in torch.distributed.distributed_c10d._world.pg_group_ranks.items():
            members = tuple(sorted(ranks))
            with suppress(RuntimeError, AttributeError):  # it is not counted, or this rank is no member
                count = group._get_sequence_number_for_group() if len(ranks) > 1 else 0  # type: ignore[attr-defined]
                counts[members] = counts.get(members, 0) + count
    return counts
