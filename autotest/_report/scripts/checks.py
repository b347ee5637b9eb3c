"""The checks that repro scripts end with. A script copies those that it uses, so they need only torch."""

import base64
import collections.abc
import enum
import itertools
import operator
import zlib
from collections.abc import Callable
from typing import Any

import torch

from autotest._oracle.tensors.correlation import correlation

# Each target brings its own.
gather: Callable[[Any], torch.Tensor]
check_shard: Callable[[Any, torch.Tensor], None]
check_replicas: Callable[[Any], None]


def unpack(text: str, dtype: torch.dtype, shape: Any) -> torch.Tensor:
    return torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(text))), dtype=dtype).reshape(shape)


def holding(module: torch.nn.Module, tensors: dict[str, Any]) -> torch.nn.Module:
    """The module with these parameters and buffers. A buffer that `forward` replaces is written to."""
    slots = []
    for name, tensor in tensors.items():
        owner, key = module.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]
        slots.append((owner._parameters if key in owner._parameters else owner._buffers, key, tensor))
        slots[-1][0][key] = tensor

    def write_back(*_: Any) -> None:
        for slot, key, tensor in slots:
            if (now := slot[key]) is not tensor:
                tensor.detach().copy_(now)

    module.register_forward_hook(write_back)
    return module


def restored(kind: Any, items: list[Any], attributes: dict[str, Any], **options: Any) -> Any:
    """An instance with these items and attributes. Its class's own `__init__` does not run."""
    base: Any = next(
        each
        for each in kind.__mro__
        if each.__module__ in ("builtins", "types", "collections") and "__new__" in vars(each)
    )
    made = base.__new__(kind)
    if "maxlen" in options:
        base.__init__(made, items, options["maxlen"])
    elif "default_factory" in options:
        collections.defaultdict.__init__(made, options["default_factory"], items)
    elif isinstance(made, dict):
        for key, each in items:
            made[key] = each
    elif items:
        base.__init__(made, items)
    for name, each in attributes.items():
        object.__setattr__(made, name, each)
    return made


def read_iterators(result: Any, most: int = 1025) -> Any:
    """The result with a list of its first items in place of each iterator."""
    if hasattr(result, "__next__") or isinstance(result, collections.abc.MappingView):
        result = list(itertools.islice(result, max(most, operator.length_hint(result))))
    if type(result) in (list, tuple):
        return type(result)(map(read_iterators, result))
    if type(result) is dict:
        return {key: read_iterators(each) for key, each in result.items()}
    for name, each in list(getattr(result, "__dict__", {}).items()):
        if hasattr(each, "__next__") or isinstance(each, collections.abc.MappingView):
            vars(result)[name] = read_iterators(each)
    return result


def requires_grad(tensor: Any) -> bool:
    return not tensor.stop_gradient if hasattr(tensor, "stop_gradient") else tensor.requires_grad


def described(thing: Any) -> Any:
    """What kind of thing it is, and the names of its parts, in a form that both sides can share."""
    if isinstance(thing, torch.Tensor):
        return "a tensor", sorted(name for name in vars(thing) if not name.startswith("_"))
    if isinstance(thing, collections.abc.Mapping):
        return "a mapping", sorted(map(repr, thing))
    if isinstance(thing, list | tuple | collections.deque):
        return "a sequence", len(thing), getattr(thing, "_fields", None)
    if hasattr(thing, "__next__"):
        return "an iterator", operator.length_hint(thing)
    if hasattr(thing, "__dict__") or hasattr(thing, "__slots__"):
        names = [*getattr(thing, "__dict__", ()), *getattr(thing, "__slots__", ())]
        own = sorted(name for name in names if not name.startswith("_") and hasattr(thing, name))
        return type(thing).__name__, own, repr(thing) if isinstance(thing, enum.Enum | BaseException) else ""
    return thing.tolist() if hasattr(thing, "tolist") else thing


def check(actual: Any, expected: Any, atol: float | None = None, check_dtype: bool = True) -> None:
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), f"expected keys {list(expected)}, actual {list(actual)}"
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if hasattr(expected, "__array__") and not isinstance(expected, torch.Tensor):
        actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
    if isinstance(expected, list | tuple):
        assert len(actual) == len(expected), f"expected {len(expected)} results, actual {len(actual)}"
        for pair in zip(actual, expected, strict=True):
            check(*pair, atol, check_dtype)  # type: ignore[call-arg]
        return
    if isinstance(expected, torch.Tensor):
        assert isinstance(actual, torch.Tensor), f"expected {expected}, actual {actual}"
        assert actual.shape == expected.shape, f"expected shape {expected.shape}, actual {actual.shape}"
        assert actual.dtype == expected.dtype or not check_dtype, (
            f"expected {expected.dtype}, actual {actual.dtype}"
        )
        check_shard(actual, expected)  # noqa: F821
        actual, expected = gather(actual), expected.detach()  # noqa: F821
    elif not isinstance(expected, float | complex):
        assert (type(actual), actual) == (type(expected), expected), (
            f"expected {expected!r}, actual {actual!r}"
        )
        return
    close: Any = {"rtol": 0, "atol": atol} if atol is not None else {"rtol": 0.05, "atol": 0.05}
    message = f"\nexpected {expected}\nactual   {actual}\n"
    torch.testing.assert_close(
        actual, expected, **close, equal_nan=True, check_dtype=False, msg=lambda why: message + why
    )  # type: ignore[arg-type]


def check_correlation(actual: Any, expected: Any, least: float) -> None:
    actual = gather(actual) if isinstance(actual, torch.Tensor) else torch.as_tensor(actual)  # noqa: F821
    found = correlation(actual, torch.as_tensor(expected))
    message = f"expected a correlation of {least} or more, actual {found}"
    assert found >= least, f"{message}\nexpected {expected}\nactual   {actual}"


def compiled(sharded: bool, function: Any, backend: Any) -> Any:
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=False) if sharded else function


def follow(sharded: bool, seen: dict[Any, Any], name: str, result: Any, nearest: Any = None) -> None:
    """Of several right answers, the plain run takes the sharded run's, or the `nearest` right one."""
    if sharded:
        seen[name] = gather(result).clone()  # noqa: F821
    elif name in seen and seen[name].shape == result.shape:
        result.data.copy_(nearest(seen[name], result.detach()) if nearest else seen[name])


def follow_gradient(sharded: bool, seen: dict[Any, Any], name: str, source: Any, nearest: Any) -> None:
    """The same for the gradient that `source` gets."""

    def hook(gradient: Any) -> Any:
        if sharded:
            seen[name] = gradient
        elif seen.get(name) is not None and gradient is not None and gradient.numel():
            with torch.no_grad():
                return nearest(gather(seen[name]), gradient)  # noqa: F821
        return None

    if source.requires_grad:
        source.register_hook(hook)


def hooked(tensor: Any, handed: list[Any]) -> Any:
    """The same tensor. `handed` gets the gradient that the next call hands back to it."""

    class Hook(torch.autograd.Function):
        forward = staticmethod(lambda _, source: source.detach())
        backward = staticmethod(lambda _, gradient: (handed.append(gradient), gradient)[1])  # type: ignore

    return Hook.apply(tensor)


def incoming_gradients(*results: Any) -> list[Any]:
    """A list that gets the gradient of each result, with a copy from before the call's backward has run."""
    incoming = []
    for result in results:
        if result.requires_grad:
            result.register_hook(lambda gradient: incoming.append((gradient, gather(gradient).clone())))  # noqa: F821
    return incoming


def check_unchanged(incoming: list[Any]) -> None:
    for gradient, expected in incoming:
        actual = gather(gradient)  # noqa: F821
        message = f"backward wrote to its incoming gradient: expected {expected}, actual {actual}"
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=message)


def gather_all(result: Any) -> Any:
    if isinstance(result, dict):
        return {name: gather_all(each) for name, each in result.items()}
    if isinstance(result, list | tuple):
        parts = [gather_all(each) for each in result]
        return type(result)(*parts) if hasattr(result, "_fields") else type(result)(parts)
    return gather(result) if isinstance(result, torch.Tensor) else result  # noqa: F821


def check_statistic(program: Any, draws: int, positions: Any, thresholds: Any, weights: Any) -> None:
    """Score many draws of each side: a weighted count of elements, or of pairs, beyond their thresholds."""
    columns, limits = torch.tensor(positions), torch.tensor(thresholds, dtype=torch.float64)

    def score(sample: torch.Tensor) -> torch.Tensor:
        above = (gather(sample).real.reshape(-1).double()[columns] > limits).sum(0)  # noqa: F821
        return (above == 1 if len(columns) == 1 else above != 1).float() @ torch.tensor(weights)

    actual = torch.stack([score(program(True, seed)) for seed in range(draws)])
    expected = torch.stack([score(program(False, draws + seed)) for seed in range(draws)])
    t = (actual - expected).sum().abs() / (actual - expected).norm().clamp(min=1e-30)
    assert t < 6, f"expected a mean score of {expected.mean():.4g}, actual {actual.mean():.4g} (t = {t:.1f})"
