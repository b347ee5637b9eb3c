"""A recording: the named tensors that one run of a model has shown, by step and phase, as plain data.

`compare` takes two of them. The reference's has one rank, and also says how much rounding each tensor has.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import torch

from autotest._recording.mesh import Mesh


class Phase(str, Enum):
    """What a tensor is within a step. The value is the word for it in the table of layers."""

    DATA = "data"  # the whole batch
    DRAW = "draw of "  # random numbers, or the indices that a choice such as `topk` gave
    SCORES = "scores"  # what such a draw masks, or what the choice goes by
    OUTPUT = "output"
    ARGUMENT = "argument"  # of the model, which has written to it
    GENERATED = "return value"  # of a step that generates
    LOSS = "loss"
    ACTIVATION_GRADIENT = "gradient of "  # the path goes on with "output" or "input"
    EARLY_GRADIENT = "gradient ahead of before_step"
    RETURNED = "result"  # of `before_step`
    GRADIENT = "gradient"
    WRITTEN = "parameter after backward"  # only those that forward or backward have written to
    BUFFER = "buffer"
    ATTRIBUTE = "attribute"  # what the step has left on a module
    OPTIMIZER = "optimizer's "  # the path goes on with "state" or "settings"
    # Of the reference, and only where it is too small to show in the parameter: a `sample_of` what the
    # optimizer adds to it in the higher precision, and then of what it adds in the plain model.
    UPDATE = "update"
    PARAMETER = "parameter"
    LATE_BUFFER = "buffer after the optimizer's step"


class Driver(str, Enum):
    """Whose code takes the model through forward and backward."""

    OURS = "check_model"
    SHARED = "step"  # the user's, and the same for both runs
    OWN = "parallel_step"  # the user's, and another for each run


INPUTS = "inputs"  # begins the path of the gradient of one of the user's own inputs
EXTRA = " of the parallel model"  # the path of a parameter that the plain model does not have
ABSENT = torch.empty(0, dtype=torch.bool)  # stands in for a part that an object does not have at the moment

Key = tuple[str, str]  # a qualified name of the plain model, and the path to one part of what it has or gives
Pieces = dict[int, list[torch.Tensor]]  # by rank, and then in the order of calls and micro-batches


def is_absent(tensor: torch.Tensor) -> bool:
    return tensor.dtype == ABSENT.dtype and tensor.shape == ABSENT.shape


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    """At most 65,536 of its elements, from all over it."""
    return tensor.flatten()[:: (tensor.numel() >> 16) + 1 | 1]


class TensorId(NamedTuple):
    """One tensor of the plain model. A module that runs twice in a step has outputs of calls 0 and 1."""

    name: str
    path: str = ""
    call: int = 0

    @property
    def key(self) -> Key:
        return self.name, self.path


def argument_id(argument: TensorId) -> TensorId:
    """Under which an argument has its `Node`, since an output may have the same path."""
    return argument._replace(path=Phase.ARGUMENT.value + argument.path)


@dataclass(frozen=True)
class Observation:
    """What the ranks have of one tensor, in one phase of one step."""

    pieces: Pieces = field(default_factory=dict)  # of the ranks that have any
    is_whole: bool = False  # each piece was a DTensor, and has been gathered
    # For a weight that was found by probing: where each element of each piece is in the flattened weight.
    positions: Pieces = field(default_factory=dict)
    stored: dict[int, int] = field(default_factory=dict)  # by rank, how many elements it holds itself
    calls: list[int] = field(default_factory=list)  # in the reference: the call that each piece is from


@dataclass(frozen=True)
class Size:
    """The 2-norm sees a small error everywhere, and the largest element a large one in one place."""

    norm: float = 0.0
    peak: float = 0.0

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Size":
        if not tensor.numel():
            return cls()
        if tensor.is_complex():
            tensor = tensor.abs()
        elif not tensor.is_floating_point():
            tensor = tensor.double()
        least, most = tensor.aminmax()  # both are NaN if any element is
        if not (peak := max(-float(least), float(most))):
            return cls()
        if 1e-12 < peak < 1e12 or not 0 < peak < math.inf:
            return cls(float(torch.linalg.vector_norm(tensor)), peak)
        return cls(
            float(torch.linalg.vector_norm(tensor / peak)) * peak, peak
        )  # the squares are out of range

    def __or__(self, other: "Size") -> "Size":
        return Size(max(self.norm, other.norm), max(self.peak, other.peak))

    def __mul__(self, factor: float) -> "Size":
        return Size(self.norm * factor, self.peak * factor)


@dataclass
class Noise:
    """What is known of the rounding of one tensor, which the reference has recorded in a higher precision."""

    dtype: torch.dtype  # that it has in the plain model
    own: Size = field(default_factory=Size)  # the plain model's error
    perturbed: Size = field(default_factory=Size)  # the largest error with weights moved by one rounding
    usual: float = 0.0  # the relative error of its like, since a small tensor may be exact by luck
    other_dtypes: list[torch.dtype] = field(default_factory=list)  # that it may have in mixed precision


@dataclass
class Node:
    """Where one tensor stands in the step."""

    time: float = math.inf  # when forward or backward had finished it
    parents: set[TensorId] = field(default_factory=set)  # of an output: the nearest ones that it is made of
    caller: str | None = None  # of an output and its gradient: the module that it went to
    tensor: int | None = None  # gradients of one tensor have one number
    # Only a generation has the rest.
    decoding_step: int | None = None  # 0 is the prefill
    writer: str | None = None  # of a cache: the module that wrote it without returning it


@dataclass
class Flow:
    """How the tensors of a step are connected, which tells where a fault began."""

    nodes: defaultdict[TensorId, Node] = field(default_factory=lambda: defaultdict(Node))
    calls: Counter[Key] = field(default_factory=Counter)

    def node(self, tensor: TensorId) -> Node:
        return self.nodes.get(tensor) or Node()


class Status(str, Enum):
    """What became of one tensor."""

    RIGHT = "right"
    WRONG = "wrong"
    PENDING = "pending"  # right, if a sum, a factor, a bias or a change of order is still to come
    UNCOMPARED = "not compared"
    BLANK = "blank"  # zero or not finite on both sides, which shows nothing
    SUSPECT = "suspect"  # it fits in no way that was tried, and may be wrong or only arranged in another way
    UNSEEN = "unseen"  # a random draw that the reference could not follow


@dataclass
class Followed:
    """What the reference has made of one draw or choice of the other run."""

    tensor: TensorId
    is_draw: bool
    calls: int = 1  # with this module and label
    flips: int = 0  # of a choice: in how many places the reference would have chosen otherwise
    is_sample: bool = False  # a draw of indices, by their probabilities
    status: Status = Status.RIGHT  # the rest is about a draw
    kind: str = "random"
    note: str = ""
    layout: str = ""
    ranks: list[int] = field(default_factory=list)


@dataclass
class GroupSettings:
    """The settings that an optimizer has for one tensor."""

    optimizer: str  # the class
    values: dict[str, Any]  # as JSON has them, by a label such as "betas" or "step counter"
    declared: list[str]  # the labels that the class itself knows, unlike a note of the user's


@dataclass
class OptimizerSettings:
    """What one rank's optimizer has besides the tensors of its state."""

    weights: dict[str, list[GroupSettings]] = field(default_factory=dict)  # by the plain model's names
    foreign: list[GroupSettings] = field(default_factory=list)  # of tensors that are not the model's
    scheduler: dict[str, Any] | None = None


@dataclass
class Step:
    """One step of the optimizer. A phase that it has gone through is in `tensors`, even if it is empty."""

    tensors: dict[Phase, dict[Key, Observation]] = field(default_factory=dict)
    optimizers: dict[int, OptimizerSettings] = field(default_factory=dict)  # by rank
    # The paths of the tensors that the model was called with; None if no rank has called it as a whole.
    arguments: list[str] | None = None
    model_calls: int = 0  # the most that any rank has made
    # Only a reference has the rest.
    noise: dict[Phase, dict[TensorId, Noise]] = field(default_factory=dict)
    flow: Flow = field(default_factory=Flow)
    followed: list[Followed] = field(default_factory=list)
    trained: list[str] = field(default_factory=list)  # the weights that get a gradient
    changed: list[str] = field(default_factory=list)  # the buffers that the step has changed so far
    generates: bool = False  # the step makes tokens, and runs no backward


@dataclass
class Recording:
    """One run. `steps[0]` has the weights that it starts from."""

    title: str  # the model's class
    mesh: Mesh
    driver: Driver = Driver.OURS
    # For each name of a weight, the first name of the same tensor. Tied weights share that.
    first_names: dict[str, str] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=lambda: [Step()])

    def names_of(self, name: str) -> set[str]:
        """All names of this weight."""
        first = self.first_names.get(name)
        return {other for other, its_first in self.first_names.items() if its_first == first}
