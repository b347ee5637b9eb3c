"""`@autotest`, `@globaltest` and `@profile`, with OneFlow's arguments and defaults."""

import functools
import inspect
import unittest
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch

from autotest._api.decorators import PUBLIC_OPTIONS, checked_options, decorated
from autotest._core.objects.tree import leaves, map_leaves
from autotest._draw.choices import current_choices
from autotest._engine.settings import Options
from autotest._proxy.case import required_case
from autotest.compat.oneflow._attributes import dialect_attributes

_Function = Callable[..., Any]

_explicit = ContextVar("whether a @globaltest is running", default=False)


def _in_dialect(
    function: _Function, options: Options, is_global: bool, finish: _Function = lambda result: result
) -> _Function:
    decorated(function, options, is_global)  # rejects what is no plain function, which `body` would hide
    drawn: list[dict[Any, Any]] = []

    @functools.wraps(function)
    def body(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        case = required_case(function.__name__)
        case.explicit = _explicit.get()  # elsewhere, code for one device gets drawn layouts
        if case.explicit:  # a helper with n=1 would only ever get the first aim's even sizes
            case.choices.aim = replace(case.choices.aim, sizes=None)
        case.choices.values.update(drawn[-1])  # a generator keeps the value that the caller has seen
        with dialect_attributes():
            return finish(function(*args, **kwargs))

    run = decorated(body, options, is_global)

    @functools.wraps(run)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        drawn.append(current_choices().values)
        try:
            return run(*args, **kwargs)
        finally:
            drawn.pop()

    return wrapper


def _for_pytest(function: _Function) -> _Function:
    """unittest runs only methods, so a function that takes the test case is a helper whatever its name."""
    takes_case = list(inspect.signature(function).parameters)[:1] == ["test_case"]
    if takes_case and "." not in function.__qualname__:
        function.__test__ = False  # type: ignore[attr-defined]
    return function


def _with_backward(result: Any, required: bool, from_sum: bool) -> Any:
    """Unlike the core's `auto_backward=True`, OneFlow's lets a body return no tensor at all."""
    tensors = [leaf for _, leaf in leaves(result) if isinstance(leaf, torch.Tensor)]
    if required and tensors and not any(tensor.requires_grad for tensor in tensors):
        with required_case("auto_backward").rejecting():
            raise RuntimeError("no returned tensor requires a gradient; give auto_backward=False or 'auto'")

    def summed(leaf: Any) -> Any:
        return leaf.sum() if isinstance(leaf, torch.Tensor) and leaf.requires_grad else leaf

    return map_leaves(summed, result) if from_sum else result


def _graph(check_graph: Any) -> Any:
    """True is OneFlow's default and so asks for nothing: such a test follows `--autotest-graph`."""
    if isinstance(check_graph, str) and check_graph.startswith("Validated"):
        return False
    return None if check_graph is True else check_graph


def autotest(
    n: Any = 20,
    auto_backward: bool | str = True,
    rtol: float = 1e-4,
    atol: float = 1e-5,
    check_graph: Any = True,
    check_allclose: bool = True,
    check_dtype: bool = False,
    check_grad_use_random_data: bool = True,
    include_complex: bool = False,
    **others: Any,
) -> Any:
    """`autotest.autotest` with OneFlow's arguments. It takes that decorator's other options too.

    OneFlow's tolerances were chosen for partial tensors with one term that is not zero. True terms round
    more, so a difference that rounding explains passes too, unless `rtol` and `atol` are both 0.
    """
    if callable(n):
        return autotest()(n)
    if not isinstance(check_allclose, bool):
        raise ValueError(f"@autotest: check_allclose must be True or False, got {check_allclose=}")
    given = {"n": n, "auto_backward": auto_backward, "rtol": rtol, "atol": atol, "check_dtype": check_dtype}
    given |= {"check_graph": _graph(check_graph), "include_complex": include_complex, **others}
    options = checked_options("@autotest", given, [*PUBLIC_OPTIONS, "check_allclose"])
    options = replace(options, auto_backward=auto_backward and "auto", check_values=check_allclose)
    if (rtol or atol) and options.pcc is None:
        options = replace(options, rtol=None, atol=None, floor=(rtol or 0, atol or 0))
    finish = functools.partial(
        _with_backward,
        required=auto_backward is True,
        from_sum=bool(auto_backward) and not check_grad_use_random_data,
    )
    return lambda function: _for_pytest(_in_dialect(function, options, False, finish))


def on_every_rank(function: _Function) -> _Function:
    """Make a `@globaltest` of an undecorated test method, which in OneFlow may call decorated helpers."""
    return _in_dialect(function, Options(), True)


def globaltest(function: _Function | None = None, /, **given: Any) -> Any:
    """Run the body once on every rank. In it and in its helpers, a tensor is broadcast until `to_global`."""
    options = checked_options("@globaltest", given, ["min_ranks"])
    if function is None:
        return functools.partial(globaltest, **given)
    run = _in_dialect(function, options, True)

    @functools.wraps(run)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        outer = _explicit.set(True)
        try:
            return run(*args, **kwargs)
        finally:
            _explicit.reset(outer)

    return _for_pytest(wrapper)


def profile(op: Any) -> Callable[[_Function], _Function]:
    """Marks a timing of `op`. It checks nothing, so it is not run."""
    return unittest.skip("a @profile function is a timing, not a test")
