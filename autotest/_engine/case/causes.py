"""Name the cause of a finding, from the calls of ops that the ranks saw in a watched run of its case."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autotest._catalog.overloads import family_of, form_of, written_tensors
from autotest._core.findings import SILENT_KINDS, Cause, Finding
from autotest._engine.error_signature import error_signature
from autotest._engine.transport import gather
from autotest._oracle.forward.op_calls import Flaw, GatheredCall, Seen
from autotest._oracle.judge import Proven
from autotest._oracle.tensors.closeness import Strictness
from autotest._program.steps import Call, Redistribution, Step
from autotest._proxy.target.recorder import Recorder, Watched
from autotest._ranks.link import Level
from autotest.placement import Layout, members
from autotest.sbp import Sbp
from autotest.targets._rules import ShardingRule, ShardingRules

_MANY = 50  # ops with one rule's code, beyond which only their partial strategies differ
_MOVING = "the code that redistributes"
_WRONG = {
    Flaw.RAISES: "raises",
    Flaw.RESULT: "gives a wrong result",
    Flaw.ARGUMENT: "leaves an argument wrong",
    Flaw.DRAW: "draws wrongly",
}


@dataclass
class WatchedCase:
    """All ranks' calls on rank 0, each under its step and its number within that."""

    own: list[Watched]
    seen: dict[int, list[tuple[tuple[int, int], Seen]]]
    strictness: Strictness
    rules: ShardingRules

    @classmethod
    def gathered(cls, recorder: Recorder, level: Level) -> "WatchedCase":
        own, rules = recorder.watched, recorder.target.sharding_rules
        assert rules is not None
        numbers = {id(each.call): at for at, each in enumerate(own)}
        seen = [((e.step, e.number), Seen.of(e.call, numbers.get(id(e.call.written_copy)))) for e in own]
        by_rank = gather(
            recorder.link,
            level,
            "the calls of ops",
            seen,
            lambda calls, large: [[key, each.to_json(large)] for key, each in calls],
            lambda calls, large: [(tuple(key), Seen.from_json(each, large)) for key, each in calls],
        )
        return cls(own, by_rank, recorder.strictness, rules)

    def _calls(self, wanted: Sequence[Watched]) -> Iterator[GatheredCall]:
        """They end where the ranks have parted ways."""
        by_key = {rank: dict(calls) for rank, calls in self.seen.items()}
        for each in wanted:
            key = each.step, each.number
            ranks = members(by_key[0][key].inputs[0].layout.placement)
            seen = {rank: by_key[rank][key] for rank in sorted(ranks) if key in by_key[rank]}
            if len(seen) < len(ranks) or {one.name for one in seen.values()} != {each.call.name}:
                return
            yield GatheredCall(each.call, seen, self.strictness)

    def explain(self, proven: Proven, program: Sequence[Step]) -> Proven:
        """With the cause, if a call is proven wrong. In a backward pass, that pass's calls come first."""
        finding, blamed = proven.finding, proven.blamed
        own = [each for each in self.own if each.step == finding.step and each.blame in (None, blamed)]
        earlier = [each for each in self.own if each.step == blamed != finding.step]
        calls = [*self._calls(own), *self._calls(earlier)]
        ignored = (None, Flaw.DRAW, *[Flaw.RAISES] * (finding.kind in SILENT_KINDS))
        if wrong := next((each for each in calls if each.flaw not in ignored), None):
            return self._blame(proven, wrong, _of_wrong_call(finding, wrong))
        drawing = {each.call.name: each for each in reversed(calls) if each.flaw is Flaw.DRAW}
        step = program[blamed] if blamed is not None else None
        # Only torch's own function is sure to do nothing but call ops, all others of which were right.
        is_torchs = isinstance(step, Call) and not step.op.custom
        if is_torchs and len(drawing) == 1 and finding.kind in ("random", "replica"):
            [wrong] = drawing.values()
            return self._blame(proven, wrong, _of_wrong_call(finding, wrong))
        if finding.kind in ("value", "replica") and (view := self._copied_view(calls)):
            return self._blame(proven, view, _of_copied_view(view))
        if (
            finding.step != blamed
            and isinstance(step, Call)
            and isinstance(step.op.reference, Redistribution)
        ):
            for move in (each for each in calls if not each.call.name):  # which is all that the step does
                return self._blame(proven, move, _of_move(finding, move, None, "the backward pass of "))
        return proven

    def _copied_view(self, calls: Sequence[GatheredCall]) -> GatheredCall | None:
        for call in calls:
            for rank, seen in call.seen.items():
                if seen.written_copy is not None:
                    key = self.seen[rank][seen.written_copy][0]
                    return next(self._calls([e for e in self.own if (e.step, e.number) == key]), None)
        return None

    def _blame(self, proven: Proven, call: GatheredCall, cause: Cause) -> Proven:
        rule = call.call.decision().rule
        if cause.source == _MOVING:
            cause = replace(cause, source=moving.source if (moving := self.rules.redistribution()) else None)
        proven.finding.cause = cause
        return replace(proven, rule_module=rule.module if rule else "")


def _text(layout: Layout) -> str:
    return repr(layout.sbp[0]) if len(layout.sbp) == 1 else repr(list(layout.sbp))


def _strategy(call: GatheredCall) -> str | None:
    decision = call.call.decision()
    if decision.inputs is None:
        return None
    given = [each.layout for key, each in call.first.outputs.items() if key.startswith("result")]
    written = [decision.inputs[at] for at in _written(call) if at < len(decision.inputs)]
    results = ", ".join(map(_text, layouts := given or decision.results or written))
    results = "a number" if call.first.numbers else results if len(layouts) == 1 else f"({results})"
    return f"({', '.join(map(_text, decision.inputs))}) -> {results}"


def _written(call: GatheredCall) -> list[int]:
    return written_tensors(call.call.function, call.call.args, call.call.kwargs)


def _cause(call: GatheredCall, summary: str, *identity: Any) -> Cause:
    rule = call.call.decision().rule
    key = Cause.id_of(*map(str, identity))
    return Cause(key, summary, call.call.name or None, _strategy(call), rule.source if rule else None)


def _named(rule: ShardingRule | None, op: str) -> str:
    return f"the {rule.kind} {rule.name}" if rule else op


def _error_line(finding: Finding) -> str:
    """Sharding propagation wraps a rule's error in a `RuntimeError`, so the one behind that comes first."""
    own = finding.error_type + ":" + finding.message.partition(f"{finding.error_type}:")[2]
    line = (finding.message.partition("\n  from ")[2] or own).partition("\n")[0]
    return textwrap.shorten(line, 160, placeholder=" ...")


def _of_wrong_call(finding: Finding, call: GatheredCall) -> Cause:
    decision, op = call.call.decision(), call.call.name
    rule, name = decision.rule, _named(decision.rule, op)
    code = (rule.module, rule.name) if rule else (op,)
    family = family_of(op) * bool(rule and rule.is_made_per_op)
    if decision.is_stale:
        summary = f"a stale cache entry: the key for {name} leaves out something that matters"
        return _cause(call, summary, "cache", *code, family)
    if not op or any(each.raised == "redistribution" for each in call.seen.values()):
        return _of_move(finding, call, None)
    if move := call.wrong_move():
        return _of_move(finding, call, move)
    if decision.inputs is None:
        signature, error = error_signature(finding), _error_line(finding)
        if decision.raised_in:
            summary = f"choosing a strategy fails in {decision.raised_in}: {error}"
            return _cause(call, summary, "choosing", decision.raised_in, signature)
        return _cause(call, f"{name} raises {error}", "raises", *code, signature)
    given = [each.layout for each in call.first.inputs]
    if _is_written_elsewhere(call, given):
        if (
            rule and rule.kind == "decomposition"
        ):  # which says nothing about that; the code that traces it must
            summary = "a strategy from a decomposition changes the layout of a tensor that the op writes to"
            return _cause(call, summary, "writes", rule.kind)
        summary = f"{name} changes the layout of a tensor that the op writes to"
        return _cause(call, summary, "writes", *code, form_of(op))
    kinds = {each.kind for layout in decision.inputs for each in layout.sbp}
    inputs = next(kind for kind in ("partial", "split", "broadcast") if kind in kinds or kind == "broadcast")
    is_generic = bool(rule and rule.ops > _MANY and inputs != "partial")
    if call.flaw is Flaw.DRAW:
        return _cause(
            call, f"a random op with {name} draws wrongly on {inputs} inputs", "draw", *code, inputs
        )
    is_empty = any(
        not piece.local.numel() and all(piece.shape) for each in call.seen.values() for piece in each.inputs
    )
    if call.flaw is Flaw.RAISES and is_empty and inputs == "split":
        return _cause(
            call, f"an op with {name} raises on an empty shard", "empty", *code, family * (not is_generic)
        )
    subject = f"{family} with" if family and not is_generic else "an op with"
    summary = f"{subject} {name} {_WRONG[call.flaw or Flaw.RESULT]} on {inputs} inputs"
    return _cause(call, summary, "strategy", *code, inputs, form_of(op) if is_generic else family)


def _is_written_elsewhere(call: GatheredCall, given: Sequence[Layout]) -> bool:
    """Whether a written tensor was moved first, which makes a copy, or was only labelled anew."""
    wanted, outputs = call.call.decision().inputs or given, call.first.outputs
    after = [outputs[key].layout for key in outputs if key.startswith("argument")] or given
    return any(given[at] != wanted[at] or given[at] != after[at] for at in _written(call))


def _kind(each: Sbp) -> str:
    return repr(each) if each.kind != "split" else "S" if each.stripes == 1 else "a striped S"


def _of_move(
    finding: Finding, call: GatheredCall, move: tuple[Layout, Layout] | None, part: str = ""
) -> Cause:
    pairs = zip((each.layout for each in call.first.inputs), call.call.decision().inputs or (), strict=False)
    moves = [move] if move else [(old, new) for old, new in pairs if old != new]
    axes = {
        (old, new) for pair in moves for old, new in zip(pair[0].sbp, pair[1].sbp, strict=False) if old != new
    }
    raises = move is None and finding.kind not in SILENT_KINDS
    steps = " and ".join(sorted({f"{_kind(old)} to {_kind(new)}" for old, new in axes}))
    what = f"{part}the redistribution from {steps}" if steps else f"{part}a redistribution"
    has_stripes = any(each.stripes > 1 for pair in moves for layout in pair for each in layout.sbp)
    if not (raises or has_stripes) and any(old.reduction in ("max", "min") for old, _ in axes):
        what = f"{part}reducing a pending maximum or minimum"
    summary = f"{what} raises {_error_line(finding)}" if raises else f"{what} changes the tensor"
    strategy = "; ".join(f"({_text(old)}) -> {_text(new)}" for old, new in moves) or None
    cause = _cause(call, summary, error_signature(finding) if raises else what)
    return replace(cause, strategy=cause.strategy if call.call.name else strategy, source=_MOVING)


def _of_copied_view(view: GatheredCall) -> Cause:
    rule = view.call.decision().rule
    summary = (
        f"{_named(rule, view.call.name)} moves its input, so the view is a copy and a write to it is lost"
    )
    return _cause(view, summary, "view", rule and rule.name, family_of(view.call.name))
