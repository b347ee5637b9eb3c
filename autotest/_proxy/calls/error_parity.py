"""A call that the reference has rejected, and that the target must reject too."""

from typing import Any

from autotest._proxy.calls.dual_call import DualCall
from autotest._proxy.target.errors import is_expected, message_of
from autotest._proxy.target.recorder import FAILED
from autotest._proxy.target.refusals import is_refusal


def demand_error(call: DualCall, expectation: tuple[Any, str | None]) -> None:
    """The reference has raised, and so must the target."""
    recorder, index = call.recorder, call.index
    call.amend(must_raise=expectation)

    def try_target() -> None:
        try:
            call.call_target()
        except Exception as error:
            may_decline = expectation[0] is not NotImplementedError and message_of(error) is not None
            declined = may_decline and is_refusal(recorder.target, error, recorder.trace, index)
            if declined or not is_expected(error, expectation):
                raise
        else:
            if recorder.holds(index):
                recorder.note(index, "accepted", "the reference raised, but the target did not")

    if not call.is_skipped():
        ok = call.is_runnable() and recorder.attempt(index, try_target) is not FAILED
        recorder.agree(index, ok, always=True)
    recorder.end(index)
