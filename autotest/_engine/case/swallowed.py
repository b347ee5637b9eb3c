"""What is left to compare after a body has caught an error of the reference and gone on."""

from collections.abc import Collection

from autotest._engine.case.gradient_paths import is_pass
from autotest._oracle.evidence.trace import Trace
from autotest._program.steps import TO_GLOBAL, Call, Var, needed_steps


def rejected_calls(trace: Trace) -> dict[int, Call]:
    """The calls in which the reference raised, so that the target was never asked."""
    return {
        at: step
        for at in sorted(trace.skipped)
        if isinstance(step := trace.program[at], Call) and not (trace.expected.get(at) or step.must_raise)
    }


def compared_something_else(trace: Trace, returned: Collection[Var]) -> bool:
    """Whether any call was more than the making of arguments for those that the reference rejected.

    Making or moving a tensor is no more than that. If the body falls back to returning an input, neither
    is any other call that led up to a rejected one.
    """
    rejected = rejected_calls(trace)
    calls = {
        at: step
        for at, step in enumerate(trace.program)
        if isinstance(step, Call)
        and at not in rejected
        and (step.must_raise or step.op.custom or (step.reads and step.op.name != TO_GLOBAL))
        and (step.must_raise or not is_pass(step))
    }
    made = {var for call in calls.values() for var in call.writes}
    if rejected and returned and made.isdisjoint(returned):
        return bool(calls.keys() - needed_steps(trace.program, list(rejected)))
    return bool(calls)
