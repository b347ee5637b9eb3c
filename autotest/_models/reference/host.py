"""The plain side runs in the user's own module and parameter objects, and gives them back as they were.

So the user's functions can tell whose parameters they get: an optimizer finds their names in the model, and
its hooks reach the model's buffers. For each run, every module gets a new `__dict__` and every tensor new
`.data`. The user's own dicts and memory are put aside meanwhile, and nothing writes to them.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from autotest._core.objects.modules import named_tensors
from autotest._models.template import Template, loose_tensors
from autotest._recording.capture import internals

Convert = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Precision:
    """How a run makes its own tensors from the kept ones. Each function returns a new tensor."""

    convert: Convert  # parameters and inputs
    convert_buffer: Convert  # and the tensors in ordinary attributes
    autocast: torch.dtype | None = None
    nudge: Convert = torch.detach  # moves the parameters by a rounding


@dataclass(frozen=True)
class ModelState:
    """The plain model between two runs. Nothing writes to what is in it."""

    modules: Mapping[str, dict[str, Any]]  # the `__dict__` of each
    objects: Mapping[str, torch.Tensor]  # by first name, the parameters and buffers that those refer to
    values: Mapping[str, torch.Tensor]  # of these
    loose: Mapping[int, torch.Tensor]  # the values of their other tensors, by the id of each
    trainable: frozenset[str]

    def with_values(self, values: Mapping[str, torch.Tensor]) -> "ModelState":
        """Each keeps the dtype that it had."""
        cast = {name: value.to(self.values.get(name, value).dtype) for name, value in values.items()}
        return replace(self, values={**self.values, **cast})


def _can_host(model: torch.nn.Module) -> bool:
    """A model from the dual `torch`, for one, has tensors that are more than their data."""
    return not any(hasattr(module, "plain_class") for module in model.modules()) and all(
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.is_leaf
        and not tensor.is_inference()
        and internals.takes_cpu_data(tensor)
        for tensor in named_tensors(model).values()
    )


class Host:
    """The objects in which all runs of the plain model take place."""

    def __init__(self, model: torch.nn.Module, template: Template) -> None:
        self.model = model if _can_host(model) else template.copy(lambda _, values: values)
        self._modules = dict(self.model.named_modules())
        tensors = named_tensors(self.model)
        self._tensors = {name: tensors[name] for name in template.distinct}
        twins = dict(template.model.named_modules())
        self._memo = {id(twins[name]): module for name, module in self._modules.items()}
        self._memo |= {id(module): module for module in self._modules.values()}

    def start(self, template: Template) -> ModelState:
        twins = dict(template.model.named_modules())
        return ModelState(
            {name: vars(twins[name]) for name in self._modules},
            template.distinct,
            template.values,
            loose_tensors(twins.values()),
            frozenset(template.trainable),
        )

    def state(self, before: ModelState) -> ModelState:
        """What the run in progress has made of the model. The parameters count as they were before."""
        parameters, buffers = dict(self.model.named_parameters()), dict(self.model.named_buffers())
        now = ModelState(
            {name: vars(module) for name, module in self._modules.items()},
            parameters | buffers,
            before.values,
            {key: tensor.detach() for key, tensor in loose_tensors(self.model.modules()).items()},
            frozenset(name for name, parameter in parameters.items() if parameter.requires_grad),
        )
        new = {name: tensor for name, tensor in parameters.items() if name not in before.values}
        return now.with_values({name: tensor.detach() for name, tensor in (new | buffers).items()})

    @contextmanager
    def running(
        self, state: ModelState, precision: Precision, notes: dict[str, dict[str, Any]] | None = None
    ) -> Iterator[torch.nn.Module]:
        """`notes` keeps the attributes of the tensors from one run to the next, as an optimizer may need."""
        notes = {} if notes is None else notes
        memo: dict[int, Any] = {key: precision.convert_buffer(value) for key, value in state.loose.items()}
        with ExitStack() as borrowed:
            for name, kept in state.objects.items():
                is_parameter = isinstance(kept, torch.nn.Parameter)
                if is_parameter:
                    values = precision.nudge(precision.convert(state.values[name]))
                else:
                    values = precision.convert_buffer(state.values[name])
                if (tensor := self._tensors.get(name)) is None:  # a buffer that was None at first
                    tensor = torch.nn.Parameter(values, False) if is_parameter else values
                else:
                    borrowed.enter_context(
                        _with_data(tensor, values, notes.setdefault(name, dict(vars(tensor))))
                    )
                memo[id(kept)] = tensor.requires_grad_(name in state.trainable)
            memo |= self._memo
            # Most of a module is empty tables of hooks, over which `deepcopy` would take its time.
            tables = (value for own in state.modules.values() for value in own.values())
            memo |= {id(table): OrderedDict() for table in tables if type(table) is OrderedDict and not table}
            copies = {name: copy.deepcopy(attributes, memo) for name, attributes in state.modules.items()}
            for name, module in self._modules.items():
                borrowed.enter_context(_with_attributes(module, copies[name]))
            del memo, copies
            yield self.model


@contextmanager
def _with_attributes(module: torch.nn.Module, attributes: dict[str, Any]) -> Iterator[None]:
    kind, own = type(module), vars(module)
    object.__setattr__(module, "__dict__", attributes)
    try:
        yield
    finally:
        object.__setattr__(module, "__dict__", own)
        object.__setattr__(module, "__class__", kind)


@contextmanager
def _with_data(tensor: torch.Tensor, values: torch.Tensor, attributes: dict[str, Any]) -> Iterator[None]:
    """The tensor's hooks are off meanwhile, as they are in the parallel model, which is a copy."""
    data, gradient, requires_grad, own = tensor.data, tensor.grad, tensor.requires_grad, vars(tensor)
    hooks = [(registered, dict(registered)) for registered in internals.hooks_of(tensor)]

    def put(data: torch.Tensor, attributes: dict[str, Any]) -> None:
        tensor.requires_grad_(False)
        tensor.grad, tensor.data, tensor.__dict__ = None, data, attributes
        for registered in internals.hooks_of(tensor):
            registered.clear()

    put(values, attributes)
    try:
        with internals.version_kept(tensor):
            yield
    finally:
        put(data, own)
        tensor.requires_grad_(requires_grad).grad = gradient
        for registered, saved in hooks:
            registered.update(saved)
