"""A step that calls the user's own code, which may take, change and return anything.

Each side gets its own copy of the arguments. Afterwards three things are compared: the result, the
arguments, and the state of the dual objects that took part. The body then sees what the reference did.
"""

from collections.abc import Callable
from typing import Any

import torch

from autotest._core.objects.nests import Survey
from autotest._core.objects.parts import ATOMS, Form, form_of, is_frozen, plain_class
from autotest._oracle.tensors.results import RESULT, SCALAR, is_number_key, place_name
from autotest._program.invocation import Invocation
from autotest._program.replay import gradient_of
from autotest._program.steps import Op
from autotest._proxy.calls.left_gradients import sharing_gradients
from autotest._proxy.calls.requires_grad import compare_requires_grad
from autotest._proxy.calls.scope import Scope
from autotest._proxy.calls.sides import Side, target_autocast
from autotest._proxy.tensors.values import Value, frozen, keeps_gradient
from autotest._proxy.user_code.changes import Changes, is_one_sided_tensor
from autotest._proxy.user_code.given import Given
from autotest._proxy.user_code.matching import Matching, are_equal, outline
from autotest._proxy.user_code.reference import CustomReferenceCall, side_of_pairs
from autotest.placement import Placement


class CustomCall(CustomReferenceCall):
    """A call of the user's own code. It matches the target's objects with the reference's, part by part."""

    def __init__(self, case: Scope, op: Op, given: Given, placement: Placement, reference: Side) -> None:
        super().__init__(case, op, given, placement, reference)
        self.theirs: Invocation | None = None
        self.their_changes: Changes | None = None
        self.seen: dict[str, tuple[torch.Tensor, Any]] = {}  # both sides' tensors, by path
        self.others: list[str] = []  # the paths at which the target has a tensor other than the known one
        self.partners: dict[int, Any] = {}  # the target's objects, by the id of the reference's
        self.other_code: dict[int, str] = {}
        self.target_returned = False

    def is_skipped(self) -> bool:
        if any(pair._is_lost for pair in self.objects.values()):
            self.recorder.trace.skipped.add(self.index)
        return super().is_skipped()

    def is_runnable(self) -> bool:
        return super().is_runnable() and all(pair.target is not None for pair in self.objects.values())

    def call_target(self, operands: Callable[[Value], Any] | None = None) -> Any:
        tensor, pairs = operands or self.target_side.operands(self), side_of_pairs("target")
        theirs = self.latest = Invocation(self.step, lambda var: tensor(self.values[var]), "target", pairs)
        if operands is None:
            self.theirs, self.their_changes = theirs, Changes(theirs.roots, whole=theirs.replaced)
            self.their_state = self._state_of("target")
        with self.recorder.target.allowing_constants(), target_autocast(self):
            return theirs.finish(self.target_side.run(self, *theirs.arguments))

    def target_draw(self, tensor: Callable[[Value], Any]) -> dict[str, Any]:
        result = self.call_target(tensor)
        return Survey({"": result}).leaves | Survey(self.latest.roots, closures=False).leaves

    def run_target(self, reference_result: Any) -> None:
        if self.step.code.replaced_gradients and self.recorder.target.calls is not None:
            raise NotImplementedError("it sets `.grad` of a drawn tensor, which is no leaf on this target")
        with sharing_gradients(self, "target"):
            result, is_tensor = self.call_target(), self._is_tensor
        assert self.their_changes is not None
        self.their_changes.look_again()
        self.their_state.look_again()
        if self.step.code.removed:
            self._add_removed(self.their_changes)
        any_class = isinstance(self.op.reference, type) or any(
            plain_class(pair.reference) is not plain_class(pair.target) for pair in self.objects.values()
        )
        partners: dict[int, Any] = {}
        whole = {key: pair.target for key, pair in self.whole.items()}
        for ours, theirs in ((self.state, self.their_state), (self.changes, self.their_changes)):
            touched, is_state = _touched_by_either(ours, theirs), ours is self.state
            matching = Matching(
                ours.after,
                is_tensor,
                touched,
                {} if is_state else whole,
                any_class or self.given.has_modules,
                is_state,
            )
            partners |= self._note_matching(matching.match(ours.roots, theirs.roots), touched, is_state)
        matching = Matching(self.returned, is_tensor, None, whole, any_class)
        self.partners = partners | self._note_matching(matching.match({"": reference_result}, {"": result}))
        self.other_code = matching.other_code
        self._forget_old_gradients()
        self.note_side_effects()
        self.target_returned = True

    def _forget_old_gradients(self) -> None:
        """Nobody can see one that the reference has replaced, so the target may have written to it."""
        in_use = {id(gradient_of(leaf.reference)) for leaf in self.leaves}
        in_use |= {id(leaf) for survey in self.surveys for leaf in survey.leaves.values()}
        for gradient in self.earlier_gradients.values():
            old = self.known(gradient)
            if old and id(gradient) not in in_use and old.handle() is None and old not in self.changed:
                old.target = None

    def _is_tensor(self, thing: Any) -> bool:
        if isinstance(thing, torch.Tensor) or type(thing) in ATOMS:
            return is_one_sided_tensor(thing)
        return self.recorder.target.adopt(thing, self.step.placement) is not None

    def _note_matching(
        self, matching: Matching, is_touched: Callable[[str], bool] = lambda _: True, is_state: bool = False
    ) -> dict[int, Any]:
        for mismatch in matching.mismatches:
            self.note_mismatch(mismatch.kind, mismatch.message, mismatch.path)
        for path, due, got in matching.leaves:
            if isinstance(due, torch.Tensor):
                self._note_tensor(path, due, got, is_touched(path), is_state)
            elif SCALAR + path in self.recorder.trace.expected[self.index]:
                self.note_number(path, got)
            elif is_touched(path) and not self._is_address(path, due) and not are_equal(due, got):
                self.note_mismatch(
                    "value", f"{place_name(path)}: expected {outline(due)}, actual {outline(got)}", path
                )
        return matching.partners

    def _note_tensor(self, path: str, due: torch.Tensor, got: Any, is_touched: bool, is_state: bool) -> None:
        value = self.known(due)
        if not is_touched and not (value and value in self.changed):
            return
        tensor = self.recorder.target.adopt(got, self.step.placement)
        self.seen[path] = due, tensor
        if value and value in self.new and value.target is None:
            self.note_new_tensor(path, value, tensor)
        elif value and (tensor is value.target or tensor is self.copies.get(value)):
            self.recorder.note_edges(self.index, value)
        elif is_state and value in self.changed and value not in self.inputs and not keeps_gradient(due):
            assert value is not None
            value.target = tensor  # one implementation writes in place, and the other makes a new tensor
        else:
            self.others.append(path)
            if value:
                compare_requires_grad(self, value, tensor, RESULT + path)

    def _needs_meeting(self) -> bool:
        """Whether the target has a say in what is compared. All ranks answer alike, from the reference."""
        nests = (Form.LEAF, Form.SEQUENCE, Form.MAPPING)
        return bool(
            self.objects
            or self.write_back.pairs
            or self.write_back.endless
            or any(value not in self.new or vars(value.reference) for value in self.made.values())
            or any(form_of(type(node)) not in nests for node in self.returned.found.values())
            or not all(
                _is_fixed(node) for path, node in self.changes.after.found.items() if path != " kwargs"
            )
        )

    def agree(self, ok: bool) -> bool:
        """The ranks settle which keys count, as the one that judges may be outside the placement."""
        recorder, index = self.recorder, self.index
        expected, actual = recorder.trace.expected[index], recorder.trace.seen.actual[index]
        unmatched = [key for key in expected if key not in actual and not str(key).startswith(RESULT)]
        others = [[path, self._first_path(self.seen[path][0])] for path in self.others] if ok else []
        pairs = self.write_back.pairs
        missing = [at for at, key in enumerate(pairs) if not ok or self.partners.get(key) is None]
        own = {"unmatched": unmatched, "others": others, "missing": missing}
        if not self._needs_meeting():
            if ok and recorder.holds(index):
                self._record_others(others)
            return super().agree(ok)
        if (replies := recorder.meet(index, ok, own)) is None:
            return False
        self._record_others([other for reply in replies.values() for other in reply["others"]])
        self._drop(set.intersection(*(set(reply["unmatched"]) for reply in replies.values())))
        for at, (key, pair) in enumerate(pairs.items()):
            pair.target = self.partners.get(key) if ok else None
            pair._is_lost = any(at in reply["missing"] for reply in replies.values())
        return True

    def _first_path(self, tensor: torch.Tensor) -> str:
        return next(survey.paths[id(tensor)] for survey in self.surveys if id(tensor) in survey.paths)

    def _record_others(self, others: list[list[str]]) -> None:
        trace = self.recorder.trace
        for path, first in {other[0]: other[1] for other in others}.items():
            due = next(survey.found[first] for survey in self.surveys if first in survey.found)
            trace.expected[self.index][RESULT + path] = frozen(due)
            value = self.known(due)
            tensor = self.seen[path][1] if path in self.seen else value and value.target
            if tensor is not None and self.recorder.holds(self.index):
                trace.seen.actual[self.index][RESULT + path] = self.recorder.read(tensor)

    def _drop(self, keys: set[str]) -> None:
        """The reference's private state, and what lies within a mismatch, has nothing to be compared with."""
        expected = self.recorder.trace.expected[self.index]
        dropped = [value for value in self.new if value.key in keys]
        for key in {value.key for value in dropped} | {key for key in keys if is_number_key(key)}:
            del expected[key]
        for value in dropped:
            value.lost, value.snapshot = True, None
            del self.recorder.by_reference[id(value.reference)]
        if dropped:
            self.made = {path: value for path, value in self.made.items() if value not in dropped}
            self.new = [value for value in self.new if value not in dropped]
            self.keep_results()

    def lose(self) -> None:
        super().lose()
        for pair in self.write_back.pairs.values():
            pair._is_lost = True
        if self.state.refilled or self.state.written:
            for pair in self.objects.values():
                pair._miss_a_call()

    def conclude(self) -> None:
        """Show the body what the reference has changed."""
        back, name, earlier = self.write_back, self.op.name, len(self.write_back.pairs)
        has_run, partners = self.target_returned, self.partners
        twins = [module for _, module in self.theirs.modules] if self.theirs else []
        back.modules(self.changes, self.their_changes if has_run else None, twins)
        back.changes(self.changes, name)
        is_lost = self.index in self.recorder.trace.skipped
        for key, pair in list(back.pairs.items())[earlier:]:
            pair.target, pair._is_lost = partners.get(key), is_lost
        for replay, rest in back.endless:
            rest.target, rest._is_lost = getattr(partners.get(id(replay)), "rest", None), is_lost
            self.case.not_compared(
                f"what an iterator from {name} gives after its first {len(replay.items):,} items"
            )
        sources = [v for v in (*self.inputs, *self.new) if v.reference.requires_grad]
        sources += [value for pair in self.objects.values() for value in pair._sources]
        for pair in (*back.pairs.values(), *(rest for _, rest in back.endless), *self.objects.values()):
            if pair._stateful:
                pair._sources = list(dict.fromkeys(sources))
        for root, pair in self.objects.items():
            self.case.uncalled.pop(id(pair.reference), None)
            if pair._is_behind:
                self.case.not_compared(f"the state of{root} in {name}, as the target has missed a call of it")
        for key, path in (
            self.other_code.items() if has_run and not isinstance(self.op.reference, type) else ()
        ):
            self.case.uncalled[key] = (
                f"{place_name(path)} of {name}, a different callable on each side that was never called"
            )


def _touched_by_either(ours: Changes, theirs: Changes) -> Callable[[str], bool]:
    def is_touched(path: str) -> bool:
        is_unknown = path not in ours.after.found and path not in theirs.after.found  # within a repeated part
        return is_unknown or ours.is_touched(path) or theirs.is_touched(path)

    return is_touched


def _is_fixed(node: Any) -> bool:
    """Whether no call can put anything into it."""
    if isinstance(node, torch.Tensor):
        return not vars(node)
    return form_of(type(node)) is Form.LEAF or is_frozen(node)
