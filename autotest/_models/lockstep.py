"""Keep all ranks in step through a model's run, and bring what they see to rank 0.

Each stretch of the user's parallel code is a `Section` of the running case. So an error, a hang or a crash
in it is reported like any other, under the name of the module that was running.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from autotest._engine.transport import Large, gather
from autotest._models.layers import Key
from autotest._models.observations import Observation
from autotest._oracle.trace import tensor_from_json, tensor_to_json
from autotest._program.steps import Section
from autotest._proxy.recorder import FAILED, Recorder
from autotest._proxy.running import UsageError, outside_any_case
from autotest._ranks.link import Level
from autotest._world import world
from autotest.placement import Placement

_PATIENCE = 10  # times the timeout, for what is not one module's forward


class Over(Exception):
    """All ranks raise it together, once there is a finding."""


class Lockstep:
    """The ranks of one `check_model`. Every rank makes the same calls to it, in the same order."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.link = recorder, recorder.link
        self._everyone = Placement(world.device, range(world.size))
        self._where = ""

    def alive(self, leading: bool = False) -> None:
        """While rank 0 is `leading`, only its clock runs, and the others wait for as long as it gets on."""
        waits = leading and self.link.rank
        self.link.status.restart_clock(0 if waits else _PATIENCE * self.recorder.limits.timeout)

    def inside(self, name: str) -> None:
        """This module is running now, and is to blame for an error or a hang."""
        self._where = name
        self.link.status.restart_clock(self.recorder.limits.timeout)
        self.link.status.update(op=name)

    def in_parallel(self, name: str, action: Callable[[], Any]) -> Any:
        """Run the target's code on every rank. Raises `Over` if it fails on any of them."""
        recorder, self._where = self.recorder, name
        index = recorder.begin(Section(name, self._everyone), [])
        self.alive()
        ok = not recorder.is_skipped(index, [])  # it is skipped if it has hung or crashed before
        result = recorder.attempt(index, outside_any_case()(action)) if ok else FAILED
        if ok and not (ok := recorder.meet(index, result is not FAILED) is not None):
            events = [event for event in recorder.trace.seen.events if event.step == index]
            for event in events:  # a model that the target declines does not run, which is no pass
                event.kind = "raised" if event.kind == "refused" else event.kind
            raised = any(event.kind == "raised" for event in events)
            places = self.link.exchange(Level.STEP, "where the model stopped", [not raised, self._where])
            recorder.trace.program[index] = Section(
                min(places.values(), key=lambda at: at[0])[1], self._everyone
            )
        recorder.end(index)
        if not ok:
            raise Over
        return result

    def on_rank_0(self, action: Callable[[], Any]) -> Any:
        """Run the reference's code. Every rank gets its result, which must fit into JSON."""
        result, failure, text = None, None, ""
        self.alive(leading=True)
        try:
            result = None if self.link.rank else outside_any_case()(action)()
        except Exception as error:
            failure = error
            text = str(error) if isinstance(error, UsageError) else f"the plain model raised {error!r}"
        result, text = self.link.exchange(Level.STEP, "the plain model", [result, text])[0]
        self.alive()
        if text:
            raise failure or UsageError(text)
        return result

    def observe(self, phase: str, step: int, wanted: list[Key], own: dict[Key, Any]) -> Iterator[Observation]:
        """Yield on rank 0 the tensors that it names in `wanted`.

        They travel one at a time, and leave `own`.
        """
        names = [[*key, isinstance(each, DTensor)] for key, each in own.items()]
        replies = self.link.exchange(Level.STEP, f"the model's {phase}", [wanted, names])
        held = [
            {(name, path): is_dtensor for name, path, is_dtensor in reply[1]} for reply in replies.values()
        ]
        for key in map(tuple, replies[0][0]):
            self.alive(leading=True)
            tensor = own.pop(key, None)
            if isinstance(tensor, DTensor):  # gathering it would wait for any rank that lacks it
                tensor = tensor.full_tensor() if all(key in each for each in held) else tensor.to_local()
            plain = (
                []
                if tensor is None
                else [torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())]
            )
            if gathered := gather(self.link, Level.STEP, f"the pieces of {key}", plain, _encoded, _decoded):
                pieces = {rank: each[0] for rank, each in gathered.items() if each}
                yield Observation(key, phase, step, pieces, all(each.get(key) for each in held))

    def end_if_wrong(self, found: tuple[str, str, str, list[int]] | None) -> None:
        """Rank 0 gives the name, kind, message and ranks of a finding, if it has one."""
        if found := self.link.exchange(Level.STEP, "the verdict", found)[0]:
            name, kind, message, ranks = found
            index = self.recorder.begin(Section(name, self._everyone), [])
            self.recorder.note(index, kind, message, ranks=ranks)
            self.recorder.end(index)
            raise Over


def _encoded(tensors: list[torch.Tensor], large: Large) -> list[Any]:
    return [tensor_to_json(each, large) for each in tensors]


def _decoded(data: list[Any], large: Large) -> list[torch.Tensor]:
    return [tensor_from_json(each, large) for each in data]
