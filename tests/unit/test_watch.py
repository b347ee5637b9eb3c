"""The leader's verdicts on time, from made-up inspections of two workers. No time really passes."""

import pytest

from autotest._ranks.activity import Activity, activity_in
from autotest._ranks.budget import Budget
from autotest._ranks.status import WorkerStatus
from autotest._ranks.waits import Waits
from autotest._ranks.watch import Watch

IMPORT_DUMP = (
    'Current thread 0x1 (most recent call first):\n  File "<frozen importlib._bootstrap>", line 2 in f\n'
)


def state(now, since, allowed, step=0, phase="target", **more):
    """Of a worker whose case began at 0, and which last moved at `since`."""
    position = {"run_id": "0.0", "step": step, "op": f"op{step}", "phase": phase}
    usual = {"waiting": False, "activity": 0, "unobserved": 0, "in_one_trace": 0, "cpu": now, "stack": ""}
    return {"elapsed": now, "allowed": allowed, "position": position, "unmoved": now - since} | usual | more


def watch(timeout, first, second=None, until=1000, budget=None):
    """`first` and `second` give a rank's state at a time. Returns the fault, its time and what was said."""
    said = []
    watcher = Watch(budget or Budget(timeout), Waits("test_it", said.append, 0), 0, 0)
    for tick in range(1, 2 * until):
        if fault := watcher.examine({0: first(tick / 2), 1: (second or first)(tick / 2)}, tick / 2):
            return fault, tick / 2, said
    return None, until, said


def test_many_quick_steps_are_the_fault_of_the_body():
    fault, when, _ = watch(2, lambda now: state(now, now - 0.001, 2, step=int(now * 1000)))
    assert fault.message.startswith("the body ran out of time") and fault.position["phase"] == "body"
    assert 2 < when <= 3


def test_a_step_that_begins_late_gets_a_whole_timeout():
    def hanging(now):
        return state(now, min(now, 19), 20, step=min(int(now), 19))

    fault, when, said = watch(20, hanging)
    assert (fault.position["op"], fault.position["phase"]) == ("op19", "target") and 39 <= when <= 40
    assert "is waiting for its slow body, at step 10" in said[0]

    fault, when, _ = watch(20, lambda now: hanging(now) if now < 30 else state(now, 30, 20, step=20))
    assert fault.position["phase"] == "body" and when <= 31


def test_a_rank_that_waits_for_a_slow_body_is_not_blamed():
    fault, _, _ = watch(
        2, lambda now: state(now, 0, 2, waiting=True), lambda now: state(now, 0, 2, phase="body")
    )
    assert fault.ranks == [1] and "in its own code" in fault.message


def test_steps_that_restart_the_clock_still_end():
    fault, when, _ = watch(5, lambda now: state(now, now, 5, step=int(now * 9), elapsed=0))
    assert "all its steps together" in fault.message and 50 <= when <= 52


def test_one_rank_that_compiles_stops_the_clock_of_all():
    def compiling(now):
        return state(now, 0, 2, activity=Activity.COMPILING * (now <= 20))

    fault, when, said = watch(2, lambda now: state(now, 0, 2, waiting=True), compiling)
    assert not fault.budget and 22 <= when <= 23.5
    assert said == [
        "autotest: after 10 s, test_it is compiling in step 0, op0, on the target "
        "(rank 1; 10 s of its budget of 30 s are used)"
    ]


@pytest.mark.parametrize(
    ("timeout", "activity", "stuck", "end", "endless"),
    [
        (40, Activity.TRACING, False, 120, False),
        (40, Activity.TRACING, True, 120, True),
        (40, Activity.TRACING | Activity.COMPILING, False, 120, False),
        (2, Activity.COMPILING, False, 30, True),
        (2, Activity.COMPILING | Activity.BUILDING, False, 330, True),
    ],
)
def test_the_budget_ends_a_wait(timeout, activity, stuck, end, endless):
    fault, when, said = watch(
        timeout, lambda now: state(now, 0, timeout, activity=activity, in_one_trace=now * stuck)
    )
    assert end <= when <= end + 1 and fault.endless == endless
    assert len(said) == (end + 20) // 30


def test_new_workers_go_on_with_the_same_budget():
    def tracing(now):
        return state(now, 0, 20, activity=Activity.TRACING)

    budget = Budget(20)
    assert watch(20, tracing, until=45, budget=budget)[0] is None
    assert 15 <= watch(20, tracing, budget=budget)[1] <= 17


def test_a_stack_dump_counts_while_a_worker_holds_the_gil():
    importing = watch(2, lambda now: state(now, 0, 2, unobserved=now, stack=IMPORT_DUMP), until=20)
    assert importing[0] is None
    dump = IMPORT_DUMP.replace("<frozen importlib._bootstrap>", "re.py")
    fault, when, _ = watch(2, lambda now: state(now, 0, 2, unobserved=now, stack=dump, activity=8))
    assert not fault.budget and when <= 5


def test_importing_inductor_is_not_building_with_it():
    frame = '  File "/torch/_inductor/compile_fx.py", line 5 in {}\n'
    assert not activity_in(frame.format("<module>")) & Activity.BUILDING
    assert activity_in(frame.format("compile_fx")) & Activity.BUILDING


@pytest.mark.parametrize(
    ("doing", "line"),
    [
        ({}, "is waiting for a slow step, step 0, op0, on the target"),
        (
            {"activity": Activity.JUDGING, "phase": "body"},
            "is waiting for the judging of a case that ends in op0",
        ),
        (
            {"activity": Activity.SHRINKING, "elapsed": 0, "unmoved": 0},
            "has been shrinking a finding for 10 s",
        ),
        ({"position": {"phase": "teardown"}}, "is waiting for the teardown of the test's fixtures"),
    ],
)
def test_a_long_wait_is_named(doing, line):
    [said] = watch(60, lambda now: state(now, 0, 60, **doing), until=20)[2]
    assert f"test_it {line}" in said


def test_many_quick_cases_are_no_wait():
    assert watch(60, lambda now: state(now, now, 60, elapsed=0), until=100) == (None, 100, [])


def test_a_figure_for_the_last_job_is_ignored(tmp_path):
    worker, agent = WorkerStatus(tmp_path / "status"), WorkerStatus(tmp_path / "status")
    worker.begin_job(2, 0.25)
    assert worker.budget_used == 0.25
    agent.set_budget_used(1, 0.75)
    assert worker.budget_used == 0
    agent.set_budget_used(2, 0.5)
    assert worker.budget_used == 0.5


@pytest.mark.parametrize(("connects_for", "hangs_at"), [(55, 60), (1000, 185)])
def test_connecting_is_off_the_clock_but_not_for_ever(connects_for, hangs_at):
    def rank(now):
        seen = state(now, 0 if now < connects_for else connects_for, 5)
        return seen | {"position": seen["position"] | {"connecting": now < connects_for}}

    fault, when, said = watch(5, rank)
    assert fault.kind == "hang" and hangs_at - 1 <= when <= hangs_at + 2 and "to connect" in said[0]
