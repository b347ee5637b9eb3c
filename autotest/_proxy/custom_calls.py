"""A step that calls the user's own code, which may take, change and return anything.

Each side gets its own copy of the arguments. Afterwards three things are compared: the result, the
arguments, and the state of the dual objects that took part. The body then sees what the reference did.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from autotest._draw.seeds import rewinding
from autotest._oracle.results import RESULT, SCALAR, as_tensor, is_number, place_name
from autotest._program.invocation import REMOVED, Invocation
from autotest._program.iterators import ReadTooFar
from autotest._program.nests import LOOK_INSIDE, Copier, Survey
from autotest._program.parts import (
    ATOMS,
    Form,
    attributes_of,
    form_of,
    looks_like_address,
    plain_class,
)
from autotest._program.replay import gradient_of
from autotest._program.steps import Call, Modes, Op, Var
from autotest._program.tree import Container, leaves
from autotest._proxy.agreement import agree_on_parts
from autotest._proxy.calls import DualCall
from autotest._proxy.changes import Changes, is_one_sided_tensor
from autotest._proxy.given import Given, boxed
from autotest._proxy.left_gradients import can_take, sharing_gradients
from autotest._proxy.matching import Matching, are_equal, can_be_compared, outline
from autotest._proxy.recorder import Recorder
from autotest._proxy.requires_grad import compare_requires_grad
from autotest._proxy.running import UsageError, running
from autotest._proxy.values import Pair, Value, address, keeps_gradient
from autotest._proxy.write_back import WriteBack
from autotest.placement import Placement

if TYPE_CHECKING:
    from autotest._proxy.case import Case


class CustomCall(DualCall):
    def __init__(self, case: "Case", op: Op, given: Given, placement: Placement) -> None:
        self.case, self.given = case, given
        args, kwargs, attributes, ids = given.for_step()
        step = Call(op, args, kwargs, placement, Modes.now(), attributes=attributes, ids=ids)
        self.values = {value.placed: value for value in given.tensors}
        self._add_gradients(case.recorder, step)
        inputs = [self.values[var] for var in step.reads]
        # The dual objects that take part, by the start of the paths into them.
        self.objects: dict[str, Any] = {} if op.owner is None else {" self": op.owner}
        for pair in given.pairs:
            self.objects[f" dual_objects[{len(self.objects)}]" if self.objects else " self"] = pair
        made_from = (value for pair in self.objects.values() for value in pair._sources if not value.lost)
        step.held = [value.placed for value in dict.fromkeys(made_from) if value.owner is case.recorder]
        step.reads += step.held
        self._start(case.recorder, step, inputs)
        self.generators += given.generators
        self.drop_stale_attributes()
        self.ours = Invocation(step, lambda var: self.values[var].reference, "reference", _side("reference"))
        self.theirs: Invocation | None = None
        self.their_changes: Changes | None = None
        self.surveys: list[Survey] = []
        self.seen: dict[str, tuple[torch.Tensor, Any]] = {}  # both sides' tensors, by path
        self.others: list[str] = []  # the paths at which the target has a tensor other than the known one
        self.partners: dict[int, Any] = {}  # the target's objects, by the id of the reference's
        self.other_code: dict[int, str] = {}
        self.target_returned = False

    def _add_gradients(self, recorder: Recorder, step: Call) -> None:
        """The code may read the `.grad` of its inputs, as an optimizer does, so those are inputs too."""
        for value in self.given.tensors:
            gradient = recorder.by_reference.get(id(gradient_of((value.hidden_leaf or value).reference)))
            if gradient and can_take(value.reference, gradient.reference):
                step.given_gradients[value.placed] = gradient.placed
                self.values[gradient.placed] = gradient
        step.reads += step.given_gradients.values()

    def leaves_to_watch(self) -> list[Value]:
        """The code may run a backward pass of its own, and may set `.grad` on any tensor that it gets."""
        held = Survey({root: pair.reference for root, pair in self.objects.items()}).leaves.values()
        reached = {v for v in (*self.inputs, *map(self.known, held)) if v and not v.hidden_leaf}
        return [v for v in self.recorder.values if keeps_gradient(v.reference) or v in reached]

    def drop_stale_attributes(self) -> None:
        """Those that an earlier call gave to both sides of a tensor, and the body has deleted since."""
        for value, own in self.given.attributes.items():
            self.recorder.has_attributes |= bool(own)
            for name in (
                attributes_of(value.reference).keys() - own.keys()
                if self.given.tensors[value] is not None
                else ()
            ):
                for tensor in (value.reference, value.target):
                    getattr(tensor, "__dict__", {}).pop(name, None)

    def _state_of(self, side: str) -> Changes:
        """An object from outside the case differs between the sides once the target has missed a call."""
        roots = {root: getattr(pair, side) for root, pair in self.objects.items() if not pair._is_behind}
        return Changes(roots, closures=any(form_of(type(each)) is Form.CALLABLE for each in roots.values()))

    def may_keep_state(self) -> bool:
        return bool(self.objects) or super().may_keep_state()

    def reference_arguments(self) -> Any:
        return self.ours.arguments

    def reference_result(self) -> Any:
        self.changes, self.state = (
            Changes(self.ours.roots, whole=self.ours.replaced),
            self._state_of("reference"),
        )
        # The user's code may draw from NumPy or `random`, and both sides should get the same.
        with running(None), rewinding(with_torch=False), sharing_gradients(self, "reference"):
            try:
                result = self.ours.finish(self.call_reference())
            except ReadTooFar as error:
                raise UsageError(f"{self.op.name} {error}; pass a finite part of it") from None
        if inspect.iscoroutine(result) or inspect.isasyncgen(result):
            getattr(result, "close", list)()
            raise UsageError(
                f"{self.op.name} is asynchronous, so its code would never run; give dual() a plain function"
            )
        return result

    def is_skipped(self) -> bool:
        if any(pair._is_lost for pair in self.objects.values()):
            self.recorder.trace.skipped.add(self.index)
        return super().is_skipped()

    def is_runnable(self) -> bool:
        return super().is_runnable() and all(pair.target is not None for pair in self.objects.values())

    def call_target(self, arguments: Any = None) -> Any:
        """`arguments` gives the target's tensor for each input, for one of a random op's further draws."""
        tensor = arguments or self.target_tensors()
        theirs = self.latest = Invocation(
            self.step, lambda var: tensor(self.values[var]), "target", _side("target")
        )
        if arguments is None:
            self.theirs, self.their_changes, self.their_state = (
                theirs,
                Changes(theirs.roots, whole=theirs.replaced),
                self._state_of("target"),
            )
        with self.recorder.target.allowing_constants(), self.autocast():
            return theirs.finish(
                self.recorder.target.call(self.step.counterpart or self.op.target, *theirs.arguments)
            )

    def target_draw(self, tensor: Callable[[Value], Any]) -> dict[str, Any]:
        result = self.call_target(tensor)
        return Survey({"": result}).leaves | Survey(self.latest.roots, closures=False).leaves

    def known(self, leaf: Any) -> Value | None:
        value = self.recorder.by_reference.get(id(leaf))
        return value if value is not None and value.reference is leaf else None

    def also_watched(self) -> list[Value]:
        held = (self.known(leaf) for leaf in self.state.after.leaves.values())
        return [value for value in held if value and value not in self.new]

    def note_results(self, result: Any) -> Any:
        step, changes = self.step, self.changes
        self.whole = {id(pair.reference): pair for pair in self.objects.values()}
        self.returned = Survey({"": result}, whole=lambda node: id(node) in self.whole)
        self.surveys = [self.returned, changes.after, self.state.after]
        self.addresses = {id(node) for survey in self.surveys for node in survey.found.values()}
        self.addresses |= {address(value.reference) + _offset(value) for value in self.inputs} - {0}
        for path, leaf in self.returned.leaves.items():
            self._note_reference_leaf(path, leaf)
        for each in (changes, self.state):
            for path, leaf in each.after.leaves.items():
                if each.is_touched(path):
                    self._note_reference_leaf(path, leaf)
                if value := self.known(leaf):
                    step.places.setdefault(value.key, path)
        step.changes_arguments = bool(changes.refilled) or not all(map(self.known, changes.written.values()))
        if self.state.refilled or self.state.written:
            step.op = self.op = replace(self.op, repeatable=False)
        self.keep_results()
        self.write_back = WriteBack(self.case, self.given, self.ours, self.whole)
        return self.write_back.result(result)

    def look_again(self) -> None:
        changes = self.changes
        changes.look_again()
        self.state.look_again()
        changed = (changes.written | changes.refilled).items()
        gone = [key for key, node in changed if key not in changes.after.paths and not torch.is_tensor(node)]
        if gone:
            self.step.removed = [changes.before.paths[key] for key in gone]
            self._add_removed(changes)

    def _add_removed(self, changes: Changes) -> None:
        changes.roots |= {REMOVED + path: changes.before.found.get(path) for path in self.step.removed}
        changes.look_again()

    def _note_reference_leaf(self, path: str, leaf: Any) -> None:
        if is_one_sided_tensor(leaf):
            if not (path.startswith(" ") and self.known(leaf) and self.known(leaf) not in self.new):
                self.note_reference_tensor(path, leaf)
        elif is_number(leaf):
            if not self._is_address(path, leaf):
                self.recorder.trace.expected[self.index][SCALAR + path] = as_tensor(leaf)
        elif not (
            isinstance(leaf, torch.Tensor)
            or callable(leaf)
            or id(leaf) in self.whole
            or can_be_compared(leaf)
        ):
            what = (
                f"{place_name(path)} of {self.op.name} is {outline(leaf)}, whose contents cannot be compared"
            )
            is_state = path.startswith(" ") or ".__closure__[" in path or isinstance(self.op.reference, type)
            if not (is_state or self.op.compare or self.op.reference is getattr):
                raise UsageError(f"{what}; return what it holds, in a list, a dict or an object's attributes")
            self.case.not_compared(
                f"{place_name(path)} of {self.op.name}, a {type(leaf).__name__} that cannot be opened"
            )

    def _is_address(self, path: str, number: Any) -> bool:
        return bool(path) and type(number) is int and (looks_like_address(number) or number in self.addresses)

    def keep_results(self) -> None:
        """In the step, with variables for their tensors."""

        def convert(node: Any) -> Any:
            if isinstance(node, torch.Tensor):
                return value.placed if (value := self.known(node)) else None
            return self.whole.get(id(node), LOOK_INSIDE)

        step, direct = self.step, self.returned.found[""]
        step.result = convert(direct) if isinstance(direct, torch.Tensor) else boxed(Copier(convert)(direct))
        if self.op.reference is getattr and not self.new and isinstance(step.result, Var):
            # Reading an attribute writes nothing, so the gradient's path need not lead through this step.
            step.result = Container(step.result, {})
        # Tensors in modules, in closures and among the attributes of tensors are not in that copy.
        named = dict(leaves(step.result))
        step.entries = {
            path: v.placed for path, v in self.made.items() if path not in named and v in self.new
        }

    def run_target(self, reference_result: Any) -> None:
        if self.step.replaced_gradients and self.recorder.target.calls is not None:
            raise NotImplementedError("it sets `.grad` of a drawn tensor, which is no leaf on this target")
        with sharing_gradients(self, "target"):
            result, is_tensor = self.call_target(), self._is_tensor
        assert self.their_changes is not None
        self.their_changes.look_again()
        self.their_state.look_again()
        if self.step.removed:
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
        in_use |= {id(each) for survey in self.surveys for each in survey.leaves.values()}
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
        for each in matching.mismatches:
            self.note_mismatch(each.kind, each.message, each.path)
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
        elif value and (tensor is value.target or tensor is self.hooked.get(value)):
            self.recorder.note_edges(self.index, value)
        elif is_state and value in self.changed and value not in self.inputs and not keeps_gradient(due):
            assert value is not None
            value.target = tensor  # one implementation writes in place, and the other makes a new tensor
        else:
            self.others.append(path)
            if value:
                compare_requires_grad(self, value, tensor, RESULT + path)

    def agree(self, ok: bool) -> bool:
        return agree_on_parts(self, ok)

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


def _side(side: str) -> Callable[[Any], Any]:
    return lambda node: getattr(node, side) if isinstance(node, Pair) else LOOK_INSIDE


def _offset(value: Value) -> int:
    tensor = value.reference
    return int(tensor.storage_offset()) * tensor.element_size() if tensor.layout is torch.strided else 0


def _touched_by_either(ours: Changes, theirs: Changes) -> Callable[[str], bool]:
    def is_touched(path: str) -> bool:
        is_unknown = path not in ours.after.found and path not in theirs.after.found  # within a repeated part
        return is_unknown or ours.is_touched(path) or theirs.is_touched(path)

    return is_touched
