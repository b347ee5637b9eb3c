"""The engine and the oracle in the test's own process, with no ranks and no process group."""

import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

from autotest._core.world import world
from autotest._engine.recovery.journal import Journal
from autotest._engine.runner import TestRun
from autotest._engine.search.loop import run_test
from autotest._engine.settings import Options, Settings
from autotest._oracle.evidence.trace import RankTrace, Trace
from autotest._oracle.gathered import GatheredCase
from autotest._oracle.judge import judge
from autotest._oracle.tensors.closeness import Strictness
from autotest._program.replay import shard
from autotest._program.steps import Call, Modes, Op, Place, Var
from autotest._ranks.link import Link
from autotest._ranks.status import WorkerStatus
from autotest._report.scripts.script import describe
from autotest.placement import Layout, Placement
from autotest.targets.protocol import Piece


def run_here(body, n=1, **options):
    """The tally of `body` as an `@autotest` function on one rank, with plain torch as the target."""
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(WorkerStatus(Path(folder) / "status")) as status,
        mock.patch.object(world, "size", 1),
    ):
        link, journal = Link(None, 0, 1, status), Journal([], [], None)
        test = TestRun(body.__name__, Settings(target="torch"), link, journal, describe)
        run_test(test, body, body, Options(n=n, **options), is_global=False)
    return test.tally


def traces(function, given, given_sbp, held, held_sbp, events=()):
    """Each rank's trace of `function(given)`, for a target whose ranks return the tensors in `held`.

    The ranks are in a row. `events` has the rank and the `Event` of anything else that they saw.
    """
    mesh, expected = Placement("cpu", range(len(held))), function(given)
    before, after = Layout(mesh, (given_sbp,)), Layout(mesh, (held_sbp,))
    op = Op(f"torch.{function.__name__}", function, function)
    call = Call(op, (Var(0),), {}, mesh, Modes.now(), Var(1))
    trace = Trace([Place(Var(0), given, before, [given], False), call])
    trace.expected[1]["x1"] = expected
    found = []
    for rank, local in enumerate(held):
        seen = RankTrace(events=[event for where, event in events if where == rank])
        own = shard(given, before.indices(given.shape, rank))
        seen.actual[0]["x0"] = Piece(own, tuple(given.shape), given.dtype, before)
        seen.actual[1]["x1"] = Piece(local, tuple(expected.shape), expected.dtype, after)
        found.append(replace(trace, seen=RankTrace.from_json(seen.to_json([]), [])))
    return found


def verdict_on(traces, strictness):
    ranks = {rank: trace.seen for rank, trace in enumerate(traces)}
    return judge(GatheredCase(traces[0], ranks, strictness), len(traces[0].program))


def judged(*arguments, **keywords):
    """The verdict on what `traces` makes of these arguments."""
    return verdict_on(traces(*arguments, **keywords), Strictness())
