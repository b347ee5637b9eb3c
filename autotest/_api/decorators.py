"""`@autotest`, `@globaltest` and `raises`."""

import difflib
import functools
import inspect
import reprlib
import unittest
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypedDict, overload

from autotest._api.bodies import check_function, checked_result
from autotest._core.marks import MARK, TARGET
from autotest._core.world import world
from autotest._draw.seeds import rewinding
from autotest._engine.runner import TestRun
from autotest._engine.search.loop import run_test
from autotest._engine.settings import INTERNAL, Options
from autotest._proxy.case import required_case, running_case
from autotest._proxy.target.errors import is_expected
from autotest._proxy.tensors.running import UsageError

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["autotest", "globaltest", "raises"]

PUBLIC_OPTIONS = [option.name for option in fields(Options) if INTERNAL not in option.metadata]

_tests: list[tuple[TestRun, Callable[[], None]]] = []
_brief = reprlib.Repr()
_brief.maxother = 120

Given = ParamSpec("Given")


class _Keywords(TypedDict, total=False):
    """The keywords of `@autotest`, for editors. `Options` has the defaults and the checks."""

    n: int
    auto_backward: bool | Literal["auto"]
    rtol: float | None
    atol: float | None
    pcc: float | None
    check_dtype: bool
    check_graph: bool | str | Callable[..., Any] | None
    check_errors: bool
    include_complex: bool
    target: str | None
    reference: Literal["torch", "numpy"]
    min_ranks: int


@contextmanager
def providing(test: TestRun, conclude: Callable[[], None]) -> Iterator[None]:
    """Let decorated functions run as `test`. `conclude` raises if the test, having run, does not pass."""
    _tests.append((test, conclude))
    try:
        yield
    finally:
        _tests.pop()


def decorated(function: Any, options: Options, is_global: bool) -> Callable[..., None]:
    name = "@globaltest" if is_global else "@autotest"
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"{name} goes on a function and takes its options by keyword, got {function!r}")
    title = getattr(function, "__name__", None) or _brief.repr(function)
    check_function(function, f"{name} cannot run {title}")

    def body(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return checked_result(function(*args, **kwargs), f"{name} cannot run {title}")

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not _tests:
            raise UsageError(
                f"{title} is an {name} function, but no decorated test called it, "
                "so there are no ranks. Put @globaltest on the test that calls it, and run that with pytest."
            )
        (test, conclude), outer = _tests[-1], running_case()
        if outer is not None and (is_global or not outer.recorder.limits.lockstep):
            return body(*args, **kwargs)  # part of the case that called it
        if world.size < options.min_ranks:
            raise unittest.SkipTest(f"needs {options.min_ranks} ranks, and the run has {world.size}")
        context = "" if outer is None else _call_text(title, function, args, kwargs)
        with rewinding():  # the calling body draws the same, whether or not its helpers run
            run_test(
                test,
                function,
                lambda: body(*args, **kwargs),
                options,
                is_global=is_global,
                context=context,
            )
        return conclude() if outer is None else outer.recorder.after_helper(test.invocations - 1)

    setattr(wrapper, MARK, name)
    setattr(wrapper, TARGET, options.target)
    return wrapper


def _call_text(title: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> str:
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    shown = (
        f"{name}={_brief.repr(value)}"
        for name, value in given.items()
        if name != "self" and not isinstance(value, unittest.TestCase)
    )
    return f"{title}({', '.join(shown)})"


def checked_options(decorator: str, given: dict[str, Any], allowed: list[str]) -> Options:
    for name in given.keys() - set(allowed):
        close = difflib.get_close_matches(name, allowed, 1)
        hint = f"did you mean {close[0]}?" if close else f"the options are {', '.join(allowed)}"
        raise TypeError(f"{decorator}: unknown option {name}={given[name]!r}; {hint}")
    return Options(**given)


@overload
def autotest(function: Callable[Given, Any], /, **options: "Unpack[_Keywords]") -> Callable[Given, None]: ...
@overload
def autotest(**options: "Unpack[_Keywords]") -> Callable[[Callable[Given, Any]], Callable[Given, None]]: ...
def autotest(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Run the body for `n` drawn cases, and compare each of its steps with the reference on every rank.

    Backward runs from the tensors that the body returns. Options, with their defaults:

    n=50: how many cases. Those that the reference rejects do not count.
    auto_backward="auto": False for forward only; True if a case without a backward should not count.
    rtol=None, atol=None: replace the automatic allowance for rounding.
    pcc=None: the least Pearson correlation of results and gradients, to go with loose tolerances.
    check_graph: a few cases also run through `torch.compile`, with the backend of this name, with this
        callable, or for True with the run's. Left out, they do only under `--autotest-graph=BACKEND`.
    check_dtype=True: whether results must have the reference's dtype.
    check_errors=False: whether the target must reject what the reference rejects.
    include_complex=False: whether some cases draw complex tensors for `dtype=float`, and conjugate views.
    reference="torch": "numpy" judges each step that has a counterpart in NumPy or SciPy against that.
    target=None: the framework under test, if not the run's.
    min_ranks=1: the test is skipped on fewer.
    """
    checked = checked_options("@autotest", options, PUBLIC_OPTIONS)
    decorate = functools.partial(decorated, options=checked, is_global=False)
    return decorate if function is None else decorate(function)


@overload
def globaltest(function: Callable[Given, Any], /, *, min_ranks: int = 1) -> Callable[Given, None]: ...
@overload
def globaltest(*, min_ranks: int = 1) -> Callable[[Callable[Given, Any]], Callable[Given, None]]: ...
def globaltest(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Run the body once on every rank, for explicit loops over layouts. Its one option is `min_ranks`.

    The body may make dual calls itself, and may call `@autotest` helpers.
    """
    decorate = functools.partial(
        decorated, options=checked_options("@globaltest", options, ["min_ranks"]), is_global=True
    )
    return decorate if function is None else decorate(function)


@contextmanager
def raises(
    expected: type[Exception] | tuple[type[Exception], ...], match: str | None = None
) -> Iterator[None]:
    """A dual call in the block must raise `expected`, on the reference and on every rank of the target."""
    __tracebackhide__ = True
    case = required_case("raises")
    outer, case.expectation = case.expectation, (expected, match)
    wanted = f"{expected!r}" + ("" if match is None else f" matching {match!r}")
    try:
        yield
    except Exception as error:
        if error is not case.rejection:
            raise
        if not is_expected(error, (expected, match)):
            raise AssertionError(f"expected {wanted}, but the reference raised {error!r}") from error
    else:
        raise AssertionError(f"expected {wanted}, but the reference raised nothing")
    finally:
        case.expectation = outer
