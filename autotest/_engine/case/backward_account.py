"""Whether a case compared a gradient, and if its inputs needed one and it did not, why."""

from dataclasses import dataclass

from autotest._core.findings import UNJUDGED, Gradients
from autotest._engine.outcome import Outcome
from autotest._engine.settings import Options
from autotest._oracle.evidence.trace import Trace
from autotest._program.steps import Call, Place


@dataclass(frozen=True)
class BackwardFacts:
    """What is known of a case's backward passes. The reasons are empty where they do not apply."""

    compared: bool
    declined: str  # the target's refusal of a backward pass
    unjudged: str  # why the judge could not tell whether a gradient is right
    not_run: str  # why no backward pass ran from what the body returned


def account_for_backward(
    outcome: Outcome, trace: Trace, function: str, options: Options, facts: BackwardFacts
) -> None:
    """Fill in `outcome.gradients`, once the forward calls have given the outcome its status.

    With `auto_backward=True`, a case is rejected if the body or the reference kept backward from running.
    """
    if not options.check_values:  # a gradient of the right shape is not yet right
        outcome.backward_calls = {}
        return
    required = options.auto_backward is True
    account = outcome.gradients[function] = Gradients(options.auto_backward)
    if outcome.status != "checked":
        return
    if facts.compared:
        account.cases["checked"] = 1
        return
    if not (required or facts.declined or (options.auto_backward and _needs_gradients(trace))):
        return
    if outcome.findings:
        state, why = "failed", "a finding came before the gradients"
    elif facts.declined:
        state, why = "unsupported", f"the target declined {facts.declined}"
    elif facts.unjudged:
        state, why = "not_compared", f"{UNJUDGED}: {facts.unjudged}"
    else:
        state, why = "not_compared", facts.not_run or "the backward pass reached no input"
        outcome.reasons.append(f"backward did not run: {why}")
        outcome.status = "rejected" if required else outcome.status
    account.reasons[why] = 1
    if outcome.status == "checked":
        account.cases[state] = 1


def _needs_gradients(trace: Trace) -> bool:
    """Whether a call that was compared took or made a tensor that requires a gradient."""
    inputs = {step.var for step in trace.program if isinstance(step, Place) and step.requires_grad}
    return any(
        isinstance(step, Call)
        and trace.expected.get(at)
        and (step.differentiable or not inputs.isdisjoint(step.reads))
        for at, step in enumerate(trace.program)
    )
