"""The dual tensor: a handle whose methods, operators and attributes become steps of the running case.

It is a real `torch.Tensor` subclass, so modules, optimizers and library code take it as it is.
"""

import copy
import inspect
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar, cast

import torch

from autotest._catalog.names import BINARY_OPERATORS, COMPARISONS, UNARY_OPERATORS
from autotest._core.device_types import is_device_type
from autotest._core.objects.parts import attributes_of
from autotest._core.objects.tree import map_leaves
from autotest._draw.generators import resolve
from autotest._program.steps import Method
from autotest._proxy.tensors.running import UsageError, dispatcher, required_dispatcher, within_one_side
from autotest._proxy.tensors.values import Value, new_leaf
from autotest.placement import Placement
from autotest.sbp import Sbp

_SIDE = -1  # in a `deepcopy` memo: copy each dual tensor as this side of it

# These only describe a tensor that has been judged already, so the reference answers alone.
_DESCRIBING = frozenset(
    [
        "dim",
        "ndimension",
        "size",
        "numel",
        "nelement",
        "stride",
        "storage_offset",
        "element_size",
        "data_ptr",
        "untyped_storage",
        "dim_order",
        "is_contiguous",
        "is_floating_point",
        "is_complex",
        "is_signed",
        "is_conj",
        "is_neg",
        "is_inference",
        "is_pinned",
        "is_shared",
        "is_set_to",
        "is_same_size",
        "get_device",
        "has_names",
        "result_type",
        "tolist",
        "_is_view",
        "_is_zerotensor",
        "_has_compatible_shallow_copy_type",
        "__len__",
        "__repr__",
        "__str__",
        "__format__",
        "__reduce_ex__",
    ]
)
_VIEW_ATTRIBUTES = ("T", "mT", "H", "mH", "real", "imag")


T = TypeVar("T")


class Default(Generic[T]):
    """Like a property, but the user may set an attribute of the same name, as on a plain tensor."""

    def __init__(self, get: Callable[[Any], T]) -> None:
        self._get, self.__doc__ = get, get.__doc__

    def __get__(self, tensor: Any, kind: type | None = None) -> T:
        return cast(T, self) if tensor is None else self._get(tensor)


class DualTensor(torch.Tensor):
    """The tensor that a test's body holds. Its two sides are in the `Value` that it points to."""

    _state: Value

    def __new__(cls, value: Value) -> "DualTensor":
        like = value.reference
        return torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype)

    def __init__(self, value: Value) -> None:
        self._bind(value)

    def _bind(self, value: Value) -> None:
        self._state = value
        value.handle = weakref.ref(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _DESCRIBING:
            return on_reference(func, args, kwargs)
        if name in _methods and getattr(torch.Tensor, name, None) is func:  # of a plain tensor
            return _methods[name](*args, **kwargs)
        return dispatch(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """The few functions that skip `__torch_function__`, such as `torch.tensor`, end up here."""
        return dispatch(func, args, kwargs or {})

    @Default
    def reference(self) -> torch.Tensor:
        """The plain tensor."""
        return _value(self).reference

    @Default
    def target(self) -> Any:
        """The tensor of the framework under test."""
        return required_dispatcher("x.target").peek(self).target

    @Default
    def placement(self) -> Placement:
        placement = required_dispatcher("x.placement").laid_out(self).placement
        assert placement is not None
        return placement

    @Default
    def sbp(self) -> tuple[Sbp, ...]:
        piece = required_dispatcher("x.sbp").peek(self).piece
        assert piece is not None
        return piece.layout.sbp

    def to_global(self, placement: Any = None, sbp: Any = None) -> "DualTensor":
        """The tensor in that layout. What is left out is drawn."""
        return required_dispatcher("to_global").to_global(self, placement, sbp)

    @property  # type: ignore[override]
    def grad(self) -> Any:
        value = _value(self)
        gradient = (value.hidden_leaf or value).reference.grad
        case = dispatcher()
        return gradient if case is None or gradient is None else case.handle(case.value_of(gradient))

    @grad.setter
    def grad(self, gradient: Any) -> None:
        value = _value(self)
        if gradient is not None or (value.hidden_leaf or value).reference.grad is not None:
            _set_on_leaf(self, "grad", gradient)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad

    @property  # type: ignore[override]
    def data(self) -> Any:
        return dispatch(getattr, (self, "data"), {}, "torch.Tensor.data")

    @data.setter
    def data(self, data: Any) -> None:
        gradient = self.grad if self.is_leaf else None
        self._bind(_value(data.detach().requires_grad_(self.requires_grad)))
        if gradient is not None and gradient.shape == self.shape:
            self.grad = gradient.to(self.dtype)

    @property  # type: ignore[override]
    def requires_grad(self) -> bool:
        return _value(self).reference.requires_grad

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self.requires_grad_(flag)

    def requires_grad_(self, requires_grad: Any = True) -> "DualTensor":  # type: ignore[override]
        value, flag = _value(self), bool(requires_grad)
        if value.var is None:
            value.reference.requires_grad_(flag)
        elif value.hidden_leaf and not flag:
            self._bind(_value(self.detach()))
        elif flag != value.reference.requires_grad:
            dispatch(Method("requires_grad_"), (self, flag), {})
        return self

    @property
    def is_leaf(self) -> bool:  # type: ignore[override]
        value = _value(self)
        return (value.hidden_leaf or value).reference.is_leaf

    def backward(
        self, gradient: Any = None, retain_graph: Any = None, create_graph: Any = False, inputs: Any = None
    ) -> None:
        options = {"retain_graph": retain_graph, "create_graph": create_graph, "inputs": inputs}
        dispatch(torch.autograd.backward, (self,), {"grad_tensors": gradient, **options})

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """The placement decides the device, so only a change of dtype or memory format is a step."""
        rest = [each for each in resolve(args) if not isinstance(each, str | torch.device | int | None)]
        kwargs = {name: each for name, each in kwargs.items() if name not in ("device", "non_blocking")}
        return dispatch(Method("to"), (self, *rest), kwargs) if rest or kwargs else self

    def cpu(self, *args: Any, **kwargs: Any) -> "DualTensor":
        return self

    pin_memory = cpu

    def type(self, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        return (
            _value(self).reference.type()
            if dtype is None
            else dispatch(Method("type"), (self, dtype, *args), kwargs)
        )

    def numpy(self, *, force: bool = False) -> Any:
        return _value(self).reference.numpy(force=True).copy()

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return self.numpy() if dtype is None else self.numpy().astype(dtype)

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __hash__(self) -> int:
        return id(self)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        if _SIDE in memo:
            return one_side(self, memo[_SIDE])
        value = _value(self)
        twin = DualTensor(Value(new_leaf(value.reference, self.requires_grad), value.owner))
        vars(twin).update(copy.deepcopy({k: v for k, v in vars(self).items() if k != "_state"}, memo))
        return twin


def dual_copy(tensor: torch.Tensor, owner: object = None) -> DualTensor:
    """A new dual tensor with the elements of a plain one, and the attributes that the user has set on it."""
    dual = DualTensor(Value(new_leaf(tensor, tensor.requires_grad), owner))
    vars(dual).update(attributes_of(tensor))
    return dual


def one_side(tensor: Any, side: str) -> Any:
    """The tensor's "reference" or "target", even if the user has set an attribute of that name."""
    return vars(DualTensor)[side].__get__(tensor) if isinstance(tensor, DualTensor) else tensor


def _set_on_leaf(tensor: DualTensor, name: str, given: Any) -> None:
    """A drawn tensor's gradient goes to a hidden leaf, which it gets with its layout."""
    case = dispatcher()
    hidden_leaf = case.laid_out(tensor).hidden_leaf if case else None
    dispatch(setattr, (hidden_leaf or tensor, name, given), {}, f"torch.Tensor.{name}")


def _set_grad_dtype(tensor: DualTensor, dtype: Any) -> None:
    """A drawn tensor becomes a leaf itself, since a gradient that passed through it would get its dtype."""
    value = _value(tensor)
    if value.var is None and value.reference.requires_grad:
        value.reference.grad_dtype = dtype
        return
    if value.hidden_leaf and value.hidden_leaf.reference.grad is None and not _is_used(value):
        tensor._bind(_value(tensor.detach().requires_grad_()))
    _set_on_leaf(tensor, "grad_dtype", dtype)


def _is_used(value: Value) -> bool:
    recorder: Any = value.owner
    return any(value.var in step.reads for step in recorder.trace.program)


def side_of(owner: Any, side: str) -> Any:
    """A deep copy of an object, with the tensors of one side in place of its dual ones."""
    return copy.deepcopy(owner, {_SIDE: side})


def _value(tensor: Any) -> Value:
    if case := dispatcher():
        value = case.value_of(tensor)
        return value.laid_out_as or value
    if within_one_side():
        raise UsageError(
            "code that runs on one side, such as a hook, a checkpoint or what dual() was given, used a dual "
            "tensor or module from outside; wrap it in dual() and pass that as an argument"
        )
    return tensor._state if isinstance(tensor, DualTensor) else Value(tensor)


def on_reference(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    def plain(leaf: Any) -> Any:
        return leaf.reference if isinstance(leaf, Value) else one_side(leaf, "reference")

    args, kwargs = map_leaves(plain, resolve((args, kwargs)))
    return function(*args, **kwargs)


def dispatch(function: Callable[..., Any], args: Any, kwargs: Any, name: str | None = None) -> Any:
    case = dispatcher()
    return (
        on_reference(function, args, kwargs)
        if case is None
        else case.call_torch(function, args, kwargs, name)
    )


def _calling(function: Callable[..., Any], name: str | None = None) -> Callable[..., Any]:
    return lambda *args, **kwargs: dispatch(function, args, kwargs, name)


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: dispatch(function, (other, self), {})


def _describing(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: on_reference(Method(name), args, kwargs)


def _special_methods() -> dict[str, Any]:
    methods: dict[str, Any] = {}
    for name in (*BINARY_OPERATORS, *COMPARISONS, *UNARY_OPERATORS, "getitem", "setitem", "contains"):
        methods[f"__{name}__"] = _calling(getattr(operator, f"__{name}__"))
    for name in BINARY_OPERATORS:
        methods[f"__i{name}__"] = _calling(getattr(operator, f"__i{name}__"))
        methods[f"__r{name}__"] = _reflected(getattr(operator, f"__{name}__"))
    for convert in (bool, int, float, complex, operator.index):
        methods[f"__{convert.__name__}__"] = _calling(convert, "torch.Tensor.item")
    return methods | {"__reversed__": lambda self: self.flip(0)}


def _attribute(name: str) -> Any:
    """What stands for an attribute of `torch.Tensor`. It can be set if a plain tensor's can."""

    def get(tensor: DualTensor) -> Any:
        if name in _VIEW_ATTRIBUTES:
            return dispatch(getattr, (tensor, name), {}, f"torch.Tensor.{name}")
        value = _value(tensor)
        return getattr(((name == "grad_dtype" and value.hidden_leaf) or value).reference, name)

    def set_on_both(tensor: DualTensor, given: Any) -> None:
        dispatch(setattr, (tensor, name, given), {}, f"torch.Tensor.{name}")

    if name == "grad_dtype":
        return property(get, _set_grad_dtype)
    if name in ("real", "imag", "names", "volatile"):
        return property(get, set_on_both)
    # torch's `name` is read-only in some versions only.
    is_fixed = inspect.isdatadescriptor(inspect.getattr_static(torch.Tensor, name)) and name != "name"
    return property(get) if is_fixed else Default(get)


def add_backend_attributes() -> None:
    """A back end that was imported after this module has given `torch.Tensor` its `.npu()` and `.is_npu`."""
    name = torch._C._get_privateuse1_backend_name()
    if name not in vars(DualTensor) and hasattr(torch.Tensor, f"is_{name}"):
        setattr(DualTensor, name, DualTensor.cpu)
        setattr(DualTensor, f"is_{name}", _attribute(f"is_{name}"))


_methods = _special_methods()
for _name in dir(torch.Tensor):
    if _name in _DESCRIBING:
        _methods[_name] = _describing(_name)
    elif _name in vars(DualTensor) or _name.startswith("_"):
        continue
    elif is_device_type(_name):
        setattr(DualTensor, _name, DualTensor.cpu)
    elif callable(getattr(torch.Tensor, _name)):
        _methods[_name] = _calling(Method(_name))
    else:
        setattr(DualTensor, _name, _attribute(_name))
for _name, _method in _methods.items():
    setattr(DualTensor, _name, _method)
DualTensor._version = _attribute("_version")  # type: ignore[assignment]
