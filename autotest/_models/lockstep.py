"""Keep all ranks in step through a model's run, and bring what they see to rank 0.

Each stretch of the user's parallel code is a `Section` of the running case. So an error, a hang or a crash
in it is reported like any other, under the name of the module that was running.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from autotest._adapters.dtensor.internals import local_tensor
from autotest._engine.transport import Large, gather
from autotest._models.observations import Key, Observation
from autotest._models.probing import Elements
from autotest._oracle.trace import tensor_from_json, tensor_to_json
from autotest._program.steps import Section
from autotest._proxy.errors import is_our_bug, our_bug_text
from autotest._proxy.recorder import FAILED, Recorder
from autotest._proxy.running import InternalError, UsageError, outside_any_case
from autotest._ranks.link import Level, OutOfStep
from autotest._ranks.status import PATIENCE
from autotest._world import world
from autotest.placement import Placement

_ALONE = (
    "check_model: the plain side runs on rank 0 alone, but its step, loss or before_step {}. "
    "Put what needs other ranks into parallel_step"
)


@dataclass
class Held:
    """What this rank has of one tensor: for each call and micro-batch, the terms that add up to its piece."""

    pieces: list[list[torch.Tensor]]
    elements: Sequence[Elements] = ()  # for each piece, if only these elements belong to the tensor

    def meshes(self) -> list[list[int] | None]:
        """For each term, the ranks that it takes to gather it."""
        terms = (term for piece in self.pieces for term in piece)
        return [
            each.device_mesh.mesh.flatten().tolist() if isinstance(each, DTensor) else None for each in terms
        ]

    def stored(self) -> int:
        """How many of the tensor's elements are in this rank's memory."""
        tensors = [piece[0] for piece in self.pieces]
        local = [(local_tensor(each) if isinstance(each, DTensor) else each).numel() for each in tensors]
        counts = [len(each.source) for each in self.elements] or [each.numel() for each in tensors]
        return sum(
            own * count // max(each.numel(), 1)
            for own, count, each in zip(local, counts, tensors, strict=True)
        )

    def gathered(self, is_complete: bool) -> list[torch.Tensor]:
        """CPU copies of the pieces, and then their positions. DTensors are gathered if `is_complete`."""

        def plain(term: torch.Tensor) -> torch.Tensor:
            if isinstance(term, DTensor):
                term = term.full_tensor() if is_complete else term.to_local()
            return torch.empty(term.shape, dtype=term.dtype).copy_(term.detach())

        pieces = [functools.reduce(torch.add, map(plain, piece)) for piece in self.pieces]
        if not self.elements:
            return pieces
        taken = [piece.flatten()[each.source] for piece, each in zip(pieces, self.elements, strict=True)]
        return [*taken, *(each.target for each in self.elements)]


class Over(Exception):
    """All ranks raise it together, once there is a finding."""


class Lockstep:
    """The ranks of one `check_model`. Every rank makes the same calls to it, in the same order."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.link = recorder, recorder.link
        self._everyone = Placement(world.device, range(world.size))
        self._section = self._where = ""

    def alive(self, leading: bool = False) -> None:
        """While rank 0 is `leading`, only its clock runs, and the others wait for as long as it gets on."""
        waits = leading and self.link.rank
        self.link.status.restart_clock(0 if waits else PATIENCE * self.recorder.limits.timeout)

    def inside(self, title: str, name: str | None) -> None:
        """This module is running now, and is to blame for an error or a hang. With None, the section is."""
        self._where = self._section if name is None else name or title
        self.link.status.restart_clock(self.recorder.limits.timeout * (PATIENCE if name is None else 1))
        self.link.status.update(op=self._where)

    def share(self, about: str, payload: Any) -> dict[int, Any]:
        return self.link.exchange(Level.STEP, about, payload)

    def in_parallel(self, name: str, action: Callable[[], Any]) -> Any:
        """Run the target's code on every rank. Raises `Over` if it fails on any of them."""
        recorder, self._section, self._where = self.recorder, name, name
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

    def try_in_parallel(self, name: str, action: Callable[[], Any]) -> str:
        """As `in_parallel`, but an error is no finding. Returns the first rank's error, or an empty text."""

        def tried() -> str:
            text = ""
            try:
                action()
            except OutOfStep as error:  # another rank has raised, and says why
                if error.level != Level.COLLECTIVE:
                    raise
            except Exception as error:
                text = repr(error)[:500]
            return next(filter(None, self.share(f"the end of {name}", text).values()), "")

        return self.in_parallel(name, tried)

    def comparing(self, name: str, action: Callable[[], Any]) -> Any:
        """Run our own code, which calls the target's collectives. An error in those is the target's."""

        def guarded() -> Any:
            try:
                return action()
            except Exception as error:
                if is_our_bug(error):
                    raise InternalError(our_bug_text(error)) from error
                raise

        return self.in_parallel(name, guarded)

    def on_rank_0(self, action: Callable[[], Any]) -> Any:
        """Run the reference's code. Every rank gets its result, which must fit into JSON."""
        result, failure, text = None, None, ""
        self.alive(leading=True)
        try:
            result = None if self.link.rank else action()
        except OutOfStep as error:
            text = _ALONE.format(error)
        except Exception as error:
            failure = error
            text = str(error) if isinstance(error, UsageError) else f"the plain model raised {error!r}"
        result, text = self.share("the plain model", [result, text])[0]
        self.alive()
        if text:
            raise failure or UsageError(text)
        return result

    def observe(
        self, phase: str, step: int, wanted: list[Key], own: dict[Key, Held], with_others: bool = False
    ) -> Iterator[Observation]:
        """Yield on rank 0 the tensors that it names in `wanted`, and then if asked all others.

        They travel one at a time, and leave `own`.
        """
        listed = [[*key, each.meshes(), each.stored(), len(each.elements)] for key, each in own.items()]
        replies = self.share(f"the model's {phase}", [wanted, listed])
        held: dict[Key, dict[int, Any]] = {(name, path): {} for name, path in replies[0][0]}
        for rank, (_, entries) in replies.items():
            for name, path, *facts in entries:
                is_member = all(mesh is None or rank in mesh for mesh in facts[0])
                if is_member and (with_others or (name, path) in held):
                    held.setdefault((name, path), {})[rank] = facts
        for key, ranks in held.items():
            self.alive(leading=True)
            if not ranks:
                yield from [Observation(key, phase, step, {})] * (not self.link.rank)
                continue
            # Gathering a DTensor would wait for any rank of its mesh that lacks it.
            is_complete = all(
                other in ranks and len(ranks[other][0]) == len(meshes) and ranks[other][0][at] == mesh
                for meshes, *_ in ranks.values()
                for at, mesh in enumerate(meshes)
                for other in mesh or ()
            )
            tensors = own.pop(key).gathered(is_complete) if self.link.rank in ranks else []
            if got := gather(self.link, Level.STEP, f"the pieces of {key}", tensors, _encoded, _decoded):
                ends = {rank: len(got[rank]) - facts[2] for rank, facts in ranks.items()}
                yield Observation(
                    key,
                    phase,
                    step,
                    {rank: got[rank][:end] for rank, end in ends.items()},
                    is_complete and all(None not in facts[0] for facts in ranks.values()),
                    {rank: got[rank][end:] for rank, end in ends.items() if ranks[rank][2]},
                    {rank: facts[1] for rank, facts in ranks.items()},
                )

    def report(self, op: str, kind: str, message: str, ranks: list[int]) -> None:
        """File a finding. The caller then raises `Over`."""
        index = self.recorder.begin(Section(op, self._everyone), [])
        self.recorder.note(index, kind, message, ranks=ranks)
        self.recorder.end(index)


def _encoded(tensors: list[torch.Tensor], large: Large) -> list[Any]:
    return [tensor_to_json(each, large) for each in tensors]


def _decoded(data: list[Any], large: Large) -> list[torch.Tensor]:
    return [tensor_from_json(each, large) for each in data]
