"""What any Python object is made of: how to list its parts, and how to make another with other parts.

No other module opens or rebuilds an object. `tree.py` walks the few containers that torch's own functions
take. The user's code may take, change and return anything, so `nests.py` also walks instances of the user's
classes, modules and closures.
"""

import array
import copy
import dataclasses
import functools
import io
import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from enum import Enum, auto
from types import FunctionType, MappingProxyType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from autotest._core.objects.iterators import Replay
from autotest._core.objects.modules import ModuleState, own_attributes

ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None)})
BY_POSITION = ".values()["  # in a path: an entry whose key cannot be written down
SOURCES = (random.Random, np.random.Generator, np.random.RandomState)  # of random numbers
_SEQUENCES = (list, tuple, deque)
_BUFFERS = (np.ndarray, set, bytearray, array.array, io.StringIO, io.BytesIO, *SOURCES)
_BASES = (object, list, tuple, dict, deque, OrderedDict, defaultdict, SimpleNamespace)
_HARMLESS = ("abc", "argparse", "collections", "types", "typing")
_LIBRARIES = sys.stdlib_module_names | {
    "_pytest",
    "autotest",
    "numpy",
    "oneflow",
    "paddle",
    "pytest",
    "torch",
}
_TORCHS_DATA = ("torch.distributions", "torch.optim", "torch.nn.utils", "torch.amp.grad_scaler")
_IS_IMMUTABLE, _IS_ON_HEAP = 1 << 8, 1 << 9  # bits of `type.__flags__`


class Form(Enum):
    """How an object is made of parts, which decides how it is copied and compared."""

    LEAF = auto()
    BUFFER = auto()  # a leaf that can be written to, such as an array or a set
    SEQUENCE = auto()
    MAPPING = auto()
    OBJECT = auto()
    MODULE = auto()
    CALLABLE = auto()  # a function with its closure, a bound method or a partial
    ITERATOR = auto()


def is_library_class(kind: type) -> bool:
    """Whether its instances' attributes are a library's own business, as those of a logger or a mesh are."""
    module = str(kind.__module__)
    package = module.partition(".")[0]
    return package in _LIBRARIES and package not in _HARMLESS and not module.startswith(_TORCHS_DATA)


def has_methods(kind: type) -> bool:
    """Whether the user's class does something, rather than just holding data."""
    own = (base for base in kind.__mro__ if base.__module__.partition(".")[0] not in sys.stdlib_module_names)
    return any(
        callable(member) and (not name.startswith("_") or name in ("__call__", "__enter__"))
        for base in own
        for name, member in vars(base).items()
    )


def plain_class(node: Any) -> type:
    """A dual module or optimizer has a class of ours mixed in."""
    return vars(type(node)).get("plain_class", type(node))


def _is_written_in_python(kind: type) -> bool:
    has_own_memory = not isinstance(vars(kind).get("__new__", staticmethod(id)), staticmethod)
    return kind.__flags__ & (_IS_IMMUTABLE | _IS_ON_HEAP) == _IS_ON_HEAP and not has_own_memory


def _is_open(kind: type) -> bool:
    """Whether an instance is no more than its items and attributes."""
    own = [base for base in vars(kind).get("plain_class", kind).__mro__ if base not in _BASES]
    is_foreign = any(is_library_class(base) and base.__module__ != "contextlib" for base in own)
    return kind is not object and not is_foreign and all(map(_is_written_in_python, own))


def _form(kind: type) -> Form:
    if issubclass(kind, _SEQUENCES):
        return Form.SEQUENCE
    if issubclass(kind, (dict, MappingProxyType)):
        return Form.MAPPING
    if issubclass(kind, _BUFFERS):
        return Form.LEAF if issubclass(kind, random.SystemRandom) else Form.BUFFER
    if issubclass(kind, torch.nn.Module):
        return Form.MODULE
    if kind in (FunctionType, MethodType, functools.partial):
        return Form.CALLABLE
    if kind is Replay:
        return Form.ITERATOR
    is_open = kind is slice or (kind.__module__ != "contextlib" and _is_open(kind))
    return Form.OBJECT if is_open else Form.LEAF


form_of: Callable[[type], Form] = functools.lru_cache(maxsize=1024)(_form)


def _is_container(kind: type) -> bool:
    """Whether it only holds data, as the arguments and results of torch's own functions do."""
    is_record = dataclasses.is_dataclass(kind) and not kind.__module__.startswith("autotest.")
    return is_record or issubclass(kind, (*_SEQUENCES, dict, SimpleNamespace, slice))


is_container: Callable[[type], bool] = functools.lru_cache(maxsize=1024)(_is_container)


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> dict[str, Any]:
    own = (base for base in reversed(kind.__mro__) if "__slots__" in vars(base))
    return {
        k: slot for base in own for k, slot in vars(base).items() if isinstance(slot, MemberDescriptorType)
    }


def attributes_of(node: Any) -> dict[str, Any]:
    """The attributes that the instance itself holds. No code of the user's runs."""
    kind: type = type(node)
    if kind is list or kind is tuple or kind is dict or kind is ModuleState:
        return {}
    if isinstance(node, torch.Tensor):
        return {name: value for name, value in vars(node).items() if not is_bookkeeping(name)}
    if isinstance(node, torch.nn.Module):
        return {**node._parameters, **node._buffers, **node._modules, **own_attributes(node)}
    if kind is slice:
        return {"start": node.start, "stop": node.stop, "step": node.step}
    found = dict(object.__getattribute__(node, "__dict__")) if kind.__dictoffset__ else {}
    for name, slot in _slots(kind).items():
        try:
            found[name] = slot.__get__(node)
        except AttributeError:  # it was never set
            continue
    return found


def is_bookkeeping(name: str) -> bool:
    """Whether an attribute of a tensor is ours or torch's, rather than the user's."""
    return name in ("_state", "_is_param") or name.startswith(("autotest_", "_dynamo_", "__"))


def looks_like_address(number: Any) -> bool:
    """Whether it is a number such as `id` and `data_ptr` give on a 64-bit machine."""
    return type(number) is int and 2**46 < number < 2**48 and number % 8 == 0 and number % 2**20 != 0


def is_compared_by_identity(node: Any) -> bool:
    return not any("__eq__" in vars(base) for base in type(node).__mro__[:-1])


def is_named_constant(node: Any) -> bool:
    """Such as `FAST = Mode("fast")`. Code may ask `mode is FAST`, which no copy would satisfy."""
    kind = type(node)
    if not is_compared_by_identity(node) or not ATOMS.issuperset(map(type, attributes_of(node).values())):
        return False
    homes = (vars(kind), getattr(sys.modules.get(kind.__module__), "__dict__", {}))
    return any(value is node for home in homes for value in home.values())


def is_literal(key: Any) -> bool:
    """Whether its `repr` tells it from other keys, and is the same on both sides and on all ranks."""
    if isinstance(key, tuple | frozenset):
        return all(map(is_literal, key))
    if type(key) is int:
        return not looks_like_address(key)
    return type(key) in ATOMS or isinstance(key, str | Enum | type | np.generic | torch.dtype | torch.device)


def children_of(container: Any) -> Mapping[Any, Any]:
    """The items by index or key, or else the fields by name. These are the parts that hold its data."""
    if isinstance(container, dict):
        return container
    if isinstance(container, _SEQUENCES):
        return dict(enumerate(container))
    if isinstance(container, slice | SimpleNamespace):
        return attributes_of(container)
    return {field.name: getattr(container, field.name) for field in dataclasses.fields(container)}


def step_to(container: Any, key: Any) -> str:
    """The expression that reaches one of `children_of`, such as `['loss']` or `.stop`."""
    return f"[{key!r}]" if isinstance(container, (*_SEQUENCES, dict)) else f".{key}"


def with_children(container: Any, children: dict[Any, Any]) -> Any:
    """Another container of its class, with `children` under the keys of `children_of`."""
    kind = type(container)
    if kind is dict:
        return children
    if kind is slice:
        return slice(*children.values())
    if isinstance(container, tuple):
        return _tuple_like(container, list(children.values()), attributes_of(container))
    if isinstance(container, _SEQUENCES):
        return kind(list(children.values()))
    again = copy.copy(container)
    for key, child in children.items():
        if isinstance(container, dict):
            again[key] = child
        else:
            object.__setattr__(again, key, child)
    return again


def parts_of(node: Any, form: Form) -> dict[str, Any]:
    """Each part, by the expression that reaches it from the node, such as `['m']` or `.total`."""
    parts: dict[str, Any] = {}
    if form is Form.CALLABLE:
        return _held_by(node)
    if form is Form.ITERATOR:
        return {} if node.is_plain else {f"[{at}]": item for at, item in enumerate(node.items)}
    if form is Form.SEQUENCE:
        parts = {f"[{at}]": item for at, item in enumerate(node)}
    elif form is Form.MAPPING:
        for at, (key, value) in enumerate(node.items()):
            if is_literal(key):
                parts[f"[{key.item() if isinstance(key, np.generic) else key!r}]"] = value
            else:
                parts[f"{BY_POSITION}{at}]"] = value
                if type(key) is not int:
                    parts[f".keys()[{at}]"] = key
    return parts | named_parts(node)


def named_parts(node: Any) -> dict[str, Any]:
    """The attributes. A submodule may have a number for a name."""
    found = attributes_of(node).items()
    return {f"[{name}]" if str(name).isdigit() else f".{name}": value for name, value in found}


def _held_by(function: Any) -> dict[str, Any]:
    if isinstance(function, functools.partial):
        return {".func": function.func, ".args": function.args, ".keywords": function.keywords}
    if isinstance(function, MethodType):
        return {".__self__": function.__self__}
    if str(function.__module__).partition(".")[0] in _LIBRARIES:
        return {}
    parts = {".__defaults__": function.__defaults__, ".__kwdefaults__": function.__kwdefaults__}
    for at, cell in enumerate(function.__closure__ or ()):
        try:
            parts[f".__closure__[{at}].cell_contents"] = cell.cell_contents
        except ValueError:  # the variable has no value yet
            continue
    return parts | named_parts(function)


def is_frozen(node: Any) -> bool:
    """Whether it gets its parts when it is made, so that `built` copies it, rather than `empty_like`."""
    return isinstance(node, tuple | slice | MappingProxyType | functools.partial)


def built(node: Any, convert: Callable[[Any], Any]) -> Any:
    """A frozen node again, with `convert` applied to its parts; the node itself if that changes none."""
    kind = type(node)
    if kind is MappingProxyType:
        return kind({convert(key): convert(value) for key, value in node.items()})
    if kind is functools.partial:
        args, keywords = convert(node.args), {name: convert(value) for name, value in node.keywords.items()}
        same = args is node.args and all(keywords[name] is value for name, value in node.keywords.items())
        return node if same else kind(node.func, *args, **keywords)
    own = children_of(node).values()
    items = [convert(item) for item in own]
    if all(new is old for new, old in zip(items, own, strict=True)):
        return node
    if kind is slice:
        return slice(*items)
    return _tuple_like(node, items, {name: convert(value) for name, value in attributes_of(node).items()})


def _tuple_like(node: Any, items: list[Any], attributes: Mapping[str, Any]) -> Any:
    """No constructor of the user's runs. That of a class written in C, such as `torch.Size`, has to."""
    kind = type(node)
    needs_constructor = hasattr(kind, "n_fields") or not _is_written_in_python(kind)
    again = kind(items) if needs_constructor else tuple.__new__(kind, items)
    _set_attributes(again, attributes)
    return again


def empty_like(node: Any) -> Any:
    """An empty instance of the node's class, for `fill`. Its `__init__` does not run."""
    kind = plain_class(node)
    if kind is Replay or kind is ModuleState:
        return copy.copy(node)
    if isinstance(node, deque):
        empty: Any = deque.__new__(kind)
        deque.__init__(empty, (), node.maxlen)
        return empty
    empty = _base(kind).__new__(kind)
    if isinstance(node, defaultdict):
        empty.default_factory = node.default_factory
    return empty


def _base(kind: type) -> Any:
    return next(base for base in kind.__mro__ if base in _BASES)


def fill(node: Any, like: Any, convert: Callable[[Any], Any], keys: bool = True) -> None:
    """Make `node` hold the parts of `like`, which may be the node itself, with `convert` applied to each."""
    if isinstance(like, Replay):
        node.items = like.items if like.is_plain else [convert(item) for item in like.items]
        return
    base = _base(type(node))  # a subclass may forbid or redirect writes
    if isinstance(like, list | deque):
        items = [convert(item) for item in like]
        base.clear(node)
        base.extend(node, items)
    elif isinstance(like, dict):
        entries = [
            (convert(key) if keys else key, convert(value)) for key, value in _base(type(like)).items(like)
        ]
        base.clear(node)
        for key, value in entries:
            base.__setitem__(node, key, value)
    _set_attributes(node, {name: convert(value) for name, value in attributes_of(like).items()})


def _set_attributes(node: Any, attributes: Mapping[str, Any]) -> None:
    slots = _slots(type(node))  # type: ignore[arg-type]
    for name in attributes_of(node).keys() - attributes.keys():
        slots[name].__delete__(node) if name in slots else vars(node).pop(name)
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(node, value)
        else:
            object.__getattribute__(node, "__dict__")[name] = value


def copy_of_buffer(buffer: Any) -> Any:
    if isinstance(buffer, np.ndarray):
        return buffer.copy(order="K")
    return copy.deepcopy(buffer) if isinstance(buffer, SOURCES) else copy.copy(buffer)


def contents(buffer: Any) -> Any:
    """What a buffer holds, as something that `==` compares."""
    if isinstance(buffer, np.ndarray):
        return buffer.dtype, buffer.shape, buffer.tolist() if buffer.dtype.hasobject else buffer.tobytes()
    if isinstance(buffer, io.StringIO | io.BytesIO):
        return buffer.getvalue(), buffer.tell()
    if isinstance(buffer, np.random.Generator | np.random.RandomState):
        state = (
            buffer.bit_generator.state if isinstance(buffer, np.random.Generator) else buffer.get_state(False)
        )
        with np.printoptions(threshold=sys.maxsize):
            return repr(state)
    return buffer.getstate() if isinstance(buffer, random.Random) else buffer


def overwrite_buffer(buffer: Any, like: Any) -> None:
    if isinstance(buffer, np.ndarray):
        if buffer.shape != like.shape:
            buffer.resize(like.shape, refcheck=False)
        buffer[...] = like
    elif isinstance(buffer, set):
        buffer.clear()
        buffer.update(like)
    elif isinstance(buffer, io.StringIO | io.BytesIO):
        buffer.seek(0)
        buffer.truncate()
        buffer.write(like.getvalue())
        buffer.seek(like.tell())
    elif isinstance(buffer, np.random.Generator):
        buffer.bit_generator.state = like.bit_generator.state
    elif isinstance(buffer, np.random.RandomState):
        buffer.set_state(like.get_state(False))
    elif isinstance(buffer, random.Random):
        buffer.setstate(like.getstate())
    else:
        buffer[:] = like
