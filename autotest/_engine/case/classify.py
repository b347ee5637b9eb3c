"""From how the body ended on each rank to whether the case counts as checked, rejected or unsupported."""

from autotest._engine.case.settle import Ending, constants_differ
from autotest._engine.outcome import Outcome
from autotest._proxy.tensors.running import InternalError, UsageError
from autotest._ranks.link import Level, OutOfStep

_CONSTANTS_DIFFER = (
    "a plain tensor or module that entered the case is not the same on all ranks; if it is random and made "
    "on import, call torch.manual_seed first"
)


def classify(
    outcome: Outcome,
    endings: list[Ending],
    error: BaseException | None,
    is_global: bool,
    calls_compared: bool,
    declined_forward: int,
) -> BaseException | None:
    """Set the outcome's status and reasons. Returns the error to end the test with, if it must end.

    The status is about the forward calls. `declined_forward` says how many of them the target declined.
    """
    ways = {each.how for each in endings}
    first_line = next((each.message.partition("\n")[0][:200] for each in endings if each.message), "")
    if "broken" in ways:
        outcome.status = "empty"
        return InternalError(next(each.message for each in endings if each.how == "broken"))
    elif (
        "left" in ways
        or ways == {"raised"}
        or ways == {"raised", "rejected"}
        or (ways == {"rejected"} and is_global)
    ):
        outcome.status = "checked" if outcome.findings else "empty"
        return error or OutOfStep(Level.CASE, "another rank left the test")
    elif constants_differ(endings):
        outcome.status = "empty"
        return UsageError(_CONSTANTS_DIFFER)
    elif outcome.findings and ways != {"rejected"}:
        outcome.status = "checked"
    elif ways == {"rejected"}:
        outcome.status, outcome.reasons = "rejected", [f"the reference raised {first_line}"]
    elif is_global and ways - {"done", "empty"}:
        why = next(iter(outcome.reasons), "a rank outside its placement has no such tensor")
        outcome.status = "unsupported"
        return UsageError(
            f"the body ended early, as it read the target's side of a tensor that has none: {why}"
        )
    elif ways == {"empty"} and first_line:
        outcome.status = "rejected"
        outcome.reasons = [f"the body caught the reference's error and compared nothing else: {first_line}"]
    elif declined_forward or (outcome.reasons and not calls_compared):
        outcome.status = "checked" if is_global and calls_compared else "unsupported"
        outcome.refusals = max(declined_forward - (outcome.status == "unsupported"), 0) if is_global else 0
    elif ways == {"empty"}:
        outcome.status = "empty" if is_global else "rejected"
        outcome.reasons = [] if is_global else ["the body made no dual call and returned no dual tensor"]
    elif ways != {"done"} and not outcome.reasons:
        outcome.status = "rejected"
        outcome.reasons = [f"a rank outside the placement could not use the target's side: {first_line}"]
    return None
