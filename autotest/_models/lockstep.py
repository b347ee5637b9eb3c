"""Keep all ranks in step through a model's run, and bring what they see to rank 0.

Each stretch of the user's parallel code is a `Section` of the running case. So an error, a hang or a crash
in it is reported like any other, under the name of the module that was running.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from autotest._core.findings import Input
from autotest._core.world import world
from autotest._engine.transport import Large, gather
from autotest._models.drawn import Unfit
from autotest._oracle.evidence.trace import tensor_from_json, tensor_to_json
from autotest._oracle.tensors.closeness import identical
from autotest._program.steps import Section
from autotest._proxy.target.errors import is_our_bug, our_bug_text
from autotest._proxy.target.recorder import FAILED, Recorder
from autotest._proxy.tensors.running import InternalError, UsageError, outside_any_case
from autotest._ranks.link import Level, OutOfStep
from autotest._ranks.status import PATIENCE
from autotest._recording.capture.pieces import LocalPieces
from autotest._recording.format import Key, Observation
from autotest.placement import Placement

_ELEMENTS_AT_ONCE = 1 << 20  # that a rank sends, unless one tensor has more
_ALONE = (
    "check_model: the plain side runs on rank 0 alone, but its step, loss or before_step {}. "
    "Put what needs other ranks into parallel_step"
)


@dataclass(frozen=True)
class _Offer:
    """What one rank has of one tensor, as it tells the others. See `LocalPieces`."""

    meshes: list[list[int] | None]
    elements: int
    stored: int
    positions: int  # how many of its pieces have them


class Over(Exception):
    """All ranks raise it together, once there is a finding."""


def as_ours(action: Callable[[], Any]) -> Any:
    """Run our own code, so that a bug in it is reported as that."""
    try:
        return action()
    except Exception as error:
        if is_our_bug(error):
            raise InternalError(our_bug_text(error)) from error
        raise


class Lockstep:
    """The ranks of one `check_model`. Every rank makes the same calls to it, in the same order."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.link = recorder, recorder.link
        self._everyone = Placement(world.device, range(world.size))
        self._section = self._where = ""
        self.remark = ""  # ends the message of any finding, to say which inputs we have changed
        self.inputs: list[Input] = []  # of any finding in a drawn case
        self.drawn = ""  # and the last line of its message

    def alive(self, leading: bool = False) -> None:
        """While rank 0 is `leading`, only its clock runs, and the others wait for as long as it gets on."""
        waits = leading and self.link.rank
        self.link.status.restart_clock(0 if waits else PATIENCE * self.recorder.limits.timeout)

    def inside(self, title: str, name: str | None) -> None:
        """This module is running now, and is to blame for an error or a hang. With None, the section is."""
        self._where = self._section if name is None else name or title
        self.link.status.restart_clock(self.recorder.limits.timeout * (PATIENCE if name is None else 1))
        self.link.status.update(op=self._where)

    def _with_remark(self, message: str, when: str = "") -> str:
        return "\n".join(filter(None, [message, when, self.remark, self.drawn]))

    def share(self, about: str, payload: Any) -> dict[int, Any]:
        return self.link.exchange(Level.STEP, about, payload)

    def in_parallel(self, name: str, action: Callable[[], Any], when: Callable[[], str] = str) -> Any:
        """Run the target's code on every rank. Raises `Over` if it fails on any of them.

        `when` then tells the finding how far that code had got.
        """
        recorder, self._section, self._where = self.recorder, name, name
        index = recorder.begin(Section(name, self._everyone), self.inputs)
        self.alive()
        ok = not recorder.is_skipped(index, [])  # it is skipped if it has hung or crashed before
        result = recorder.attempt(index, outside_any_case()(action)) if ok else FAILED
        if ok and not (ok := recorder.meet(index, result is not FAILED) is not None):
            events = [event for event in recorder.trace.seen.events if event.step == index]
            for event in events:  # a model that the target declines does not run, which is no pass
                event.kind = "raised" if event.kind == "refused" else event.kind
                if event.kind != "blocked" or self.link.rank == self.link.size - 1:  # those make one message
                    event.message = self._with_remark(event.message, when())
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

        return self.in_parallel(name, lambda: as_ours(action))

    def on_rank_0(self, action: Callable[[], Any], may_reject: bool = False) -> Any:
        """Run the reference's code. Every rank gets its result, which must fit into JSON.

        With `may_reject`, an error of the plain model means that a drawn case does not suit it.
        """
        result, failure, text = None, None, ""
        self.alive(leading=True)
        try:
            result = None if self.link.rank else action()
        except OutOfStep as error:
            text = _ALONE.format(error)
        except Exception as error:
            failure = error
            text = str(error) if isinstance(error, UsageError) else f"the plain model raised {error!r}"
        is_unfit = bool(may_reject and self.drawn and failure) and not isinstance(failure, UsageError)
        result, text, is_unfit = self.share("the plain model", [result, text, is_unfit])[0]
        self.alive()
        if is_unfit:
            raise Unfit(text) from failure
        if text:
            raise failure or UsageError(text)
        return result

    def observe(self, about: str, own: dict[Key, LocalPieces]) -> dict[Key, Observation]:
        """Bring the ranks' pieces to rank 0, a few at a time. They leave `own`. The others get nothing."""
        listed = [
            [*key, held.meshes(), held.numel(), held.stored(), len(held.elements)]
            for key, held in own.items()
        ]
        offers: dict[Key, dict[int, _Offer]] = {}
        for rank, entries in self.share(f"the model's {about}", listed).items():
            for name, path, *facts in entries:
                if all(mesh is None or rank in mesh for mesh in facts[0]):
                    offers.setdefault((name, path), {})[rank] = _Offer(*facts)
        observations = {}
        for keys in _in_groups(offers):
            self.alive(leading=True)
            tensors = [
                own.pop(key).gathered(_is_complete(offers[key])) if self.link.rank in offers[key] else []
                for key in keys
            ]
            got = gather(self.link, Level.STEP, f"the pieces of {keys[0]}", tensors, _encoded, _decoded)
            for at, key in enumerate(keys) if got else ():
                observations[key] = _observation(offers[key], {rank: got[rank][at] for rank in offers[key]})
        return observations

    def report(self, op: str, kind: str, message: str, ranks: list[int]) -> None:
        """File a finding. The caller then raises `Over`."""
        index = self.recorder.begin(Section(op, self._everyone), self.inputs)
        self.recorder.note(index, kind, self._with_remark(message), ranks=ranks)
        self.recorder.end(index)


def _in_groups(offers: dict[Key, dict[int, _Offer]]) -> Iterator[list[Key]]:
    keys: list[Key] = []
    elements = 0
    for key, ranks in offers.items():
        keys.append(key)
        elements += max(offer.elements for offer in ranks.values())
        if elements > _ELEMENTS_AT_ONCE:
            yield keys
            keys, elements = [], 0
    if keys:
        yield keys


def _is_complete(offers: dict[int, _Offer]) -> bool:
    """Gathering a DTensor would wait for any rank of its mesh that lacks it."""
    return all(
        other in offers
        and len(offers[other].meshes) == len(offer.meshes)
        and offers[other].meshes[at] == mesh
        for offer in offers.values()
        for at, mesh in enumerate(offer.meshes)
        for other in mesh or ()
    )


def _observation(offers: dict[int, _Offer], got: dict[int, list[torch.Tensor]]) -> Observation:
    """Replicas that are the same share one tensor, so that more ranks need no more of rank 0's memory."""
    first, *_ = got.values()
    for tensors in list(got.values())[1:]:
        for at, (tensor, twin) in enumerate(zip(tensors, first, strict=False)):
            tensors[at] = twin if identical(tensor, twin) else tensor
    ends = {rank: len(got[rank]) - offer.positions for rank, offer in offers.items()}
    return Observation(
        {rank: got[rank][:end] for rank, end in ends.items()},
        _is_complete(offers) and all(None not in offer.meshes for offer in offers.values()),
        {rank: got[rank][end:] for rank, end in ends.items() if offers[rank].positions},
        {rank: offer.stored for rank, offer in offers.items()},
    )


def _encoded(groups: list[list[torch.Tensor]], large: Large) -> list[Any]:
    return [[tensor_to_json(tensor, large) for tensor in tensors] for tensors in groups]


def _decoded(data: list[Any], large: Large) -> list[list[torch.Tensor]]:
    return [[tensor_from_json(tensor, large) for tensor in tensors] for tensors in data]
