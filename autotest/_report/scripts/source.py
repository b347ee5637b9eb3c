"""Values and callables as Python source. Text from a test only ever appears through `repr`."""

import base64
import functools
import inspect
import math
import operator
import os
import re
import sys
import zlib
from collections import deque
from dataclasses import dataclass
from enum import Enum
from keyword import iskeyword
from pathlib import Path
from types import MappingProxyType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from autotest._catalog.extras import EXTRA_OPS
from autotest._catalog.names import BINARY_OPERATORS, COMPARISONS, torch_path
from autotest._catalog.overloads import defining_module
from autotest._core.objects.iterators import Replay
from autotest._core.objects.modules import ModuleState, named_tensors
from autotest._core.objects.nests import Survey
from autotest._core.objects.parts import Form, attributes_of, form_of, is_named_constant, plain_class
from autotest._core.objects.tree import Box
from autotest._oracle import rules
from autotest._oracle.evidence.trace import raw_bytes
from autotest._oracle.tensors.results import as_tensor
from autotest._program.steps import Method, Var
from autotest._proxy.namespace import unproxied
from autotest._proxy.tensors.values import Pair
from autotest.targets._rules import ShardingRules

_ADAPTERS = "autotest._adapters."
# The names that a script uses for itself.
_TAKEN = re.compile(
    r"(x|mesh)\d*|program|sharded|seeds?|seen|result|args|kwargs|before|handed|actual|expected|got|due|dist|"
    r"drawn|message|matrix|answer|error|distribute|place|writable|redistribute|gather\w*|check\w*|shard_of|"
    r"follow\w*|hooked|holding|restored|described|compiled|unpack|requires_grad|read_iterators|correlation"
)
_SPELLED_OUT = 512  # larger tensors are packed
_MOST_ITEMS = 1024  # of an endless iterator
_LARGEST = 1 << 22
_SYMBOLS = {
    **{getattr(operator, f"__{name}__"): symbol for name, (symbol, _) in BINARY_OPERATORS.items()},
    **{getattr(operator, name): symbol for name, symbol in COMPARISONS.items()},
}


class Unscriptable(Exception):
    """Says why no standalone script can be written."""


@dataclass(frozen=True)
class Name:
    """Stands for an expression that the script has defined."""

    text: str


def _number(number: Any) -> str:
    if isinstance(number, complex):
        return f"complex({_number(number.real)}, {_number(number.imag)})"
    return repr(number) if math.isfinite(number) else f'float("{number}")'


def tensor_source(tensor: torch.Tensor) -> str:
    shape = list(tensor.shape)
    if tensor.numel() > _LARGEST:
        raise Unscriptable(f"a tensor of shape {shape} is too large to put into one")
    if tensor.numel() > _SPELLED_OUT:
        packed = base64.b64encode(zlib.compress(raw_bytes(tensor), 1)).decode()
        return f"unpack({packed!r}, {tensor.dtype}, {shape})"
    if not tensor.numel():
        return f"torch.zeros({shape}, dtype={tensor.dtype})"

    def nested(part: Any) -> str:
        if isinstance(part, list):
            return f"[{', '.join(map(nested, part))}]"
        return _number(float(str(np.float32(part))) if tensor.dtype is torch.float32 else part)

    dtype = "" if tensor.dtype is torch.float32 else f", dtype={tensor.dtype}"
    return f"torch.tensor({nested(tensor.tolist())}{dtype})"


def _is_built(node: Any) -> bool:
    kind, form = type(node), form_of(type(node))
    if form in (Form.SEQUENCE, Form.MAPPING):
        return kind not in (list, dict, ModuleState) and not isinstance(node, tuple)
    if form is Form.OBJECT:
        return kind is not slice and not is_named_constant(node)
    return form in (Form.BUFFER, Form.ITERATOR) or kind is frozenset or isinstance(node, Enum)


class Source:
    """Writes expressions, and gathers the imports and definitions that they need."""

    def __init__(
        self, test_module: ModuleType | None, lenient: bool = False, rules: ShardingRules | None = None
    ) -> None:
        is_ours = test_module is not None and test_module.__name__.startswith("autotest.")
        self.test_module, self._rules = None if is_ours else test_module, rules
        self.lenient = lenient  # for a message, where a name that cannot be imported will do
        self.modules: dict[str, str] = {}  # the line that imports each of the user's modules, by variable
        self.roots: dict[str, None] = {}  # the folders that those are found in
        self.definitions: dict[str, str] = {}

    def value(self, given: Any) -> str:
        given = unproxied(given.item() if isinstance(given, np.generic) else given)
        if isinstance(given, Var):
            return given.key
        if isinstance(given, Name):
            return given.text
        if type(given) in (float, complex):
            return _number(given)
        if given is None or given is ... or type(given) in (bool, int, str, bytes, range):
            return "..." if given is ... else repr(given)
        if isinstance(given, torch.dtype | torch.layout | torch.memory_format | torch.Size):
            return str(given)
        if isinstance(given, torch.device | torch.Generator):
            return (
                f"torch.device({str(given)!r})"
                if isinstance(given, torch.device)
                else "torch.default_generator"
            )
        if isinstance(given, ModuleState):
            return "module" if self.lenient else self._module(given)
        if type(given) is Box or _is_built(given):
            return self._built(given.content if type(given) is Box else given)
        if type(given) is dict:
            entries = (f"{self.value(key)}: {self.value(item)}" for key, item in given.items())
            return "{" + ", ".join(entries) + "}"
        if isinstance(given, slice):
            return f"slice({self.arguments((given.start, given.stop, given.step), {})})"
        if hasattr(given, "_fields"):
            return f"{self.named(type(given))}({self.arguments(given, {})})"
        if isinstance(given, list | tuple):
            items = self.arguments(given, {})
            if isinstance(given, list):
                return f"[{items}]"
            return f"({items},)" if len(given) == 1 else f"({items})"
        if isinstance(given, functools.partial):
            return f"functools.partial({self.arguments((given.func, *given.args), given.keywords)})"
        return self.named(given)

    def _built(self, node: Any) -> str:
        """The source for an object that has no literal. It is made without running its `__init__`."""
        if self.lenient:
            survey = Survey({"": node}, closures=False)
            is_short = not (_is_built(node) or survey.repeated) and len(survey.found) < 100
            return (
                self.value(node) if is_short else "iterator" if type(node) is Replay else type(node).__name__
            )
        if not _is_built(node):
            return self.value(node)
        kind = type(node)
        if isinstance(node, Replay):
            return f"iter({self.value(node.items[: _MOST_ITEMS if node.rest else None])})"
        if isinstance(node, np.ndarray) and node.dtype.kind in "biufc":
            return f"{tensor_source(as_tensor(node))}.numpy()"
        if kind in (set, frozenset, bytearray):
            return f"{kind.__name__}({self.value(list(node))})"
        if isinstance(node, Enum):
            return f"{self.named(kind)}({self.value(node.value)})"
        if form_of(kind) is Form.BUFFER or kind is MappingProxyType:
            raise Unscriptable(f"an argument holds a {kind.__name__}, which has no literal")
        items = (
            list(node.items())
            if isinstance(node, dict)
            else list(node)
            if isinstance(node, list | deque)
            else []
        )
        options = {
            name: getattr(node, name) for name in ("default_factory", "maxlen") if getattr(kind, name, None)
        }
        name = "types.SimpleNamespace" if kind is SimpleNamespace else self.named(plain_class(node))
        return f"restored({name}, {self.arguments((items, attributes_of(node)), options)})"

    def arguments(self, args: Any, kwargs: dict[str, Any]) -> str:
        named = (
            f"{name}={self.value(value)}" if name.isidentifier() else f"**{self.value({name: value})}"
            for name, value in kwargs.items()
        )
        return ", ".join([*map(self.value, args), *named])

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> str:
        if isinstance(function, Method):
            return f"{self.value(args[0])}.{function.name}({self.arguments(args[1:], kwargs)})"
        if inspect.isbuiltin(function) and function in _SYMBOLS:
            left, right = (self.value(argument) for argument in args)
            return f"{f'({left})' if left.startswith('-') else left} {_SYMBOLS[function]} {right}"
        if function is operator.getitem:
            return f"{self.value(args[0])}[{self._index(args[1])}]"
        if function is getattr and args[1].isidentifier():
            return f"{self.value(args[0])}.{args[1]}"
        return f"{self.value(function)}({self.arguments(args, self._without_defaults(function, kwargs))})"

    def _without_defaults(self, function: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """torch's Python functions pass every argument on to `__torch_function__`."""
        parameters = inspect.signature(function).parameters if inspect.isfunction(function) else {}
        defaults = {name: repr(parameter.default) for name, parameter in parameters.items()}
        return {name: value for name, value in kwargs.items() if defaults.get(name) != repr(value)}

    def _index(self, index: Any) -> str:
        if isinstance(index, slice):
            parts = [
                "" if bound is None else self.value(bound) for bound in (index.start, index.stop, index.step)
            ]
            return ":".join(parts).removesuffix(":" if index.step is None else "")
        return (
            ", ".join(map(self._index, index))
            if isinstance(index, tuple) and len(index) > 1
            else self.value(index)
        )

    def _module(self, state: ModuleState) -> str:
        if state.origins is None or state.keys() != named_tensors(state.modules["reference"]).keys():
            raise Unscriptable(
                "a module cannot be imported by name; give dual() its class, and leave it as it was built"
            )
        reference, target = (
            f"{self.named(kind)}({self.arguments(args, kwargs)})"
            for kind, args, kwargs in state.origins.values()
        )
        made = reference if reference == target else f"({target} if sharded else {reference})"
        made += "" if state.modules["reference"].training else ".eval()"
        return f"holding({made}, {self.value(dict(state))})"

    def named(self, thing: Any) -> str:
        """An expression for a function, class or other object that can be found by name."""
        name = getattr(thing, "__name__", type(thing).__name__)
        if isinstance(thing, torch.library.CustomOpDef):
            thing = thing._opoverload
        if path := torch_path(thing):
            if path.startswith("torch.ops.") and not self.lenient:
                self._register(thing)
            return path
        if inspect.isfunction(thing) and thing.__module__.startswith((rules.__name__, _ADAPTERS)):
            return self._copied(thing)
        if name in EXTRA_OPS and EXTRA_OPS[name] is thing:
            self.definitions[name] = inspect.getsource(thing)
            return name
        if getattr(torch.Tensor, name, None) is thing:
            return f"torch.Tensor.{name}"
        if inspect.isbuiltin(thing) and getattr(torch._VF, name, None) is thing:
            return f"torch.{name}" if self.lenient else f"torch._VF.{name}"
        if self.lenient:
            return name
        if isinstance(owner := getattr(thing, "__self__", None), type):
            return f"{self.named(owner)}.{name}"
        for module in (sys.modules.get(getattr(thing, "__module__", None) or ""), self.test_module):
            if module is not None and (path := _path_in(module, thing)):
                return path if module.__name__ == "builtins" else f"{self._imported(module)}.{path}"
        what = (
            "an object made inside the test"
            if isinstance(thing, Pair)
            else getattr(thing, "__qualname__", name)
        )
        raise Unscriptable(f"{what} cannot be imported by name; define it at the top level of a module")

    def _copied(self, function: Any) -> str:
        """A rule's function goes into the script, with those that it uses."""
        if function.__name__ not in self.definitions:
            text = self.definitions[function.__name__] = inspect.getsource(function)
            for name in re.findall(r"(?<![\w.])\w+(?=\()", text):
                if inspect.isfunction(used := function.__globals__.get(name)):
                    self._copied(used)
        return function.__name__

    def _register(self, op: Any) -> None:
        """Import what registers a user's op and its rule: their own modules, or else the test's."""
        overloads = [getattr(op, name) for name in op.overloads()] if hasattr(op, "overloads") else [op]
        for overload in (overload for overload in overloads if overload.namespace not in ("aten", "prims")):
            if home := defining_module(overload) or self.test_module:
                self.import_unless_torchs(home.__name__)
            if rule := self._rules and self._rules.rule_of(overload):
                self.import_unless_torchs(rule.module)

    def import_unless_torchs(self, name: str) -> None:
        if name in sys.modules and name.partition(".")[0] not in ("torch", "autotest"):
            self._imported(sys.modules[name])

    def _imported(self, module: ModuleType) -> str:
        name = module.__name__.removeprefix("_") if module.__name__ == "_operator" else module.__name__
        if name in ("operator", "collections"):
            return name
        file = getattr(module, "__file__", None)
        if name == "__main__":
            raise Unscriptable("code in __main__ cannot be imported by name")
        if file and "site-packages" not in file and not file.startswith(sys.base_prefix):
            path, parts = Path(file).resolve().with_suffix(""), name.split(".")
            path = path.parent if path.name == "__init__" else path
            if list(path.parts[-len(parts) :]) != parts:
                name, parts = path.name, [path.name]
            self.roots |= dict.fromkeys([str(path.parents[len(parts) - 1]), *_users_path()])
        if (
            re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)
            and not _TAKEN.fullmatch(name)
            and not iskeyword(name)
        ):
            self.modules[name] = f"import {name}"
            return name
        found = f" = importlib.import_module({name!r})"
        fresh = f"module{len(self.modules)}_{re.sub(r'[^A-Za-z0-9]', '_', name.rpartition('.')[2])}"
        variable = next((key for key, module in self.modules.items() if module == key + found), fresh)
        self.modules[variable] = variable + found
        return variable


def _users_path() -> list[str]:
    """What pytest and the user's code added to the import path, where a module may look for its imports."""
    usual = {*os.environ.get("PYTHONPATH", "").split(os.pathsep), str(Path(__file__).parents[3])}
    return [
        entry
        for entry in sys.path
        if entry not in usual and not entry.startswith((sys.prefix, sys.base_prefix)) and Path(entry).is_dir()
    ]


def _path_in(module: ModuleType, thing: Any) -> str | None:
    found: Any = module
    qualified = getattr(thing, "__qualname__", "")
    for part in qualified.split("."):
        found = getattr(found, part, None)
    if found is thing:
        return qualified
    for name, member in vars(module).items():
        if member is thing and name.isidentifier():
            return name
        if (
            isinstance(member, Pair)
            and name.isidentifier()
            and (member.reference is thing or member.target is thing)
        ):
            return f"{name}.{'reference' if member.reference is thing else 'target'}"
    return None
