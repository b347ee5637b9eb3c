"""From the workers' states to a fault: what happened, on which ranks, and at which step."""

import re
import signal
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from autotest._findings import name_ranks

State = dict[str, Any]  # a beacon's reading, with the process's CPU time and stack

_PREPARING = re.compile(
    r"<frozen importlib|_dynamo/convert_frame\.py|tensor/_decompositions\.py|"
    r"_inductor/(compile_fx|codecache|async_compile)\.py|cpp_extension\.py"
)
_IN_TORCH_DISTRIBUTED = re.compile(
    r"distributed/(distributed_c10d|_functional_collectives|c10d_logger)\.py|ranks/guard\.py"
)
_PLUMBING = re.compile(
    r"/(_pytest|pluggy|autotest/(_ranks|_plugin|_engine|_proxy|_api|_adapters|targets))/|"
    r"/(runpy|contextlib)\.py|<frozen runpy|<string>|/bin/pytest|pytest/__main__"
)
_SIGNALS = {int(each): each.name for each in signal.Signals}
_MOST_FRAMES = 14


@dataclass
class Fault:
    kind: str  # crash, hang or desync
    ranks: list[int]
    message: str
    position: dict[str, Any]  # what the first of `ranks` had published
    output: dict[int, State] = field(default_factory=dict)  # each rank's last stdout and stderr


def is_preparing(state: State) -> bool:
    """Importing, compiling or tracing, which may take long the first time."""
    return state["position"].get("compiling", False) or _PREPARING.search(state["stack"]) is not None


def _frames(dump: str) -> list[str]:
    """The main thread's, innermost first. faulthandler prints that thread last."""
    thread = re.split(
        r"^(?:Current thread|Thread|Stack) .*:$",
        dump.partition("\nExtension modules:")[0],
        flags=re.MULTILINE,
    )[-1]
    return [line.strip() for line in thread.splitlines() if line.strip().startswith("File ")]


def _stack(state: State) -> str:
    frames = _frames(state["stack"])
    shown = [*frames[:1], *(frame for frame in frames[1:] if not _PLUMBING.search(frame))]
    if len(shown) > _MOST_FRAMES:
        shown[_MOST_FRAMES - 4 : -4] = ["..."]
    return textwrap.indent("\n".join(shown) or "(the process gave no stack)", "    ")


def _place(position: dict[str, Any]) -> str:
    phase = position.get("phase")
    if phase in ("target", "reference"):
        if "step" not in position:
            return f"before the first step, on the {phase}"
        return f"in step {position['step']}, {position['op']}, on the {phase}"
    if phase == "body":
        return "in the test's body" + (
            f", after step {position['step']}, {position['op']}" if position.get("step") is not None else ""
        )
    return f"in the test's {phase}" if phase else "while starting"


def crash(rank: int, code: int, state: State) -> Fault:
    how = f"exited with status {code}"
    if code < 0:
        how = f"was killed by {_SIGNALS.get(-code, f'signal {-code}')}"
    lines = [f"rank {rank} {how} {_place(state['position'])}"]
    if _frames(state["stack"]):
        lines += ["its stack, most recent call first:", _stack(state)]
    if last_words := state["stderr"].strip().splitlines()[-6:]:
        lines += ["the end of its stderr:", textwrap.indent("\n".join(last_words)[-1500:], "    ")]
    return Fault("crash", [rank], "\n".join(lines), state["position"])


def stall(states: Mapping[int, State], seconds: float) -> Fault:
    """Nobody has died, and nobody gets on."""
    waiting = {
        rank for rank, state in states.items() if state["waiting"] or state["position"].get("phase") == "done"
    }
    in_transport = {
        rank
        for rank, state in states.items()
        if _IN_TORCH_DISTRIBUTED.search("".join(_frames(state["stack"])[:1]))
    }
    everyone = sorted(states)
    stuck = (
        [r for r in everyone if r not in waiting | in_transport]
        or [r for r in everyone if r not in waiting]
        or everyone
    )
    raisers = [rank for rank in everyone if states[rank]["position"].get("raised")]
    stacks = [
        f"rank {rank} is {'stuck' if rank in stuck else 'waiting for the others'}, most recent call first:\n"
        + _stack(states[rank])
        for rank in sorted(everyone, key=lambda rank: rank not in stuck)
    ]
    if raisers and not set(raisers) & set(stuck):
        position = states[raisers[0]]["position"]
        headline = f"{name_ranks(raisers)} raised {_place(position)}, and left {name_ranks(stuck)} blocked"
        return Fault("desync", raisers, "\n".join([headline, position["raised"], *stacks]), position)
    position = states[stuck[0]]["position"]
    headline = f"{name_ranks(stuck)} did not finish within {seconds:g} s, {_place(position)}"
    return Fault("hang", stuck, "\n".join([headline, *stacks]), position)
