"""NumPy as the reference: an op's counterpart, and putting its numbers into torch's result.

torch is still called, for what NumPy has no notion of: validity, dtypes, aliasing and the autograd graph.
"""

import functools
import operator
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from autotest._catalog import conventions
from autotest._catalog.conventions import Ref, Unfit
from autotest._catalog.names import method_name, op_name, torch_path
from autotest._catalog.opinfo import op_db, operands_of
from autotest._core.objects.tree import leaves, map_leaves, with_leaves
from autotest._program.replay import is_inexact
from autotest._program.steps import Method, Op

_NONE = "it has no counterpart"
_HALVES = (torch.float16, torch.bfloat16, torch.complex32)
_SPELLINGS = {"axis": "dim", "keepdims": "keepdim", "self": "input"}
# Their operands meet in one dtype, as those of the elementwise ops do.
_PROMOTING = ("torch.clamp", "torch.equal", "torch.allclose")


@dataclass(frozen=True)
class NumpyCounterpart:
    """The NumPy function that stands for an op, and how to call it with torch's arguments."""

    name: str
    ref: Ref
    convention: Ref
    elementwise: bool = False
    users_own: bool = False  # it gets the arguments as they are, and nothing is left open for it


class _WithoutTorch(TorchFunctionMode):
    """Some `ref`s are written in torch, and their numbers must not pass for NumPy's."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise Unfit("its counterpart calls torch")


def _named(path: str) -> str | None:
    """The canonical name of what an `OpInfo` calls `path`."""
    try:
        function = operator.attrgetter(path)(torch)
    except AttributeError:
        return method_name(path) if hasattr(torch.Tensor, path) else None
    return op_name(function) if torch_path(function) else None


@functools.cache
def torchs_counterparts() -> dict[str, NumpyCounterpart]:
    """The counterparts in `op_db`, by canonical op name. The first call imports it, which takes seconds."""
    refs = {
        name: (ref, 2 if name in conventions.MORE_ELEMENTWISE else 0)
        for name, ref in conventions.MORE_REFS.items()
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        infos = op_db()
    for info in infos:
        for path in (info.name, *(alias.name for alias in info.aliases)) if info.ref else ():
            # An alias of a functional may be the low-level op of that name, which has other arguments.
            if (name := _named(path)) and (path == info.name or not info.name.startswith("nn.")):
                refs.setdefault(name, (info.ref, operands_of(info)))
    found = {}
    for name, (ref, operands) in refs.items():
        takes_two = operands == 2 or name in conventions.MORE_REFS
        usual = conventions.binary if takes_two else conventions.unary if operands else conventions.as_given
        found[name] = NumpyCounterpart(name, ref, conventions.CONVENTIONS.get(name, usual), operands > 0)
    for name in ("relu", "selu", "celu", "prelu", "threshold"):  # which `x.relu()` and `torch.relu` also are
        found[f"torch.{name}"] = found[f"torch.nn.functional.{name}"]
    return found


_users: list[tuple[Any, NumpyCounterpart]] = []  # by function, which need not be hashable


def add_users_refs(infos: Iterable[Any]) -> None:
    """The `ref`s of the user's own `OpInfo`s, in place of the earlier ones."""
    _users[:] = [
        (
            getattr(function, "reference", function),
            NumpyCounterpart(info.name, info.ref, conventions.as_given, False, True),
        )
        for info in infos
        for function in (info.op, info.inplace_variant)
        if function and info.ref
    ]


def counterpart_of(op: Op) -> NumpyCounterpart:
    """Raises `Unfit` if there is none."""
    function = op.reference.func if isinstance(op.reference, functools.partial) else op.reference
    for own, users in _users:
        if own is op.reference or (not op.custom and op_name(own) == op.name):
            return users
    name = op.name if op.name.endswith("__") else op.name.removesuffix("_")
    name = method_name(name.removeprefix("torch.Tensor.")) if name.startswith("torch.Tensor.") else name
    if (counterpart := torchs_counterparts().get(name)) is None:
        raise Unfit(_NONE)
    is_method = (
        isinstance(function, Method) or getattr(torch.Tensor, op.name.rpartition(".")[2], 0) is function
    )
    # A few methods take their arguments in another order than the function does.
    if is_method and (own := conventions.CONVENTIONS.get(name.replace("torch.", "torch.Tensor."))):
        return NumpyCounterpart(name, counterpart.ref, own, counterpart.elementwise)
    return counterpart


def call_with_numpy(
    counterpart: NumpyCounterpart, function: Callable[..., Any], args: Any, kwargs: Any, lenient: bool = False
) -> tuple[Any, bool, str]:
    """torch's result holding NumPy's numbers, whether it does, and else why not, or why not everywhere.

    Unless `lenient`, a call that NumPy cannot answer raises `Unfit`: torch's numbers must not pass for its.
    """
    given = [leaf for _, leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    bound = (function.args, function.keywords) if isinstance(function, functools.partial) else ((), {})
    before = map_leaves(_copied, ((*bound[0], *args), {**bound[1], **kwargs, "out": None}))
    del before[1]["out"]
    result = function(*args, **kwargs)
    own = [leaf for _, leaf in leaves(result)]
    try:
        theirs, note = _answers(counterpart, before[0], before[1], own)
    except Unfit as why:
        if not lenient:
            raise
        return result, False, str(why)
    merged = [_holding(leaf, numbers, given) for leaf, numbers in zip(own, theirs, strict=True)]
    return with_leaves(result, iter(merged)), True, note


def _copied(leaf: Any) -> Any:
    """The call may be in place."""
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf


def _array(leaf: Any) -> Any:
    if isinstance(leaf, torch.dtype):
        return _array(torch.empty(0, dtype=leaf)).dtype
    if not isinstance(leaf, torch.Tensor):
        return leaf
    if leaf.dtype in _HALVES:
        raise Unfit("NumPy does not compute in half precision as torch does")
    return leaf.numpy(force=True)


def _promoted(counterpart: NumpyCounterpart, args: Any, kwargs: Any, result: Any) -> tuple[Any, Any]:
    """The operands in the dtype that torch computes in. NumPy would promote them by rules of its own."""
    operands = [argument for argument in (*args, *kwargs.values()) if isinstance(argument, torch.Tensor)]
    if not operands or not isinstance(result, torch.Tensor):
        return args, kwargs
    is_binary = counterpart.convention is conventions.binary
    pair = [*args, *kwargs.values()] if is_binary else [operands[0], operands[-1]]
    dtype = torch.result_type(*pair)
    if is_inexact(result.dtype) or not (is_inexact(dtype) or result.dtype is torch.bool):
        dtype = torch.promote_types(dtype, result.dtype)

    def cast(each: Any) -> Any:
        is_number = is_binary and isinstance(each, int | float | complex)
        return torch.as_tensor(each, dtype=dtype) if is_number or isinstance(each, torch.Tensor) else each

    return tuple(map(cast, args)), {name: cast(value) for name, value in kwargs.items()}


def _answers(counterpart: NumpyCounterpart, args: Any, kwargs: Any, own: list[Any]) -> tuple[list[Any], str]:
    """NumPy's results as tensors like torch's `own`, and why some of their elements are still torch's."""
    try:
        if not counterpart.users_own:
            kwargs = {_SPELLINGS.get(name, name): value for name, value in kwargs.items()}
            if counterpart.elementwise or counterpart.name in _PROMOTING:
                args, kwargs = _promoted(counterpart, args, kwargs, own[0])
        args, kwargs = map_leaves(_array, (args, kwargs))
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            with _WithoutTorch():
                answer = counterpart.convention(counterpart.ref, *args, **kwargs)
            parts = list(answer) if isinstance(answer, list | tuple) else [answer]
            if [np.shape(part) for part in parts] != [tuple(getattr(leaf, "shape", ())) for leaf in own]:
                raise Unfit("its counterpart gives another shape")
            theirs = [_like(np.asarray(part), leaf) for part, leaf in zip(parts, own, strict=True)]
    except Unfit:
        raise
    except Exception as error:  # whatever a `ref` raises, the report has it
        raise Unfit(f"its counterpart does not take these arguments ({type(error).__name__})") from error
    if counterpart.users_own:
        return theirs, ""
    return _without_conventions(counterpart, [leaf for _, leaf in leaves((args, kwargs))], theirs, own)


def _like(numbers: np.ndarray, own: Any) -> torch.Tensor:
    dtype = _array(own.dtype) if isinstance(own, torch.Tensor) else np.asarray(own).dtype
    if numbers.dtype.kind == "c" and dtype.kind != "c" and np.any(numbers.imag != 0):
        raise Unfit("its counterpart gives complex numbers")
    return torch.from_numpy(numbers.astype(dtype, order="C"))


def _without_conventions(
    counterpart: NumpyCounterpart, operands: list[Any], theirs: list[torch.Tensor], own: list[Any]
) -> tuple[list[Any], str]:
    """Where the libraries may differ by convention and do, the element stays torch's."""
    note = ""
    for at, leaf in enumerate(own):
        if isinstance(leaf, torch.Tensor):
            torchs, numbers = _array(leaf), _array(theirs[at])
            differs = (torchs != numbers) & ~(np.isnan(torchs) & np.isnan(numbers))
            for mask, where in conventions.open_elements(counterpart.name, operands, torchs, numbers):
                if (kept := torch.as_tensor(differs & mask)).any():
                    theirs[at] = leaf.detach().where(kept, theirs[at])
                    note = note or f"only for elements {where}"
    return theirs, note


def _holding(own: Any, numbers: torch.Tensor, given: list[torch.Tensor]) -> Any:
    if not isinstance(own, torch.Tensor):
        return type(own)(numbers.item())
    if np.array_equal(_array(own), _array(numbers), equal_nan=True):
        return own
    memory = own.untyped_storage().data_ptr()
    is_view = any(tensor.untyped_storage().data_ptr() == memory for tensor in given)
    if is_view and not any(tensor is own for tensor in given):
        own = own.clone()  # a wrong view must not put its base wrong too
    own.data.copy_(numbers)
    return own
