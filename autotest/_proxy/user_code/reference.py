"""The first half of a call of the user's own code: run the reference, and record what it did.

`call.py` has the second half, and says what is compared.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from autotest._core.objects.iterators import ReadTooFar
from autotest._core.objects.nests import LOOK_INSIDE, Copier, Survey
from autotest._core.objects.parts import Form, attributes_of, form_of, looks_like_address
from autotest._core.objects.tree import Box, leaves
from autotest._draw.seeds import rewinding
from autotest._oracle.tensors.results import SCALAR, as_tensor, is_number, place_name
from autotest._program.invocation import REMOVED, Invocation
from autotest._program.replay import gradient_of
from autotest._program.steps import Call, Modes, Op, UserCode, Var
from autotest._proxy.calls.dual_call import DualCall
from autotest._proxy.calls.left_gradients import can_take, sharing_gradients
from autotest._proxy.calls.scope import Scope
from autotest._proxy.calls.sides import Side
from autotest._proxy.tensors.running import UsageError, running
from autotest._proxy.tensors.values import Pair, Value, address, keeps_gradient
from autotest._proxy.user_code.changes import Changes, is_one_sided_tensor
from autotest._proxy.user_code.given import Given, boxed
from autotest._proxy.user_code.matching import can_be_compared, outline
from autotest._proxy.user_code.write_back import WriteBack
from autotest.placement import Placement


class CustomReferenceCall(DualCall):
    """Runs the reference on a copy of the arguments, and surveys its result, arguments and objects."""

    def __init__(self, case: Scope, op: Op, given: Given, placement: Placement, reference: Side) -> None:
        self.case, self.given = case, given
        self.values = {value.placed: value for value in given.tensors}
        # The dual objects that take part, by the start of the paths into them.
        self.objects: dict[str, Any] = {} if op.owner is None else {" self": op.owner}
        for pair in given.pairs:
            self.objects[f" dual_objects[{len(self.objects)}]" if self.objects else " self"] = pair
        made_from = (value for pair in self.objects.values() for value in pair._sources if not value.lost)
        held = [value.placed for value in dict.fromkeys(made_from) if value.owner is case.recorder]
        args, kwargs, attributes, ids = given.for_step()
        code = UserCode(attributes, ids, given_gradients=self._given_gradients())
        step = Call(op, args, kwargs, placement, Modes.now(), code=code)
        super().__init__(case.recorder, step, [self.values[var] for var in step.reads], reference)
        sources = {v.placed: v.hidden_leaf or v for v in self.inputs if v.reference.requires_grad}
        leaf_of = {var: leaf.var if keeps_gradient(leaf.reference) else None for var, leaf in sources.items()}
        self.amend_code(held=held, leaves=leaf_of)
        self.generators += given.generators
        self.drop_stale_attributes()
        self.ours = Invocation(
            step, lambda var: self.values[var].reference, "reference", side_of_pairs("reference")
        )

    def _given_gradients(self) -> dict[Var, Var]:
        """The code may read the `.grad` of its inputs, as an optimizer does, so those are inputs too."""
        found, known = {}, self.case.recorder.by_reference
        for value in self.given.tensors:
            gradient = known.get(id(gradient_of((value.hidden_leaf or value).reference)))
            if gradient and can_take(value.reference, gradient.reference):
                found[value.placed], self.values[gradient.placed] = gradient.placed, gradient
        return found

    def leaves_to_watch(self) -> list[Value]:
        """The code may run a backward pass of its own, and may set `.grad` on any tensor that it gets."""
        held = Survey({root: pair.reference for root, pair in self.objects.items()}).leaves.values()
        reached = {v for v in (*self.inputs, *map(self.known, held)) if v and not v.hidden_leaf}
        return [v for v in self.recorder.values if keeps_gradient(v.reference) or v in reached]

    def drop_stale_attributes(self) -> None:
        """Remove the attributes that an earlier call gave to a tensor's sides, and the body has deleted
        since.
        """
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
        return Changes(roots, closures=any(form_of(type(root)) is Form.CALLABLE for root in roots.values()))

    def may_keep_state(self) -> bool:
        return bool(self.objects) or super().may_keep_state()

    def reference_arguments(self) -> Any:
        return self.ours.arguments

    def reference_result(self) -> Any:
        self.changes = Changes(self.ours.roots, whole=self.ours.replaced)
        self.state = self._state_of("reference")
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

    def known(self, leaf: Any) -> Value | None:
        value = self.recorder.by_reference.get(id(leaf))
        return value if value is not None and value.reference is leaf else None

    def also_watched(self) -> list[Value]:
        held = (self.known(leaf) for leaf in self.state.after.leaves.values())
        return [value for value in held if value and value not in self.new]

    def note_results(self, result: Any) -> Any:
        changes, places = self.changes, dict[str, str]()
        self.whole = {id(pair.reference): pair for pair in self.objects.values()}
        self.returned = Survey({"": result}, whole=lambda node: id(node) in self.whole)
        self.surveys = [self.returned, changes.after, self.state.after]
        self.addresses = {id(node) for survey in self.surveys for node in survey.found.values()}
        self.addresses |= {address(value.reference) + _offset(value) for value in self.inputs} - {0}
        for path, leaf in self.returned.leaves.items():
            self._note_reference_leaf(path, leaf)
        for watched in (changes, self.state):
            for path, leaf in watched.after.leaves.items():
                if watched.is_touched(path):
                    self._note_reference_leaf(path, leaf)
                if value := self.known(leaf):
                    places.setdefault(value.key, path)
        is_changed = bool(changes.refilled) or not all(map(self.known, changes.written.values()))
        self.amend_code(places=places, changes_arguments=is_changed)
        if self.state.refilled or self.state.written:
            self.amend(op=replace(self.op, repeatable=False))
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
            self.amend_code(removed=[changes.before.paths[key] for key in gone])
            self._add_removed(changes)

    def _add_removed(self, changes: Changes) -> None:
        changes.roots |= {REMOVED + path: changes.before.found.get(path) for path in self.step.code.removed}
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
        """Put the results into the step, with variables for their tensors."""

        def convert(node: Any) -> Any:
            if isinstance(node, torch.Tensor):
                return value.placed if (value := self.known(node)) else None
            return self.whole.get(id(node), LOOK_INSIDE)

        direct = self.returned.found[""]
        result = convert(direct) if isinstance(direct, torch.Tensor) else boxed(Copier(convert)(direct))
        if self.op.reference is getattr and not self.new and isinstance(result, Var):
            # Reading an attribute writes nothing, so the gradient's path need not lead through this step.
            result = Box(result, {})
        # Tensors in modules, in closures and among the attributes of tensors are not in that copy.
        named = dict(leaves(result))
        entries = {path: v.placed for path, v in self.made.items() if path not in named and v in self.new}
        self.amend(result=result, code=replace(self.step.code, entries=entries))


def side_of_pairs(side: str) -> Callable[[Any], Any]:
    return lambda node: getattr(node, side) if isinstance(node, Pair) else LOOK_INSIDE


def _offset(value: Value) -> int:
    tensor = value.reference
    return int(tensor.storage_offset()) * tensor.element_size() if tensor.layout is torch.strided else 0
