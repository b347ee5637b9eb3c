"""Tell a target that declines a call from one that fails in it."""

from autotest._oracle.trace import Trace
from autotest.targets.protocol import Target


def is_refusal(target: Target, error: BaseException, trace: Trace, index: int) -> bool:
    """Whether `error`, which the target raised in step `index`, says that it does not support that call."""
    return isinstance(error, Exception) and target.refuses(error)
