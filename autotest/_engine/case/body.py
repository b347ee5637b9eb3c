"""Run a body on this rank, and say how it ended."""

import traceback
from collections.abc import Callable
from typing import Any

import torch

from autotest._draw.choices import Kind, drawing_from
from autotest._draw.seeds import seed_everything
from autotest._engine.case.gradient_paths import is_pass
from autotest._engine.case.settle import Ending
from autotest._engine.case.swallowed import compared_something_else, rejected_calls
from autotest._engine.settings import Options
from autotest._program.steps import Call
from autotest._proxy.auto_backward import brief, finish
from autotest._proxy.calls.sampling import seed_generators
from autotest._proxy.case import Case
from autotest._proxy.target.errors import PACKAGE, error_text
from autotest._proxy.tensors.running import InternalError, Stop, running
from autotest._ranks.link import Level, OutOfStep


def run_body(
    case: Case,
    body: Callable[[], Any],
    options: Options,
    seed: str,
    leaving: tuple[type[BaseException], ...],
    is_global: bool,
) -> tuple[Ending, BaseException | None]:
    """`leaving` has the exceptions that end a test without failing it."""
    recorder = case.recorder
    seed_generators(
        recorder.target,
        [],
        seed_everything(f"{seed}/{case.choices.pick('constants.seed', Kind.SEED, 2**20)}"),
    )
    try:
        with (
            drawing_from(case.choices),
            running(case),
            torch.set_grad_enabled(torch.is_grad_enabled()),
        ):
            ending = _finished(case, body(), options)
        return ending, None
    except Stop:
        return Ending("stopped"), None
    except OutOfStep as error:
        return Ending("blocked" if error.level == Level.COLLECTIVE else "aborted", str(error)), None
    except InternalError as error:
        return Ending("broken", str(error)), error
    except leaving as error:
        return Ending("left"), error
    except BaseException as error:
        cause = type(error).__name__
        if error is case.rejection:
            last = next(reversed(recorder.trace.program), None)
            if options.check_errors and isinstance(last, Call) and last.must_raise:
                return Ending("done"), None  # the two sides' errors were compared
            return Ending("rejected", error_text(error), cause, len(recorder.trace.program) - 1), error
        if case.outsider_at == len(recorder.trace.program) and not is_global:
            # It has just looked at a tensor that this rank does not hold, which means nothing.
            return Ending("stopped", error_text(error)), None
        theirs = [
            each
            for each in traceback.extract_tb(error.__traceback__)
            if not each.filename.startswith(PACKAGE)
        ]
        frames = "".join(traceback.format_list(theirs[-4:]))
        text = f"{cause}: {str(error)[:2000]}\n{frames[-3000:]}".rstrip()
        recorder.link.status.update(raised=text)
        return Ending("raised", text, cause), error
    finally:
        recorder.link.step = None
        case.close()


def _finished(case: Case, returned: Any, options: Options) -> Ending:
    """The message of "done" says why no backward pass ran; that of "empty", which error the body caught."""
    trace, caught = case.recorder.trace, case.rejection
    own_pass_raised = caught is not None and any(map(is_pass, rejected_calls(trace).values()))
    end = finish(case, returned, options.auto_backward)
    if caught is not None and not (case.models or compared_something_else(trace, end.returned)):
        return Ending("empty", brief(caught))
    if not case.compared:
        return Ending("empty")
    if caught is not None and own_pass_raised:
        return Ending("done", f"the reference's backward raised {brief(caught)}")
    return Ending("done", end.why_not)
