"""What a process tells about itself. These classes are the stored format of a script's recording.

A step ends with a call of an optimizer. Each event has the number of the step that it leads up to.
"""

from dataclasses import dataclass, field
from typing import Any

VARIABLE = "AUTOTEST_PROBE"  # has the `Orders`
ENDED = "ended"  # the file that says that nobody reads the events any more
Ranks = tuple[int, ...]
Runs = tuple[tuple[int, int], ...]  # some indices, as the start and the stop of each stretch


@dataclass(frozen=True)
class Orders:
    """What the probe is to do. With the defaults it only watches, and keeps digests."""

    folder: str = ""
    last_step: int | None = None  # the process halts at its first backward pass after that
    recorded_steps: int = 0  # whose tensors are kept
    stores: tuple[str, ...] = ()  # tensors go into the first folder, unless another has them already
    keeps_updates: bool = True
    follows: bool = False  # it asks for the other run's weights, gradients and optimizer's state
    asks_for: tuple[str, ...] = ()  # and for these of `SOURCES`
    without_dropout: bool = False
    perturbation: float = 0.0  # each number that it takes over is moved by up to this share of itself
    seed: int = 0
    imports: tuple[str, ...] = ()
    code_list: str = ""  # the file to which it appends the path of each module that it has loaded


INDICES, BATCHES, DRAWN_DATA, ARGUMENTS, DRAWS = SOURCES = "indices", "batches", "data", "arguments", "draws"


@dataclass(frozen=True)
class Piece:
    """The part of a weight or a buffer that one rank has. A slice cut by hand looks like a whole one."""

    name: str  # in the unwrapped model
    twin: int  # how many other models of this process have a tensor of that name, and were seen earlier
    shape: tuple[int, ...]  # of the whole
    owner: str  # the class of its module
    is_buffer: bool = False
    is_trainable: bool = False
    aliases: tuple[str, ...] = ()  # of a tied weight
    box: tuple[Runs, ...] | None = None  # the indices on each dimension
    span: tuple[int, int] | None = None  # or a stretch of the flattened whole
    term: tuple[int, ...] = ()  # of a partial sum: the rank's place on the axes that are still to be reduced
    peers: Ranks = ()  # ranks that a wrapper or a mesh says have parts or copies of the same whole
    data_ranks: Ranks = ()  # ranks that a wrapper says should get different data
    mesh_ranks: Ranks = ()  # the ranks over which other weights of its model are split by DTensor
    is_local: bool = False  # its wrapper has been told to leave it alone
    is_broadcast: bool = False  # DDP overwrites it with the first rank's, at each forward pass
    is_idle: bool = False  # of a copy of the model that has not been called yet, such as a moving average

    @property
    def key(self) -> str:
        return f"{self.name}#{self.twin}" if self.twin else self.name


@dataclass
class Seen:
    """One local tensor at one moment."""

    shape: tuple[int, ...]
    dtype: str
    digest: str = ""
    norm: float | None = None
    variety: int = 0  # 0: a constant; 1: a few values; 2: so many that equal tensors are no accident
    rows: list[str] | None = None  # a digest for each sample
    file: str | None = None  # where a `Store` has it
    is_term: bool = False  # of a sum that is still to come
    is_sketch: bool = False  # `file` has its `sketch`


@dataclass
class Held:
    """What one rank has for one weight."""

    piece: Piece
    weight: Seen | None = None
    gradient: Seen | None = None
    state: dict[str, Seen] = field(default_factory=dict)
    settings: int | None = None  # an index into the update's
    counter: float | None = None
    has_optimizer: bool = True
    is_copy: bool = False  # the optimizer has a copy of the weight, as for mixed precision
    rounded: Seen | None = None  # that copy in the model's dtype
    # The gradient's norm after backward, and where the script last took a norm and then changed it.
    backward_norm: float | None = None
    unclipped_norm: float | None = None
    gradient_piece: Piece | None = None  # if DTensor has given the gradient other placements than the weight


@dataclass
class Value:
    """A tensor among a module's arguments or results."""

    path: str
    number: int  # the same wherever this tensor turns up in its step
    seen: Seen | None = None  # of an argument: only if it is data
    needs_gradient: bool = False  # of such an argument, which may then be an earlier stage's result


@dataclass
class Layer:
    """One call of one module."""

    name: str
    kind: str  # its class
    depth: int
    is_training: bool
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)


@dataclass
class Event:
    """`step` is 0 for what belongs to none."""

    step: int = field(default=0, kw_only=True)
    is_question: bool = field(default=False, kw_only=True)  # the process waits for an `Answer`


@dataclass
class Hello(Event):
    """Sent again if the process learns another rank for itself."""

    rank: int
    world: int
    host: str
    pid: int
    torch: str
    job: str = ""  # the same for the ranks of one launch


@dataclass
class Weights(Event):
    """Weights and buffers ahead of a step's first forward pass, or of a model's first."""

    held: list[Held]
    stages: list[int]  # of `torch.distributed.pipelining`


@dataclass
class Calling(Event):
    """A model is about to run. Only a process that asks for arguments or draws sends it."""

    number: int
    layer: Layer
    has_grad: bool


@dataclass
class Call(Event):
    """A model has run. `layers` are in the order in which they returned, so the model is the last."""

    number: int
    layers: list[Layer]
    has_grad: bool
    talks_with: Ranks = ()  # the ranks of the groups in which it communicated
    precision: str = "float32"  # the coarsest dtype that it computed in
    random_state: str | None = None  # afterwards, if it drew numbers in a way that gives no `Draw`


@dataclass
class Draw(Event):
    """A tensor was filled with random numbers."""

    label: str  # such as "bernoulli_(0.9)"
    site: str  # the file and line
    call: int | None  # the last call with data since the last backward pass
    seen: Seen


@dataclass
class Labels(Event):
    """A loss function of torch, or a module without weights, has got its target outside any model."""

    loss: str
    seen: Seen
    is_mean: bool
    is_training: bool  # gradients are enabled


@dataclass
class Backward(Event):
    """A backward pass has ended."""

    calls: list[int]  # whose results it went through
    loss: Seen | None  # None if it began at no single number, as on an early stage of a pipeline
    value: float | None = None  # of the loss
    has_more_loss: bool = False  # it began at a single number too, so the step's loss has a term here
    accumulates: bool = True  # False for `torch.autograd.grad`
    gradients: list[Value] = field(default_factory=list)  # of the layers' outputs, as they came
    reached: list[str] = field(default_factory=list)  # the weights that have a gradient for the first time


@dataclass
class Skipped(Event):
    """The gradients of the backward passes since the last step have been dropped."""

    is_by_scaler: bool = True  # or else by the script, which is told only in its first two steps


@dataclass
class Update(Event):
    """An optimizer is about to step, or has stepped."""

    is_done: bool
    optimizer: str
    held: list[Held]
    settings: list[dict[str, Any]] = field(default_factory=list)
    buffers: dict[str, Seen] = field(default_factory=dict)  # with the first call of a step
    foreign: int = 0  # tensors that it holds, and that belong to no model
    clip_factor: float | None = None  # by which a trainer says that it has multiplied the gradients
    has_talked: bool = False  # in its step, and it is not torch's own, so it may have reduced the gradients
    autocast: str | None = None  # the dtype, if the script has ever switched autocast on


@dataclass
class Epoch(Event):
    """A `DataLoader` begins to go through its dataset."""

    number: int
    dataset: str  # its class
    size: int | None
    is_shuffled: bool
    is_sharded: bool  # its sampler is meant to give each rank a part of the dataset
    previous: int = 0  # the number of the same loader's last epoch
    workers: int = 0


@dataclass
class Sampled(Event):
    """A sampler has chosen a batch, or has run out. Only a process that asks for indices sends it."""

    epoch: int
    indices: list[int] | None


@dataclass
class Batch(Event):
    """A `DataLoader` has given a batch. With `is_end`, it had none left."""

    epoch: int
    indices: list[int] | None = None
    tensors: list[Value] = field(default_factory=list)
    is_end: bool = False


@dataclass
class Shuffle(Event):
    """`torch.randperm` has been called outside any model."""

    order: Seen


@dataclass
class Length(Event):
    """The script has asked how many batches a `DataLoader` has."""

    site: str
    batches: int


@dataclass
class Alive(Event):
    """Models or loaders run, though no step ends."""

    has_model: bool = False  # the first forward pass begins; with a `step`, the first after the last step


@dataclass
class Note(Event):
    """Something that the probe cannot look at."""

    text: str


@dataclass
class Fault(Event):
    """The probe has failed, and watches no more. If only a tensor could not be written, it goes on."""

    text: str
    is_of_disk: bool = False


@dataclass
class BadImport(Event):
    """A module that `--import` names cannot be imported, so the process ends."""

    text: str


@dataclass
class Raised(Event):
    """An exception has ended the script."""

    time: float
    kind: str
    traceback: str
    rank: int | None = None  # of another process, whose exception this one passes on


@dataclass
class Goodbye(Event):
    """The process exits, or waits to be ended because it has taken its last step."""

    time: float
    is_halted: bool = False


@dataclass
class Answer:
    """What a process that follows another run is to go on with."""

    files: dict[str, str] = field(default_factory=dict)
    value: Any = None
