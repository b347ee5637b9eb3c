"""What one rank saw during a case, and how it travels to the rank that judges."""

import base64
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch

from autotest._core.findings import Input
from autotest._oracle.evidence.kinds import NO_EVIDENCE, Evidence
from autotest._program.edges import Edge, Key
from autotest._program.replay import dtype_name
from autotest._program.steps import Place, Step
from autotest._program.tape import Tape
from autotest.placement import Layout, Placement
from autotest.sbp import Sbp
from autotest.targets.protocol import Piece

_MOST_IN_A_MESSAGE = 1 << 16  # elements
_IN_NUMPY = (torch.float32, torch.int64, torch.float64, torch.bool)


@dataclass
class Event:
    """Something other than a tensor that went wrong, or was refused, on this rank."""

    step: int
    kind: str  # raised, refused, blocked, detached, or the kind of a finding
    message: str
    cause: str = ""
    blame: int | None = None  # in a backward pass, the forward step that was running
    ranks: list[int] | None = None  # when the event is about other ranks
    evidence: Evidence = NO_EVIDENCE


@dataclass
class RankTrace:
    """What one rank saw of the target. Results are filed by step, and then by key."""

    actual: dict[int, dict[Key, Piece]] = field(default_factory=lambda: defaultdict(dict))
    inputs: dict[int, list[Input]] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)

    def to_json(self, large: list[torch.Tensor]) -> dict[str, Any]:
        """The elements of a large tensor are left out, and the tensor is added to `large`."""
        actual = [
            [step, key if isinstance(key, str) else vars(key), piece_to_json(piece, large)]
            for step, pieces in self.actual.items()
            for key, piece in pieces.items()
        ]
        inputs = [[step, [vars(given) for given in tensors]] for step, tensors in self.inputs.items()]
        events = [[vars(event) | {"evidence": None}, event.evidence.to_json()] for event in self.events]
        return {"actual": actual, "inputs": inputs, "events": events}

    @classmethod
    def from_json(cls, data: dict[str, Any], large: list[torch.Tensor]) -> "RankTrace":
        """Adds to `large` the tensors whose elements are yet to be filled in."""
        seen = cls(
            events=[Event(**event | {"evidence": Evidence.from_json(of)}) for event, of in data["events"]]
        )
        seen.inputs = {step: [Input(**given) for given in tensors] for step, tensors in data["inputs"]}
        for step, key, encoded in data["actual"]:
            seen.actual[step][key if isinstance(key, str) else Edge(**key)] = piece_from_json(encoded, large)
        return seen


@dataclass
class Trace:
    """One rank's record of a case: the program, the reference's results, and its own part of the target's."""

    program: list[Step] = field(default_factory=list)
    expected: dict[int, dict[Key, torch.Tensor]] = field(default_factory=lambda: defaultdict(dict))
    seen: RankTrace = field(default_factory=RankTrace)
    skipped: set[int] = field(default_factory=set)  # steps that no rank ran on the target
    tape: Tape | None = None  # of the reference's calls that keep state
    is_scaled: bool = False  # the tool has made some drawn values large or tiny

    def elements(self) -> int:
        """The number of elements in all tensors that were placed or compared, as a measure of the cost."""
        placed = sum(step.value.numel() for step in self.program if isinstance(step, Place))
        return placed + sum(
            tensor.numel() for results in self.expected.values() for tensor in results.values()
        )


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of its elements in row-major order. They are the tensor's own if it holds them so."""
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1).contiguous()
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


def raw_bytes(tensor: torch.Tensor) -> bytes:
    if tensor.dtype in _IN_NUMPY and tensor.layout is torch.strided:
        return tensor.numpy(force=True).tobytes()
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def tensor_to_json(tensor: torch.Tensor, large: list[torch.Tensor] | None = None) -> list[Any]:
    if large is not None and tensor.numel() > _MOST_IN_A_MESSAGE:
        large.append(tensor)
        return [dtype_name(tensor.dtype), list(tensor.shape), None]
    return [dtype_name(tensor.dtype), list(tensor.shape), base64.b64encode(raw_bytes(tensor)).decode()]


def tensor_from_json(data: list[Any], large: list[torch.Tensor] | None = None) -> torch.Tensor:
    """A tensor whose elements were left out is added to `large`, to be filled in."""
    dtype, shape, raw = getattr(torch, data[0]), data[1], bytearray(base64.b64decode(data[2] or ""))
    tensor = torch.frombuffer(raw, dtype=dtype).reshape(shape) if raw else torch.empty(shape, dtype=dtype)
    if large is not None and data[2] is None:
        large.append(tensor)
    return tensor


def piece_to_json(piece: Piece, large: list[torch.Tensor] | None = None) -> list[Any]:
    placement, sbp = piece.layout.placement, [vars(sbp) for sbp in piece.layout.sbp]
    local = tensor_to_json(piece.local, large)
    layout = [placement.type, placement.ranks, sbp, piece.layout.balanced]
    return [local, list(piece.shape), dtype_name(piece.dtype), *layout]


def piece_from_json(data: list[Any], large: list[torch.Tensor] | None = None) -> Piece:
    local, shape, dtype, device, ranks, sbp, balanced = data
    layout = Layout(Placement(device, ranks), tuple(Sbp(**axis) for axis in sbp), balanced)
    return Piece(tensor_from_json(local, large), tuple(shape), getattr(torch, dtype), layout)
