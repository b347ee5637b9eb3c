"""The backward pass that runs by itself, from the tensors that a body returns."""

from dataclasses import dataclass
from typing import Any

import torch

from autotest._core.objects.iterators import is_iterator, read_ahead
from autotest._core.objects.nests import Survey
from autotest._draw.layouts import PARTIALS, draw_layout
from autotest._draw.values import draw_gradient, value_rng
from autotest._oracle.rules import is_open_factor, rule_for
from autotest._program.steps import Call, Var
from autotest._proxy.calls.backward import BACKWARD
from autotest._proxy.calls.iterators import Items, Unending
from autotest._proxy.calls.objects import DualObject
from autotest._proxy.calls.scope import Scope
from autotest._proxy.case import Case
from autotest._proxy.target.placing import place
from autotest._proxy.tensors.tensor import DualTensor
from autotest._proxy.tensors.values import Value
from autotest.placement import Placement
from autotest.targets.protocol import as_used, holdable


@dataclass(frozen=True)
class Finish:
    """What a body returned, and why no backward pass ran from that, if none did."""

    returned: list[Var]
    why_not: str = ""


def finish(case: Case, returned: Any, backward: bool | str) -> Finish:
    """Run backward from what the body returned."""
    tensors = _returned_tensors(case, returned)
    results = [
        case.laid_out(tensor)
        for tensor in tensors
        if isinstance(tensor, DualTensor) or tensor in case.external
    ]
    case.compared |= bool(results)
    roots = [value for value in dict.fromkeys(results) if value.reference.requires_grad]
    if not backward:
        why_not = "the test has auto_backward=False"
    elif roots:
        why_not = _run_backward(case, roots)
    elif results:
        why_not = "no returned tensor requires a gradient"
    elif returned is None:
        why_not = "the body returned nothing"
    else:
        why_not = f"the body returned an object of type {type(returned).__name__} that holds no dual tensor"
    return Finish([value.placed for value in results], why_not)


def _run_backward(case: Case, roots: list[Value]) -> str:
    """Run backward from the roots. Returns why it could not, or else an empty string."""
    roots = [value for value in (_without_phase(case, r) for r in roots if not r.lost) if not value.lost]
    by_placement: dict[Placement | None, list[Value]] = {}
    for root in roots:
        by_placement.setdefault(root.placement, []).append(root)
    for group in by_placement.values():
        options = {"retain_graph": True} if len(by_placement) > 1 else {}
        seeds = [_output_gradient(case, root) for root in group]
        try:
            case.call(BACKWARD, (group,), {"grad_tensors": seeds, **options})
        except Exception as error:
            if error is not case.rejection:
                raise
            return f"the reference's backward raised {brief(error)}"
    return "" if roots else "the target has none of the returned tensors"


def brief(error: BaseException) -> str:
    """The type and the start of the message, on one line."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def _without_phase(case: Case, root: Value) -> Value:
    """An eigenvector has no gradient of its own, but the squared sizes of its elements have."""
    phased = (
        step.result[number]
        for step in case.recorder.trace.program
        if isinstance(step, Call) and isinstance(step.result, tuple)
        for number in rule_for(step.op.name).phased
    )
    if root.var not in phased and not is_open_factor(root.reference):
        return root
    tensor = case.handle(root)
    size = tensor.abs() if root.reference.is_complex() else tensor
    return case.value_of(size * size)


def _output_gradient(case: Case, root: Value) -> Value:
    """A gradient for the root in a drawn layout. It is random, since all ones hide many wrong formulas."""
    assert root.placement is not None
    name, like = case.choices.name("gradient"), root.reference
    drawn = draw_gradient(case.choices, name, like.shape, like.dtype)
    value = Value(drawn, case.recorder)
    layout = draw_layout(case.choices, name, root.placement, drawn, PARTIALS[:1], aimed=False)
    layout = as_used(case.recorder.target, holdable(case.recorder.target, layout, like.shape))
    place(
        case.recorder,
        value,
        layout,
        value_rng(case.choices, f"{name}.terms") if layout.pending else None,
        True,
    )
    return value


def _returned_tensors(case: Scope, returned: Any) -> list[torch.Tensor]:
    """The tensors in containers, objects, dual objects and iterators. A module's weights do not count."""
    if isinstance(returned, torch.Tensor):
        return [returned]
    found: list[torch.Tensor] = []
    waiting, seen = [returned], {}
    for node in waiting:
        survey = Survey(
            {"": node}, closures=False, whole=lambda each: isinstance(each, torch.nn.Module | Items)
        )
        for leaf in survey.leaves.values():
            if id(leaf) in seen:
                continue
            seen[id(leaf)] = leaf
            if isinstance(leaf, torch.Tensor):
                found.append(leaf)
            elif isinstance(leaf, DualObject):
                found += _held_by(case, leaf)
            elif isinstance(leaf, Items | Unending):  # also those that the body has read
                waiting.append(leaf[:] if isinstance(leaf, Items) else leaf.items)
            elif is_iterator(leaf):
                waiting.append(read_ahead(leaf).items)
    return found


def _held_by(case: Scope, pair: DualObject) -> list[torch.Tensor]:
    """The tensors in a dual object that were compared, and so exist on both sides."""
    known = case.recorder.by_reference
    leaves = Survey({"": pair.reference}).leaves.values()
    return [case.handle(known[id(leaf)]) for leaf in leaves if id(leaf) in known]
