"""Run the target's side of each step, note what came of it, and keep the ranks in step."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch

from autotest import sbp
from autotest._core.findings import Input
from autotest._oracle.evidence.trace import Event, Trace
from autotest._oracle.tensors.closeness import Strictness, identical
from autotest._program.edges import Edges
from autotest._program.replay import dtype_name, is_inexact
from autotest._program.steps import Call, Step, Var, step_name
from autotest._proxy.target.errors import error_text, is_our_bug, message_of, our_bug_text
from autotest._proxy.target.gradient_hooks import GradientHooks
from autotest._proxy.target.refusals import is_refusal
from autotest._proxy.tensors.running import InternalError, Stop, UsageError, running
from autotest._proxy.tensors.values import Value, frozen, new_leaf
from autotest._ranks import devices
from autotest._ranks.link import Level, Link
from autotest.placement import Layout, Placement, members
from autotest.targets._rules import OpCall
from autotest.targets.protocol import Piece, Target

FAILED: Any = object()
_MOST_WATCHED = 5000  # calls in one step
_LEAST_PATIENCE = 2.0  # seconds, with an op that has hung before in this test

_prepared: set[tuple[str, Placement]] = set()  # for the life of the worker, like the process groups


@dataclass(frozen=True)
class Limits:
    """How much of a case runs, and for how long."""

    timeout: float
    lockstep: bool = False  # the ranks meet after every step, and each step has the whole timeout
    # Ranks outside a placement do not notice that its own have failed, unless all meet after every step.
    careful: bool = True
    only: Collection[int] | None = None  # the target runs these steps alone
    skip: Collection[int] = ()  # the target hung or crashed here before
    last: int | None = None  # the body ends with this step
    last_helper: int | None = None  # or with this call of a helper
    hangs: Collection[str] = ()  # ops that have hung
    watch: bool = False  # note each call of the target's ops, to find the cause of a finding


@dataclass(frozen=True)
class Watched:
    """A call of one of the target's ops, with its place in the program."""

    step: int
    number: int  # within that step
    blame: int | None  # in a backward pass, the forward step that was running
    call: OpCall


@lru_cache(maxsize=1024)
def describe(shape: tuple[int, ...], dtype: torch.dtype, layout: Layout) -> Input:
    names = [repr(each) for each in layout.sbp]
    return Input(list(shape), dtype_name(dtype), names, layout.placement.ranks, sorted(layout.classes(shape)))


class Recorder:
    """Writes this rank's trace of one case: each step, and what the target returned or raised in it.

    It judges nothing. It meets the other ranks only where they must agree on how the case goes on.
    """

    def __init__(self, link: Link, target: Target, strictness: Strictness, limits: Limits) -> None:
        self.link, self.target, self.strictness, self.limits = link, target, strictness, limits
        self.trace = Trace()
        self.edges = Edges() if target.calls is None else GradientHooks(target)
        self.reference_edges = Edges()
        self.values: list[Value] = []
        self.by_reference: dict[int, Value] = {}
        self.reached = 0  # how many steps this rank has been through on the target
        self.constants = 0  # a checksum of the tensors that were not drawn
        self.repeats = 0  # extra calls of random ops
        self.blame: int | None = None  # the forward step that a backward pass is in
        self.has_attributes = False  # the user's code has got a tensor with attributes of the body's
        self.has_outsiders = False  # a placement leaves out some ranks
        self.watched: list[Watched] = []

    def register(self, value: Value, placement: Placement) -> Value:
        value.var, value.placement = Var(len(self.values)), placement
        self.values.append(value)
        self.by_reference[id(value.reference)] = value
        return value

    def retire(self, value: Value) -> None:
        """Make a placed value new again. The steps so far keep what it was."""
        former = replace(value, handle=lambda: None)
        self.values[value.placed.number] = self.by_reference[id(value.reference)] = former
        again = Value(new_leaf(value.reference, value.reference.requires_grad), self, handle=value.handle)
        vars(value).update(vars(again))

    def prepare(self, placement: Placement) -> None:
        self.has_outsiders |= len(members(placement)) < self.link.size
        if (self.target.name, placement) not in _prepared:
            self.link.exchange(Level.STEP, f"a first use of {placement}")
            self.target.prepare(placement)
            _prepared.add((self.target.name, placement))

    def begin(self, step: Step, inputs: list[Input]) -> int:
        """Add a step to the program, and tell the supervisor."""
        index = self.link.step = len(self.trace.program)
        self.trace.program.append(step)
        self.trace.seen.inputs[index] = inputs
        self.blame = None
        if self.limits.lockstep:
            self.link.status.restart_clock(self.limits.timeout)
        self.link.status.update(
            step=index,
            helper=None,
            op=step_name(step),
            inputs=[*map(vars, inputs)],
            phase="reference",
            raised=None,
        )
        if index == self.limits.last and index in self.limits.skip:
            raise Stop
        return index

    def end(self, index: int) -> None:
        self.reached = index + 1
        self.link.step = None
        status = self.link.status
        if status.position.get("raised"):
            status.update(phase="body", raised=None)
        else:
            status.enter("body")
        if index == self.limits.last:
            raise Stop

    def after_helper(self, invocation: int) -> None:
        self.link.status.update(step=None, helper=invocation, phase="body")
        if invocation == self.limits.last_helper:
            raise Stop

    def enter_backward_of(self, index: int) -> None:
        self.blame = index
        inputs = [*map(vars, self.trace.seen.inputs[index])]
        self.link.status.update(op=step_name(self.trace.program[index]), inputs=inputs)

    def is_skipped(self, index: int, values: Sequence[Value]) -> bool:
        """Whether all ranks leave the target out of this step."""
        limits = self.limits
        if (
            index in limits.skip
            or (limits.only is not None and index not in limits.only)
            or any(v.lost for v in values)
        ):
            self.trace.skipped.add(index)
        return index in self.trace.skipped

    def holds(self, index: int) -> bool:
        return self.link.rank in members(self.trace.program[index].placement)

    def note(self, index: int, kind: str, message: str, **details: Any) -> None:
        self.trace.seen.events.append(Event(index, kind, message, **details))

    def attempt(self, index: int, action: Callable[[], Any]) -> Any:
        """Run the target. Returns `FAILED` if it raised, which is noted and judged later."""
        status, blamed = self.link.status, index if self.blame is None else self.blame
        status.enter("target")
        hangs = self.limits.hangs
        hung_before = bool(hangs) and step_name(self.trace.program[blamed]) in hangs
        if hung_before:
            status.restart_clock(max(self.limits.timeout / 10, min(self.limits.timeout, _LEAST_PATIENCE)))
        error: BaseException | None = None
        try:
            with running(None):
                result = self._watch(index, action) if self.limits.watch else action()
            devices.finish_kernels()
        except UsageError:
            raise
        except BaseException as raised:  # a worker has a session of its own, so Ctrl-C never gets here
            error = raised
            self._leave_a_broken_device(index, error)
        if hung_before:
            status.restart_clock(self.limits.timeout)
        if error is None and self.link.refused is None:
            return result
        if self.link.refused is not None:
            self.note(
                index, "blocked", str(self.link.refused), blame=self.blame, ranks=self.link.refused.ranks
            )
        elif error is not None and self.holds(index):
            refused = message_of(error) is not None and is_refusal(self.target, error, self.trace, index)
            if not refused and is_our_bug(error):
                raise InternalError(our_bug_text(error)) from error
            text = error_text(error)
            self.note(
                index, "refused" if refused else "raised", text, cause=type(error).__name__, blame=self.blame
            )
            status.update(raised=text)
        return FAILED

    def _leave_a_broken_device(self, index: int, error: BaseException) -> None:
        """Only a new process can use the device again. The supervisor reports why this one has ended."""
        if devices.is_broken():
            step = self.trace.program[index]
            rejects = isinstance(step, Call) and bool(step.must_raise)
            self.link.status.update(raised=error_text(error), broke_device=True, rejects=rejects)
            os._exit(1)

    def _watch(self, index: int, action: Callable[[], Any]) -> Any:
        """Only a step's first attempt is watched. Any others repeat a random op."""
        rules, watched, first = self.target.sharding_rules, self.watched, len(self.watched)
        if rules is None or (watched and watched[-1].step == index):
            return action()

        def report(call: OpCall) -> None:
            if len(watched) - first < _MOST_WATCHED:
                watched.append(Watched(index, len(watched) - first, self.blame, call))

        with rules.watching(report):
            return action()

    def meet(self, index: int, ok: bool, payload: Any = None, about: str = "") -> dict[int, Any] | None:
        """What the placement's ranks bring, or None if the target failed on any of them."""
        self.reached = index + 1
        replies = self.link.exchange(Level.STEP, f"step {index}{about}", [ok, payload])
        held = {rank: replies[rank] for rank in sorted(members(self.trace.program[index].placement))}
        return (
            {rank: reply[1] for rank, reply in held.items()}
            if all(reply[0] for reply in held.values())
            else None
        )

    def agree(self, index: int, ok: bool, always: bool = False) -> bool:
        """Whether the step's results exist on the target. Ranks on which it worked need not ask."""
        asks = always or self.limits.lockstep or (self.has_outsiders and self.limits.careful)
        if not asks and (ok or not self.holds(index)):
            return True
        return self.meet(index, ok) is not None

    def read(self, tensor: Any) -> Piece:
        piece = self.target.read(tensor)
        return Piece(frozen(piece.local), piece.shape, piece.dtype, piece.layout)

    def observe(
        self, index: int, value: Value, on_all_ranks: bool = True, piece: Piece | None = None
    ) -> None:
        """Note the target's side of a tensor that the step made or changed, which may be known as `piece`."""
        value.piece = piece or self.read(value.target)
        if self.holds(index):
            piece = self._as_reduced(value.target, value.piece) if on_all_ranks else value.piece
            self.trace.seen.actual[index][value.key] = piece
        self.note_edges(index, value)

    def note_edges(self, index: int, value: Value) -> None:
        """Step `index` has made or changed the tensor, so a backward pass leaves later steps there."""
        self.edges.note(index, value.placed, value.target)
        self.reference_edges.note(index, value.placed, value.reference)

    def release(self) -> None:
        """Let go of all but the trace once the body has ended, so that no large tensor is held twice."""
        self.values, self.by_reference = [], {}
        self.edges = self.reference_edges = Edges()

    def _as_reduced(self, tensor: Any, piece: Piece) -> Piece:
        """Adding up terms is plain arithmetic, which the oracle does itself, with no collective. What other
        reductions give is up to the target (gloo's `max` drops a NaN), so it reduces a copy."""
        if piece.layout.pending is None:
            return piece
        divisor = piece.layout.divisor
        adds = divisor and (is_inexact(piece.dtype) or (divisor == 1 and piece.dtype is not torch.bool))
        if adds or 0 in piece.shape:
            return piece
        whole = tuple(sbp.broadcast if each.kind == "partial" else each for each in piece.layout.sbp)
        try:
            with torch.no_grad():
                return self.read(
                    self.target.redistribute(self.target.copy(tensor), Layout(piece.layout.placement, whole))
                )
        except Exception as error:
            if self.target.refuses(error):
                return piece
            raise

    def changed_on_target(self, value: Value) -> bool:
        before = value.piece
        if before is None or value.target is None:
            return False
        now = self.target.read(value.target)
        same_metadata = (now.shape, now.dtype, now.layout) == (before.shape, before.dtype, before.layout)
        return not (same_metadata and identical(now.local, before.local))
