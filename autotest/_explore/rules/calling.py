"""The body of a case of `sweep --rules`: one call of the overload itself."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch

from autotest._catalog.overloads import parameters_of
from autotest._core.objects.tree import leaves, leaves_of_type, map_leaves
from autotest._draw.choices import Kind
from autotest._draw.layouts import choices_for
from autotest._draw.values import DTYPES
from autotest._explore.rules.fitting import type_of
from autotest._explore.rules.samples import RuleSamples
from autotest._explore.rules.subjects import Overload
from autotest._explore.samples import Sample
from autotest._explore.variation import Variation
from autotest._proxy.case import Case, required_case
from autotest._proxy.tensors.running import running
from autotest._proxy.tensors.tensor import DualTensor

ASKS, CHANGES = (
    "asks",
    "changes",
)  # choices: whether to list the strategies; whether to change a type for sure
_CHANGED = 0.15  # the share of other calls with another dtype, or without an optional tensor
_CASTS = (torch.float64, torch.int64, torch.bfloat16)


def type_changes(sample: Sample) -> Iterator[tuple[int | str, Any]]:
    """Each leaf or keyword with a dtype that it may get, or with None if it is an optional tensor."""
    parameters = parameters_of(sample.function)
    at_path = {path: at for at, path in enumerate(sample.paths)}
    for number, parameter in enumerate(parameters):
        at = at_path.get(f"[0][{number}]", at_path.get(f"[1][{parameter.name!r}]"))
        if type_of(parameter) == "ScalarType":
            yield from ((parameter.name if at is None else at, dtype) for dtype in (*_CASTS, torch.bool))
        elif at in sample.tensors and str(parameter.type) == "Optional[Tensor]":
            yield at, None
    for at, (low, high) in sample.ranges.items() if len(sample.tensors) > 1 else ():
        if sample.tensors[at].is_floating_point():
            yield from ((at, dtype) for dtype in _CASTS if dtype.is_floating_point or high - low > 2)


def _change_a_type(case: Case, variation: Variation, sample: Sample) -> None:
    choices, options = case.choices, list(type_changes(sample))
    is_due = choices.pick(CHANGES, Kind.SUBJECT, 2, lambda: 0) or choices.rng.random() < _CHANGED
    drawn = choices.rng.randint(1, len(options)) if options and is_due else 0
    if choice := choices.pick("types", Kind.ARGUMENT, len(options) + 1, lambda: drawn):
        where, new = options[choice - 1]
        old = variation.leaves[where] if isinstance(where, int) else None
        variation.change(where, old.to(new) if isinstance(old, torch.Tensor) and new else new)


def _outs(case: Case, variation: Variation, op: Any) -> dict[str, Any]:
    """Tensors of the shapes and dtypes that are due. The reference rejects the case if they do not fit."""
    if not (names := [parameter.name for parameter in parameters_of(op) if parameter.is_out]):
        return {}
    results = [leaf for _, leaf in leaves(variation.plain_result())]
    due = [result if isinstance(result, torch.Tensor) else torch.empty(0) for result in results]
    return {
        name: case.new_tensor(torch.ones(like.shape, dtype=like.dtype), f"out{at}")
        for at, (name, like) in enumerate(zip(names, due, strict=False))
    }


def _note_strategies(case: Case, samples: RuleSamples, op: Any, arguments: Any) -> None:
    """Tell the plan the call's tensors, and the choices that would put them into each offered strategy."""
    tensors, placement = leaves_of_type(DualTensor, arguments), case.placement()
    names = [case.value_of(tensor).name or "" for tensor in tensors]
    args, kwargs = map_leaves(lambda x: x.reference if isinstance(x, DualTensor) else x, arguments)
    with running(None):
        offered = samples.rules.offered(op, args, kwargs, placement) if case.recorder.link.rank == 0 else []
    dtypes = [tensor.dtype for tensor in tensors]
    strategies = [
        [", ".join(repr(list(layout.sbp)) for layout in layouts), choices_for(names, layouts, dtypes)]
        for layouts in offered
        if all(layout.fits(tensor.shape) for layout, tensor in zip(layouts, tensors, strict=True))
    ]
    groups = [leaves_of_type(DualTensor, argument) for argument in (*arguments[0], *arguments[1].values())]
    operands = [[[case.value_of(x).name, x.ndim] for x in group] for group in groups if group]
    case.choices.notes.append({"strategies": strategies, "operands": operands})


def call_overload(samples: RuleSamples, number: int) -> None:
    case, subject = required_case("a sweep"), samples.subjects[number]
    pick = case.choices.pick
    info: Overload = subject.infos[0]
    options = samples.of(number, DTYPES[pick("dtype", Kind.SUBJECT, len(DTYPES))])
    sample = options[pick("sample", Kind.SAMPLE, len(options))]
    variation = Variation(case, sample, sample.function)
    if not pick("as_it_is", Kind.SUBJECT, 2, lambda: 0):
        variation.draw_sizes()
        variation.draw_arguments()
        _change_a_type(case, variation, sample)
    nonfinite = pick("case.nonfinite", Kind.SPECIAL, 2, lambda: int(case.choices.rng.random() < 0.05))
    args, kwargs = variation.arguments(bool(nonfinite))
    kwargs |= _outs(case, variation, info.op)
    is_factory = subject.name in samples.rules.factories
    if asks := pick(ASKS, Kind.OPTIONAL, 2, lambda: 0) and not is_factory:
        _note_strategies(case, samples, info.op, (args, kwargs))
    # Autograd takes a composite op apart, so only without autograd does it get to its own rule.
    with (
        torch.inference_mode() if not is_factory and info.op._can_decompose() else nullcontext(),
        case.rejecting(),
    ):
        result = case.call_torch(info.op, args, kwargs, subject.name if is_factory else None)
    if asks:
        case.choices.notes[-1]["gives_indices"] = _gives_indices(args, result)


def _gives_indices(args: Any, result: Any) -> bool:
    """Whether it makes int64 out of floats, as ops do that pick or order elements."""
    given, made = ([tensor.dtype for tensor in leaves_of_type(DualTensor, nest)] for nest in (args, result))
    return torch.int64 in made and any(tensor.is_floating_point for tensor in given[:1])
