"""Run functions through `torch.compile` so that a fall-back to eager cannot go unnoticed.

Every private API of dynamo and inductor that the package uses is here.
"""

import logging
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from autotest._core.hints import hint
from autotest._ranks.status import WorkerStatus

OFF = "off"
DEFAULT_BACKEND = "aot_eager"  # compiles forward and backward, and needs no C++ compiler

Backend = str | Callable[..., Any]


class NotCompiled(NotImplementedError):
    """Says why the backend has not run the program. Such a case is neither a pass nor a finding."""


def chosen_backend(asked: Any, of_run: str | None) -> Backend | None:
    """`asked` is the test's `check_graph`."""
    if of_run == OFF or asked is False:
        return None
    if asked is None:
        return of_run
    return (of_run or DEFAULT_BACKEND) if asked is True else asked


def backend_name(backend: Backend) -> str:
    return backend if isinstance(backend, str) else getattr(backend, "__name__", type(backend).__name__)


def find_backend(backend: Backend) -> Callable[..., Any]:
    from torch._dynamo import list_backends, lookup_backend

    if isinstance(backend, str) and backend not in (names := list_backends(exclude_tags=())):
        raise ValueError(f"torch.compile has no backend {backend!r}; {hint(backend, names, list_backends())}")
    return lookup_backend(backend)


@contextmanager
def compiling(status: WorkerStatus, timeout: float) -> Iterator[None]:
    """A context for the compiled run of one case, whose backward may be compiled only when it is called.

    It tells the leader when a compilation is under way, which counts towards the budget and not the timeout.
    """

    def start(_: Any = None) -> None:
        status.update(compiling=True)

    def end(_: Any = None) -> None:
        status.restart_clock(timeout)
        status.update(compiling=False)

    start()
    from torch import _dynamo as dynamo
    from torch._functorch import config as functorch
    from torch._inductor import config as inductor

    dynamo.reset()
    with ExitStack() as stack:
        stack.enter_context(dynamo.config.patch(suppress_errors=False))
        # These caches would answer for a backend that has changed since. Built kernels are still reused.
        stack.enter_context(functorch.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False))
        stack.enter_context(inductor.patch(fx_graph_cache=False, fx_graph_remote_cache=False))
        stack.enter_context(inductor.patch(compile_threads=1))  # a pool would outlive a killed worker
        # pytest gives this logger handlers, and dynamo then writes out a slow trace that nobody asked for.
        tracer = logging.getLogger("torch.__trace")
        pytests = [handler for handler in tracer.handlers if type(handler).__module__.startswith("_pytest")]
        for handler in pytests:
            tracer.removeHandler(handler)
            stack.callback(tracer.addHandler, handler)
        dynamo.callback_handler.register_start_callback(start)
        dynamo.callback_handler.register_end_callback(end)
        stack.callback(dynamo.reset)  # which drops the callbacks too
        end()
        yield


def compiled(function: Callable[..., Any], backend: Backend, must_run: bool = True) -> Callable[..., Any]:
    """`function` as one graph. Without `must_run`, it may turn out to have no op for the backend."""
    import torch
    from torch._dynamo.exc import BackendCompilerFailed, FailOnRecompileLimitHit, Unsupported

    compile_graph, counts = find_backend(backend), {"compiled": 0, "run": 0}

    def watched(graph: Any, examples: Any) -> Callable[..., Any]:
        counts["compiled"] += 1
        made = compile_graph(graph, examples)

        def run(*args: Any) -> Any:
            counts["run"] += 1
            return made(*args)

        return run

    def whole(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # dynamo files graphs, and counts recompilations, by code object.
    fresh = types.FunctionType(whole.__code__.replace(), whole.__globals__, closure=whole.__closure__)
    optimised = torch.compile(fresh, backend=watched, fullgraph=True, dynamic=False)

    def call(*args: Any, **kwargs: Any) -> Any:
        before = counts["run"]
        try:
            result = optimised(*args, **kwargs)
        except BackendCompilerFailed as error:
            raise error.inner_exception from None
        except Exception as error:
            if counts["compiled"] and not isinstance(error, Unsupported | FailOnRecompileLimitHit):
                raise
            why = str(error).strip().partition("\n")[0]
            raise NotCompiled(f"dynamo made no single graph of it: {why}") from None
        if must_run and counts["run"] == before:
            raise NotCompiled(
                "the backend was never called: the program has no op, or dynamo is turned off, "
                "as by TORCHDYNAMO_DISABLE or TORCH_COMPILE_DISABLE"
            )
        return result

    return call
