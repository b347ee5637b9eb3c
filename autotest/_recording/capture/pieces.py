"""What one rank has of a tensor, before it becomes part of an observation."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.distributed.tensor import DTensor

from autotest._recording.capture.values import cpu_copy, local_part
from autotest._recording.format import Key


@dataclass(frozen=True)
class Elements:
    """Some elements of one plain weight, in one tensor of the parallel model. Both count as flattened."""

    path: str
    source: torch.Tensor  # their positions in the parallel tensor
    target: torch.Tensor  # and in the plain one, where no two are the same


@dataclass
class LocalPieces:
    """For each call and micro-batch, the terms that add up to this rank's piece."""

    pieces: list[list[torch.Tensor]]
    elements: Sequence[Elements] = ()  # for each piece, if only these elements belong to the tensor

    def meshes(self) -> list[list[int] | None]:
        """For each term, the ranks that it takes to gather it."""
        return [
            term.device_mesh.mesh.flatten().tolist() if isinstance(term, DTensor) else None
            for piece in self.pieces
            for term in piece
        ]

    def numel(self) -> int:
        return sum(piece[0].numel() for piece in self.pieces)

    def stored(self) -> int:
        """How many of the tensor's elements are in this rank's memory."""
        tensors = [piece[0] for piece in self.pieces]
        counts = [len(part.source) for part in self.elements] or [tensor.numel() for tensor in tensors]
        return sum(
            local_part(tensor).numel() * count // max(tensor.numel(), 1)
            for tensor, count in zip(tensors, counts, strict=True)
        )

    def gathered(self, is_complete: bool) -> list[torch.Tensor]:
        """CPU copies of the pieces, and then their positions. DTensors are gathered if `is_complete`."""

        def plain(term: torch.Tensor) -> torch.Tensor:
            if isinstance(term, DTensor):
                term = term.full_tensor() if is_complete else term.to_local()
            return cpu_copy(term)

        pieces = [functools.reduce(torch.add, map(plain, piece)) for piece in self.pieces]
        if not self.elements:
            return pieces
        taken = [piece.flatten()[part.source] for piece, part in zip(pieces, self.elements, strict=True)]
        return [*taken, *(part.target for part in self.elements)]


def one_term_each(tensors: Mapping[Key, Sequence[torch.Tensor]]) -> dict[Key, LocalPieces]:
    return {key: LocalPieces([[piece] for piece in pieces]) for key, pieces in tensors.items()}
