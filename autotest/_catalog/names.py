"""One name for each op, however it was spelled: `x + y`, `x.add(y)` and `torch.add` are all `torch.add`."""

import inspect
import operator
from collections.abc import Callable
from functools import cache, reduce
from typing import Any, cast

import torch

from autotest._catalog.extras import EXTRA_OPS
from autotest._core.findings import present_name
from autotest._program.steps import Method

# For each function of the `operator` module: its symbol, and the method that it stands for.
BINARY_OPERATORS = {
    "add": ("+", "add"),
    "sub": ("-", "sub"),
    "mul": ("*", "mul"),
    "truediv": ("/", "div"),
    "floordiv": ("//", "floor_divide"),
    "mod": ("%", "remainder"),
    "pow": ("**", "pow"),
    "matmul": ("@", "matmul"),
    "and": ("&", "bitwise_and"),
    "or": ("|", "bitwise_or"),
    "xor": ("^", "bitwise_xor"),
    "lshift": ("<<", "bitwise_left_shift"),
    "rshift": (">>", "bitwise_right_shift"),
}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
UNARY_OPERATORS = {"neg": "neg", "pos": "positive", "abs": "abs", "invert": "bitwise_not"}

_ALIASES = {
    "absolute": "abs",
    "clip": "clamp",
    "concat": "cat",
    "concatenate": "cat",
    "divide": "div",
    "true_divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "negative": "neg",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "not_equal": "ne",
    **{f"arc{name}": f"a{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh")},
}

_OPERATOR_METHODS: dict[Any, str] = {
    **{getattr(operator, f"__{name}__"): method for name, (_, method) in BINARY_OPERATORS.items()},
    **{getattr(operator, f"__i{name}__"): f"{method}_" for name, (_, method) in BINARY_OPERATORS.items()},
    **{getattr(operator, name): name for name in COMPARISONS},
    **{getattr(operator, name): method for name, method in UNARY_OPERATORS.items()},
    operator.getitem: "__getitem__",
    operator.setitem: "__setitem__",
    operator.contains: "__contains__",
}


def method_name(method: str) -> str:
    in_place = method.endswith("_") and not method.endswith("__")
    base = method[:-1] if in_place else method
    base = _ALIASES.get(base, base)
    home = "torch" if inspect.isroutine(vars(torch).get(base)) or base == "zero" else "torch.Tensor"
    return f"{home}.{base}_" if in_place else f"{home}.{base}"


@cache
def _public_paths() -> dict[int, str]:
    """Where users reach torch's functions, whose own `__module__` is mostly private."""
    paths: dict[int, str] = {}
    for module in (torch.nn.init, torch.special, torch.fft, torch.linalg, torch, torch.nn.functional):
        for name, member in vars(module).items():
            if inspect.isroutine(member) and (module is torch or not name.startswith("_")):
                paths[id(member)] = f"{module.__name__}.{name}"
    return paths | {id(function): f"torch.autograd.{function.__name__}" for function in BACKWARD_FUNCTIONS}


BACKWARD_FUNCTIONS = (torch.autograd.backward, torch.autograd.grad)


def torch_path(function: Any) -> str | None:
    """The expression that gives `function` after `import torch`, if there is one."""
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return f"torch.ops.{function}"
    return _public_paths().get(id(function))


def op_name(function: Callable[..., Any]) -> str:
    if isinstance(function, Method):
        return method_name(function.name)
    if inspect.isbuiltin(function) and function in _OPERATOR_METHODS:
        return method_name(_OPERATOR_METHODS[function])
    if path := torch_path(function):
        home, _, name = path.rpartition(".")
        return (
            method_name(name)
            if home == "torch" and name.rstrip("_") in _ALIASES
            else path.removesuffix(".default")
        )
    name = getattr(function, "__name__", "")
    if EXTRA_OPS.get(name) is function:
        return f"torch.{name}"
    if name and getattr(torch.Tensor, name, None) is function:
        return method_name(name)
    if isinstance(function, torch.library.CustomOpDef):
        return "torch.ops." + function._qualname.replace("::", ".")
    if isinstance(owner := getattr(function, "__self__", None), type):
        return f"{owner.__name__}.{name}"
    if hasattr(function, "func"):
        return op_name(function.func)
    return present_name(getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2])


def reported_name(spelling: str) -> str | None:
    """The name under which findings have the op of torch that is spelled so, if there is such an op.

    `add`, `Tensor.add`, `torch.Tensor.__add__` and `F.relu` are all spellings.
    """
    *homes, name = spelling.replace("::", ".").removeprefix("torch.").split(".")
    if homes[:1] == ["aten"]:
        return reported_name([*homes, name][1])
    if inspect.isroutine(own := vars(torch).get(name)) and op_name(own) == spelling:
        return spelling
    if homes in ([], ["Tensor"]):
        if (function := getattr(operator, name.replace("__r", "__", 1), None)) and name.startswith("__"):
            return (
                op_name(function) if inspect.isbuiltin(function) and function in _OPERATOR_METHODS else None
            )
        if hasattr(torch.Tensor, name):
            return method_name(name)
    if not homes and name in EXTRA_OPS:
        return f"torch.{name}"
    homes = ["nn", "functional"] if homes in (["F"], ["functional"]) else homes
    others = [] if homes else [["nn", "functional"], ["linalg"], ["special"]]
    for path in (homes, *others):
        found = reduce(lambda owner, part: getattr(owner, part, None), (*path, name), cast(Any, torch))
        if found is not None and torch_path(found):
            return op_name(found)
    return None


@cache
def torch_op_names() -> frozenset[str]:
    """The canonical names of torch's own ops, to tell a mistyped one."""
    functions = (name for name in _public_paths().values() if name.count(".") > 1)
    methods = (method_name(name) for name in (*dir(torch.Tensor), *_OPERATOR_METHODS.values()))
    top_level = (method_name(name) for name, member in vars(torch).items() if inspect.isroutine(member))
    others = (
        f"torch.{name}" for name in (*EXTRA_OPS, *vars(torch)) if name in EXTRA_OPS or name.endswith("_")
    )
    return frozenset([*functions, *methods, *top_level, *others])
