"""What NumPy as the reference asks of the engine: a slow start, and an account of what it judged."""

from autotest._catalog.counterparts import torchs_counterparts
from autotest._core.findings import BY_NUMPY, References
from autotest._oracle.evidence.trace import Trace
from autotest._program.steps import Call
from autotest._proxy.tensors.running import running
from autotest._ranks.link import Level, Link
from autotest._ranks.store import STARTUP_SECONDS


def load_counterparts(link: Link) -> None:
    """Import them on all ranks together and outside any case's time, so that no case waits for that."""
    link.status.restart_clock(STARTUP_SECONDS)
    with running(None):
        torchs_counterparts()
    link.exchange(Level.STEP, "loading NumPy's counterparts")


def count_references(trace: Trace) -> References:
    counts: References = {}
    for at, step in enumerate(trace.program):
        if isinstance(step, Call) and at not in trace.skipped and trace.expected.get(at):
            for what in filter(None, [step.with_numpy and BY_NUMPY, step.without_numpy]):
                row = counts.setdefault(step.op.name, {})
                row[what] = row.get(what, 0) + 1
    return counts
