"""From the workers' states to a fault: what happened, on which ranks, and at which step."""

import re
import signal
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from autotest._core.findings import name_ranks
from autotest._ranks.activity import PREPARING, Activity

State = dict[str, Any]  # a reading of a worker's status, with the process's CPU time and stack

SIDES = ("target", "reference")  # the phases of a step
# How a body can run out of time, as `Fault.overran` says it: in its own code between two steps,
# while going from step to step, over all the steps of a @globaltest, or while its case is judged.
STILL, MOVING, IN_ALL, JUDGED = "still", "moving", "in all", "judged"

_IN_TORCH_DISTRIBUTED = re.compile(
    r"distributed/(distributed_c10d|_functional_collectives|c10d_logger)\.py|ranks/guard\.py"
)
_PLUMBING = re.compile(
    r"/(_pytest|pluggy|autotest/(_ranks|_plugin|_engine|_proxy|_api|_adapters|targets))/|"
    r"/(runpy|contextlib)\.py|<frozen runpy|<string>|/bin/pytest|pytest/__main__"
)
_IDLE = re.compile(r"/(threading|queue|selectors|thread)\.py")
_OBSERVER = "_ranks/activity.py"
_SIGNALS = {int(member): member.name for member in signal.Signals}
_MOST_FRAMES = 14


@dataclass
class Fault:
    """A hang or a crash, as the supervisor saw it. It costs the team its workers."""

    kind: str  # crash, hang or desync
    ranks: list[int]
    message: str
    position: dict[str, Any]  # what the first of `ranks` had published
    overran: str = ""  # how the body ran out of time, if no step hung
    budget: str = ""  # the account of the budget for tracing and compiling, if that ran out
    endless: bool = False  # a single trace, compilation or import took most of that budget
    output: dict[int, State] = field(default_factory=dict)  # each rank's last stdout and stderr


def preparation(state: State) -> str:
    """What a rank is doing that counts towards the budget."""
    activity = state["activity"]
    if activity & (Activity.COMPILING | Activity.BUILDING):
        stage = state["position"].get("stage")
        return f"compiling with {stage[0]}" if stage else "compiling"
    return "tracing a decomposition" if activity & Activity.TRACING else "importing a module"


def _frames(dump: str) -> list[str]:
    """The main thread's, innermost first. faulthandler prints that thread last.

    On an accelerator a backward pass has a thread of its own, whose frames then come first.
    """
    texts = re.split(
        r"^(?:Current thread|Thread|Stack) .*:$",
        dump.partition("\nExtension modules:")[0],
        flags=re.MULTILINE,
    )
    *others, main = ([line.strip() for line in re.findall(r"(?m)^\s*File .*", text)] for text in texts)
    if not (main and main[0].endswith(" in _engine_run_backward")):
        return main
    working = (
        other for other in others if other and not _IDLE.search(other[0]) and _OBSERVER not in "".join(other)
    )
    return [frame for thread in (*working, main) for frame in thread]


def _stack(state: State) -> str:
    frames = _frames(state["stack"])
    shown = [*frames[:1], *(frame for frame in frames[1:] if not _PLUMBING.search(frame))]
    if len(shown) > _MOST_FRAMES:
        shown[_MOST_FRAMES - 4 : -4] = ["..."]
    return textwrap.indent("\n".join(shown) or "(the process gave no stack)", "    ")


def place(position: dict[str, Any]) -> str:
    phase = position.get("phase")
    if phase in SIDES:
        if "step" not in position:
            return f"before the first step, on the {phase}"
        return f"in step {position['step']}, {position['op']}, on the {phase}"
    if phase == "body":
        return "in the test's body" + (
            f", after step {position['step']}, {position['op']}" if position.get("step") is not None else ""
        )
    return f"in the test's {phase}" if phase else "while starting"


def progress(position: dict[str, Any]) -> str:
    """How far a body has come, without the op, which is not to blame."""
    if position.get("step") is not None:
        return f"at step {position['step']}"
    return (
        f"after call {position['helper']} of a helper" if position.get("helper") else "before its first step"
    )


def crash(rank: int, code: int, state: State) -> Fault:
    if (position := state["position"]).get("broke_device"):
        headline = f"rank {rank} left its device unusable {place(position)}, so the workers were replaced"
        return Fault("crash", [rank], f"{headline}\n{position['raised']}", position)
    how = f"exited with status {code}"
    if code < 0:
        how = f"was killed by {_SIGNALS.get(-code, f'signal {-code}')}"
    lines = [f"rank {rank} {how} {place(state['position'])}"]
    if _frames(state["stack"]):
        lines += ["its stack, most recent call first:", _stack(state)]
    if last_words := state["stderr"].strip().splitlines()[-6:]:
        lines += ["the end of its stderr:", textwrap.indent("\n".join(last_words)[-1500:], "    ")]
    return Fault("crash", [rank], "\n".join(lines), state["position"])


def stuck_ranks(states: Mapping[int, State]) -> list[int]:
    """The ranks that the others wait for. Only a stack tells whether a rank waits in a collective."""
    waiting = {
        rank for rank, state in states.items() if state["waiting"] or state["position"].get("phase") == "done"
    }
    in_transport = {
        rank
        for rank, state in states.items()
        if _IN_TORCH_DISTRIBUTED.search("".join(_frames(state["stack"])[:1]))
    }
    everyone = sorted(states)
    return (
        [r for r in everyone if r not in waiting | in_transport]
        or [r for r in everyone if r not in waiting]
        or everyone
    )


def blocking_raisers(states: Mapping[int, State]) -> list[int]:
    """The ranks that have raised, if that may be why the others are stuck."""
    raisers = [rank for rank in sorted(states) if states[rank]["position"].get("raised")]
    return [] if set(raisers) & set(stuck_ranks(states)) else raisers


def _stacks(states: Mapping[int, State], stuck: list[int], doing: str = "stuck") -> list[str]:
    return [
        f"rank {rank} is {doing if rank in stuck else 'waiting for the others'}, most recent call first:\n"
        + _stack(states[rank])
        for rank in sorted(states, key=lambda rank: (rank not in stuck, rank))
    ]


def stall(states: Mapping[int, State], seconds: float, stuck: list[int] | None = None) -> Fault:
    """Nobody has died, and nobody gets on."""
    stuck = stuck or stuck_ranks(states)
    stacks = _stacks(states, stuck)
    if raisers := blocking_raisers(states):
        position = states[raisers[0]]["position"]
        headline = f"{name_ranks(raisers)} raised {place(position)}, and left {name_ranks(stuck)} blocked"
        return Fault("desync", raisers, "\n".join([headline, position["raised"], *stacks]), position)
    state = states[stuck[0]]
    headline = f"{name_ranks(stuck)} did not finish within {seconds:g} s, {place(state['position'])}"
    if state["activity"] & PREPARING:
        headline += f", while {preparation(state)}"
    return Fault("hang", stuck, "\n".join([headline, *stacks]), state["position"])


def slow_body(states: Mapping[int, State], ranks: list[int], seconds: float, how: str) -> Fault:
    """A case has run out of time, although none of its steps hangs."""
    position = min((states[rank]["position"] for rank in ranks), key=lambda each: each.get("step") or 0)
    late = f"the body ran out of time: {name_ranks(ranks)} did not finish it within {seconds:g} s"
    many = f"; no step hung, and it was still going on {progress(position)}"
    headline = {
        STILL: f"{late}; it was in its own code, {progress(position).replace('at step', 'after step')}",
        MOVING: late + many,
        IN_ALL: f"{late}, the limit for all its steps together{many}",
        JUDGED: f"the body finished, but judging its case did not within {seconds:g} s",
    }[how]
    message = "\n".join([headline, *_stacks(states, ranks, "stuck" if how == STILL else "running")])
    return Fault("hang", ranks, message, {**position, "phase": "body"}, overran=how)


def out_of_budget(
    states: Mapping[int, State], ranks: list[int], budget: float, waited: float, endless: bool
) -> Fault:
    """`ranks` are still preparing. That is a finding only if one piece of that work seems `endless`."""
    state = states[ranks[0]]
    account = (
        f"the test's budget of {budget:g} s for tracing and compiling ran out after {waited:.0f} s of "
        f"{preparation(state)} {place(state['position'])}"
    )
    lines = [f"{name_ranks(ranks)} did not finish {preparation(state)}", account, *_stacks(states, ranks)]
    message = "\n".join(lines) if endless else account
    return Fault("hang", ranks, message, state["position"], budget=account, endless=endless)
