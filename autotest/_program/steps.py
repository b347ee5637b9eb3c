"""A case as a list of immutable steps over numbered tensors.

Modules and optimizers appear as the ops that they call. The recorder learns about a call bit by bit, and
puts a fuller copy of the step into the program each time. Once the call has returned, its step is final.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import torch

from autotest._core.objects.tree import Box, leaves_of_type
from autotest._program.autocast import autocast_dtype
from autotest.placement import Layout, Placement

TO_GLOBAL = "to_global"


class Var:
    """Stands for a tensor in a step's arguments and results. Each number has one, which hashes fast."""

    __slots__ = ("key", "number")
    key: str
    number: int
    _made: ClassVar[dict[int, "Var"]] = {}

    def __new__(cls, number: int) -> "Var":
        if (var := cls._made.get(number)) is None:
            var = cls._made[number] = object.__new__(cls)
            var.number, var.key = number, f"x{number}"
        return var

    def __reduce__(self) -> tuple[Any, ...]:
        return Var, (self.number,)

    def __repr__(self) -> str:
        return f"Var({self.number})"


def variables(node: Any) -> list[Var]:
    return leaves_of_type(Var, node)


@dataclass(frozen=True)
class Method:
    """Calls the method of this name on its first argument, whichever side that is on."""

    name: str

    def __call__(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, self.name)(*args, **kwargs)


@dataclass(frozen=True)
class Redistribution:
    """The reference's side of `to_global`."""

    layout: Layout

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()


@dataclass(frozen=True)
class Op:
    """Something to call on both sides."""

    name: str
    reference: Callable[..., Any]
    target: Callable[..., Any]
    custom: bool = False  # the user's code, which may do anything
    repeatable: bool = True  # False when it keeps state that its arguments do not show
    compare: Callable[..., Any] | None = None
    owner: Any = None  # for a method or a callable object: the dual object whose state it may change


@dataclass(frozen=True)
class Modes:
    """The context managers in force. They are process-wide, so both sides share them."""

    grad: bool
    autocast: torch.dtype | None
    inference: bool

    @classmethod
    def now(cls) -> "Modes":
        return cls(torch.is_grad_enabled(), autocast_dtype(), torch.is_inference_mode_enabled())


@dataclass(frozen=True)
class Span:
    """Where a tensor lies in a block of memory that others share."""

    block: int
    length: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


@dataclass(frozen=True, eq=False)
class Place:
    """A step in which a tensor enters the program in a layout."""

    var: Var
    value: torch.Tensor  # a conjugate view if the tensor is one
    layout: Layout
    terms: list[torch.Tensor]  # what the ranks' shards are cut from: just the value, unless it is partial
    requires_grad: bool
    hidden_leaf: Var | None = None  # the leaf that gets the gradient, when `var` must allow in-place ops
    is_gradient: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # of a leaf, such as its `grad_dtype`

    @property
    def placement(self) -> Placement:
        return self.layout.placement

    @property
    def writes(self) -> list[Var]:
        return [self.var] if self.hidden_leaf is None else [self.hidden_leaf, self.var]

    @property
    def reads(self) -> list[Var]:
        return []


@dataclass(frozen=True, eq=False)
class Draw:
    """What a random call drew on the target, so that the reference can go on from the same sample."""

    seed: int
    sample: list[Place] = field(default_factory=list)
    follows_seed: bool = False  # the reference draws the same sample from that seed
    slope: torch.Tensor | None = None  # for dropout: the derivative under the target's mask


@dataclass(frozen=True, eq=False)
class UserCode:
    """What a call of the user's own code reads and changes, besides its tensor arguments and results.

    A *path* says where an object lies. One into the arguments starts with a space, as in " args[1]['m']".
    """

    attributes: dict[Var, Box] = field(default_factory=dict)  # that the body has set on its inputs
    ids: dict[int, Var] = field(default_factory=dict)  # the inputs whose `id` is a key in an argument
    held: list[Var] = field(default_factory=list)  # what the state of its dual objects was made from
    entries: dict[str, Var] = field(default_factory=dict)  # by path, new tensors that `result` lacks
    places: dict[str, str] = field(default_factory=dict)  # by key, the path of each tensor afterwards
    removed: list[str] = field(default_factory=list)  # containers that it changed and took out of them
    changes_arguments: bool = False  # other than by writing to a tensor
    # The code may differentiate. This is the leaf behind each input that requires a gradient, or None for
    # a result of earlier steps.
    leaves: dict[Var, Var | None] = field(default_factory=dict)
    given_gradients: dict[Var, Var] = field(default_factory=dict)  # the `.grad` that an input came with
    left_gradients: dict[Var, Var] = field(default_factory=dict)  # the `.grad` that a leaf was left with
    # Each drawn tensor whose `.grad` the code set or cleared, and its hidden leaf, which takes that over.
    replaced_gradients: dict[Var, Var] = field(default_factory=dict)


_NO_USER_CODE = UserCode()
_READ_FROM = {"args", "kwargs", "code"}  # the fields of a `Call` that `reads` depends on


@dataclass(frozen=True, eq=False)
class Call:
    """A step that calls one op on both sides. Its arguments and its result have a `Var` for each tensor."""

    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    placement: Placement
    modes: Modes
    result: Any = None
    changed: list[Var] = field(default_factory=list)  # tensors that the reference wrote to, views included
    memory: dict[Var, Span] = field(default_factory=dict)  # where those lie that share theirs
    gradients: dict[Var, Var] | None = None  # for a backward pass: each leaf that it reached, and its `.grad`
    differentiable: bool = False
    undefined: dict[Var, torch.Tensor] = field(default_factory=dict)  # masks of elements that mean nothing
    must_raise: tuple[Any, str | None] | None = None  # the reference raised: the error and pattern required
    draw: Draw | None = None  # for a random op
    code: UserCode = _NO_USER_CODE
    counterpart: Callable[..., Any] | None = None  # what a target that is not torch calls for it
    # Where NumPy is the reference: (function, args, kwargs) gives torch's result with NumPy's numbers, first.
    with_numpy: Callable[..., tuple[Any, ...]] | None = None
    without_numpy: str = ""  # why torch stands in for it, for all elements or for some

    def amended(self, **fields: Any) -> "Call":
        """A copy with these fields. `dataclasses.replace` would take 3% of a clean case's time."""
        copy, stale = object.__new__(Call), ("writes", "reads") if fields.keys() & _READ_FROM else ("writes",)
        vars(copy).update(vars(self), **fields)
        for name in stale:
            vars(copy).pop(name, None)
        return copy

    @cached_property
    def reads(self) -> list[Var]:
        code = self.code
        given = variables((self.args, self.kwargs, *code.attributes.values()))
        return [*given, *code.given_gradients.values(), *code.held]

    @property
    def is_deep(self) -> bool:
        """Whether it is more than a function from nests of tensors to nests of tensors."""
        code = self.code
        boxed = any(type(node) is Box for node in (*self.args, *self.kwargs.values(), self.result))
        return boxed or code.changes_arguments or bool(code.entries or code.attributes or code.ids)

    @cached_property
    def writes(self) -> list[Var]:
        gradients = [
            *self.all_gradients,
            *self.all_gradients.values(),
            *self.code.replaced_gradients.values(),
        ]
        return [*variables(self.result), *self.code.entries.values(), *self.changed, *gradients]

    @property
    def outcome(self) -> Any:
        """The result, or for an assignment such as `x[i] = y` the tensor that it wrote to."""
        return self.reads[0] if self.result is None and self.reads else self.result

    @property
    def all_gradients(self) -> dict[Var, Var]:
        return self.gradients or self.code.left_gradients


@dataclass(frozen=True, eq=False)
class Section:
    """A step in which only the target runs, such as the forward pass of a parallel model.

    It records no tensors and cannot be run again. It gives errors, hangs and findings a name.
    """

    name: str
    placement: Placement
    reads: ClassVar[list[Var]] = []
    writes: ClassVar[list[Var]] = []


Step = Place | Call | Section
Excerpt = tuple[list[Step], list[int]]  # a program, and the steps of it that matter


def needed_steps(program: list[Step], wanted: list[int]) -> list[int]:
    """The steps in `wanted` and all that they depend on, through results, writes and gradients."""
    keep, needs = [], set[Var]()
    for index in range(max(wanted), -1, -1):
        step = program[index]
        if index in wanted or needs.intersection(step.writes) or _sets_attribute(step, needs):
            keep.append(index)
            needs.update(step.reads)
            if isinstance(step, Call):
                needs.update(step.changed, *step.all_gradients.items())
    return keep[::-1]


def _sets_attribute(step: Step, needs: set[Var]) -> bool:
    """`x.grad = None` and `x.retain_grad()` return nothing and change no element, yet they matter."""
    return isinstance(step, Call) and step.result is None and bool(needs.intersection(step.reads[:1]))


def step_name(step: Step) -> str:
    return step.op.name if isinstance(step, Call) else TO_GLOBAL if isinstance(step, Place) else step.name
