"""torch's calls as those of another framework, from a table. An entry serves the run and its script."""

import ast
import inspect
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from types import CodeType, ModuleType
from typing import Any

import torch

from autotest._catalog.names import op_name
from autotest._core.objects.tree import leaves, map_leaves
from autotest._program.steps import Method
from autotest.targets import _conditions as conditions

__all__ = ["CallMap", "entries", "merged"]

_CONVERSIONS = (bool, int, float, complex, operator.index)


@dataclass(frozen=True)
class CallForm:
    """One way to call an op, as Python source.

    `signature` has torch's parameters; None takes them from torch's own Python function. `call` is the
    counterpart, in terms of them. `when` must hold of the reference's arguments, and may use what
    `_conditions` has. A parameter that neither of them names must be at its default, so none is dropped.
    """

    signature: str | None
    call: str
    when: str = "True"


Table = dict[str, list[CallForm]]


def entries(names: str, signature: str | None, call: str, when: str = "True", home: str = "torch") -> Table:
    """The same form for several ops. `{op}` in `call` is the op's name, or what follows its colon."""
    pairs = (name.partition(":")[::2] for name in names.split())
    return {
        f"{home}.{ours}": [CallForm(signature, call.replace("{op}", theirs or ours), when)]
        for ours, theirs in pairs
    }


def merged(*tables: Table) -> Table:
    """An op's forms are tried in the order given."""
    table: Table = {}
    for addition in tables:
        for name, forms in addition.items():
            table.setdefault(name, []).extend(forms)
    return table


@cache
def _compiled(expression: str) -> CodeType:
    return compile(expression, f"<{expression}>", "eval")


@cache
def _names(expression: str) -> frozenset[str]:
    return frozenset(node.id for node in ast.walk(ast.parse(expression)) if isinstance(node, ast.Name))


@cache
def parameters(name: str, form: CallForm) -> inspect.Signature:
    if form.signature is None:
        return inspect.signature(operator.attrgetter(name.removeprefix("torch."))(torch))
    return inspect.signature(eval(f"lambda {form.signature}: None", {"torch": torch}))


@dataclass(frozen=True)
class Counterpart:
    """The framework's side of one call. It takes the arguments as torch does."""

    calls: "CallMap"
    signature: inspect.Signature
    expression: str

    def _bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        used = _names(self.expression)
        return {name: _without_sizes(argument) for name, argument in bound.arguments.items() if name in used}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = map_leaves(self.calls.converted, self._bound(args, kwargs))
        return eval(_compiled(self.expression), vars(self.calls.namespace) | given)

    def source(self, args: Sequence[Any], kwargs: Mapping[str, Any], write: Callable[[Any], str]) -> str:
        """The call for a script. `write` gives the source of an argument."""
        given, framework = self._bound(args, kwargs), self.calls.framework.__name__

        class Filler(ast.NodeTransformer):
            def visit_Name(self, node: ast.Name) -> ast.expr:
                if node.id not in given:
                    return node
                text = re.sub(
                    r"(?<![\w.'\"])torch\.(?=\w+\b(?![.(]))", f"{framework}.", write(given[node.id])
                )
                return ast.parse(text, mode="eval").body

        return ast.unparse(Filler().visit(ast.parse(self.expression, mode="eval")))


def _without_sizes(given: Any) -> Any:
    if type(given) in (tuple, list, torch.Size):
        return (list if type(given) is list else tuple)(map(_without_sizes, given))
    return given


class CallMap:
    """`table` goes by canonical op name; `torch.Tensor.NAME` comes first for a method or an attribute.

    The forms' calls see the names of `namespace`, which should be the adapter's `script` module.
    `framework` is the module that has the counterparts of `dtypes`, under torch's names.
    """

    def __init__(
        self, framework: ModuleType, namespace: ModuleType, table: Table, dtypes: Sequence[torch.dtype]
    ) -> None:
        self.framework, self.namespace, self.table = framework, namespace, table
        self.dtypes = {dtype: getattr(framework, str(dtype).removeprefix("torch.")) for dtype in dtypes}

    def converted(self, leaf: Any) -> Any:
        return self.dtypes[leaf] if isinstance(leaf, torch.dtype) else leaf

    def _name(self, function: Callable[..., Any], args: Sequence[Any]) -> str:
        if function is getattr:
            return f"torch.Tensor.{args[1]}"
        if function is setattr:
            return f"torch.Tensor.{args[1]}.setter"
        if any(function is conversion for conversion in _CONVERSIONS):
            return f"torch.Tensor.__{function.__name__}__"
        method = function.name if isinstance(function, Method) else getattr(function, "__name__", "")
        is_method = isinstance(function, Method) or getattr(torch.Tensor, method, None) is function
        own = f"torch.Tensor.{method}"
        return own if is_method and own in self.table else op_name(function)

    def translate(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Counterpart:
        """Given the reference's arguments, so all ranks decide alike. Raises `NotImplementedError`."""
        name, framework = self._name(function, args), self.framework.__name__
        if name not in self.table:
            raise NotImplementedError(f"{name} has no counterpart in the table for {framework}")
        for _, leaf in leaves((args, kwargs)):
            if isinstance(leaf, torch.Generator) or (
                isinstance(leaf, torch.dtype) and leaf not in self.dtypes
            ):
                raise NotImplementedError(f"{framework} has no counterpart of {type(leaf).__name__} given")
        why = "takes no such arguments"
        for form in self.table[name]:
            signature = parameters(name, form)
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError:
                continue
            used = _names(form.call) | _names(form.when)
            dropped = [
                key
                for key, argument in bound.arguments.items()
                if key not in used and not _is_default(argument, signature.parameters[key])
            ]
            bound.apply_defaults()
            if dropped:
                why = f"has no counterpart of the argument {dropped[0]}"
            elif _holds(form.when, bound.arguments):
                return Counterpart(self, signature, form.call)
            else:
                why = f"is the same op only if {form.when}"
        raise NotImplementedError(f"{framework} {why}")


def _holds(condition: str, arguments: dict[str, Any]) -> bool:
    try:
        return bool(eval(_compiled(condition), vars(conditions) | arguments))
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        # The reference has not seen the arguments yet, and they may be ones that it rejects.
        raise NotImplementedError(f"cannot tell whether {condition}: {error}") from error


def _is_default(given: Any, parameter: inspect.Parameter) -> bool:
    return not isinstance(given, torch.Tensor) and bool(given == parameter.default)
