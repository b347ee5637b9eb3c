"""Put a weight of the leading run together from its ranks' pieces, and cut it as the following run has it."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from autotest._recording.script.digests import digest_of
from autotest._recording.script.events import Held, Piece, Runs, Seen
from autotest._recording.script.store import Store
from autotest._runs.steps import RankStep, Step

Part = list[tuple[str, int]]  # the keys and ranks whose pieces make one whole tensor


@dataclass(frozen=True)
class Aspect:
    """Which of a weight's tensors is meant, and at which moment of a step."""

    phase: str  # one of the dicts of a `RankStep`
    what: str  # "weight", "gradient", or "state" with its name

    def held(self, own: RankStep | None, key: str) -> Held | None:
        return getattr(own, self.phase).get(key) if own else None

    def seen(self, held: Held) -> Seen | None:
        if self.what.startswith("state "):
            return held.state.get(self.what.removeprefix("state "))
        return held.weight if self.what == "weight" else held.gradient

    def piece(self, held: Held) -> Piece:
        return (self.what == "gradient" and held.gradient_piece) or held.piece


START = Aspect("start", "weight")


@dataclass
class Version:
    """A tensor as some ranks have it. It is read only when it is needed."""

    ranks: list[int]
    load: Callable[[], torch.Tensor]
    seen: Seen | None = None  # if one rank has just this tensor


def local_shape(piece: Piece) -> tuple[int, ...]:
    if piece.span:
        return (piece.span[1] - piece.span[0],)
    return (
        tuple(sum(stop - start for start, stop in runs) for runs in piece.box) if piece.box else piece.shape
    )


def is_whole(piece: Piece) -> bool:
    return piece.box is None and piece.span is None


def _index(box: Sequence[Runs]) -> tuple[slice | torch.Tensor, ...]:
    if all(len(runs) <= 1 for runs in box):
        return tuple(slice(*runs[0]) if runs else slice(0) for runs in box)
    indices = [torch.tensor([at for run in runs for at in range(*run)], dtype=torch.long) for runs in box]
    return tuple(own.view(-1, *[1] * (len(box) - 1 - dim)) for dim, own in enumerate(indices))


def cut(whole: torch.Tensor, piece: Piece) -> torch.Tensor:
    if piece.span:
        return whole.reshape(-1)[slice(*piece.span)]
    return whole[_index(piece.box)] if piece.box else whole


def assembled(pieces: Sequence[tuple[Piece, Seen]], store: Store) -> torch.Tensor:
    whole, placed = torch.zeros(pieces[0][0].shape, dtype=getattr(torch, pieces[0][1].dtype)), set()
    for piece, seen in pieces:
        if (piece.box, piece.span, piece.term) not in placed:
            placed.add((piece.box, piece.span, piece.term))
            index = slice(*piece.span) if piece.span else _index(piece.box) if piece.box else ...
            (whole.view(-1) if piece.span else whole)[index] += store.get(seen.file or "")
    return whole


def _direct(pieces: Sequence[tuple[int, Piece, Seen]], store: Store) -> list[Version]:
    versions: dict[str, Version] = {}
    for rank, _, seen in pieces:
        version = Version([], functools.partial(store.get, seen.file or ""), seen)
        versions.setdefault(seen.digest, version).ranks.append(rank)
    return list(versions.values())


@dataclass(eq=False)
class Unit:
    """One weight or buffer of the leading run. Several `parts` are copies of each other."""

    piece: Piece  # as the first rank has it at the start
    parts: list[Part]
    store: Store
    first: Step  # in which it is first seen
    variety: int = 0

    @property
    def places(self) -> Part:
        return [place for part in self.parts for place in part]

    @property
    def names(self) -> set[str]:
        suffix = f"#{self.piece.twin}" if self.piece.twin else ""
        return {key for key, _ in self.places} | {f"{alias}{suffix}" for alias in self.piece.aliases}

    def helds(self, step: Step, aspect: Aspect) -> list[tuple[int, Held]]:
        return [(rank, held) for key, rank in self.places if (held := aspect.held(step.ranks.get(rank), key))]

    def versions(self, step: Step, aspect: Aspect, like: Piece | None = None) -> list[Version]:
        """Of the whole, or of the region of `like`. None if no rank has recorded it."""
        found: list[Version] = []
        direct = []
        for part in self.parts:
            helds = [(rank, aspect.held(step.ranks.get(rank), key)) for key, rank in part]
            pieces = [
                (rank, aspect.piece(held), seen)
                for rank, held in helds
                if held and (seen := aspect.seen(held)) and seen.file
            ]
            if like is None or is_whole(like):
                same = [entry for entry in pieces if is_whole(entry[1]) and not entry[2].is_term]
            else:
                same = [
                    entry
                    for entry in pieces
                    if (entry[1].box, entry[1].span) == (like.box, like.span) and not entry[2].is_term
                ]
            if same:
                direct += same
            elif pieces and all(seen.shape == local_shape(piece) for _, piece, seen in pieces):
                load = functools.partial(assembled, [entry[1:] for entry in pieces], self.store)
                found.append(Version([entry[0] for entry in pieces], _then_cut(load, like)))
        return [*_direct(direct, self.store), *found]

    def initial(self) -> torch.Tensor:
        return self.versions(self.first, START)[0].load()

    @functools.cached_property
    def digest(self) -> str:
        version = self.versions(self.first, START)[0]
        return version.seen.digest if version.seen else digest_of(version.load())


def _then_cut(load: Callable[[], torch.Tensor], like: Piece | None) -> Callable[[], torch.Tensor]:
    return load if like is None else lambda: cut(load(), like)


def lines(tensor: torch.Tensor, way: str) -> torch.Tensor:
    """A view that lists the tensor's "rows", "columns" or "elements", or its slices along one dimension."""
    if way == "elements":
        return tensor.view(-1)
    if way.isdecimal():
        return tensor.movedim(int(way), 0)
    table = tensor.view(-1, tensor.shape[-1] if tensor.ndim > 1 else 1)
    return table if way == "rows" else table.T


@dataclass
class Segment:
    """Some `lines` of a unit, and where they are in a weight of the following run."""

    unit: Unit
    source: torch.Tensor
    target: torch.Tensor
    ways: tuple[str, str]  # of the source and the target


@dataclass
class Source:
    """Where the leader has one weight of the follower: as whole `copies`, or in `segments`."""

    shape: tuple[int, ...]
    copies: list[Unit] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    is_guess: bool = False  # the order of its slices, which no equal values have shown

    @property
    def units(self) -> list[Unit]:
        return self.copies or list(dict.fromkeys(segment.unit for segment in self.segments))

    def helds(self, step: Step, aspect: Aspect) -> list[tuple[int, Held]]:
        return [entry for unit in self.units for entry in unit.helds(step, aspect)]

    def versions(self, step: Step, aspect: Aspect, like: Piece) -> list[Version]:
        if self.copies:
            versions = [version for unit in self.copies for version in unit.versions(step, aspect, like)]
            distinct: dict[object, Version] = {}
            for version in versions:
                first = distinct.setdefault(version.seen.digest if version.seen else id(version), version)
                first.ranks = sorted({*first.ranks, *version.ranks})
            return list(distinct.values())
        firsts = {unit: versions[0] for unit in self.units if (versions := unit.versions(step, aspect))}
        is_complete = len(firsts) == len(self.units) or (firsts and aspect.what == "gradient")
        if not is_complete or any(
            own.seen and own.seen.shape != unit.piece.shape for unit, own in firsts.items()
        ):
            return []
        ranks = sorted({rank for version in firsts.values() for rank in version.ranks})
        return [Version(ranks, _then_cut(functools.partial(self._joined, firsts), like))]

    def _joined(self, versions: dict[Unit, Version]) -> torch.Tensor:
        whole = None
        for segment in (segment for segment in self.segments if segment.unit in versions):
            taken = lines(versions[segment.unit].load().contiguous(), segment.ways[0])[segment.source]
            whole = torch.zeros(self.shape, dtype=taken.dtype) if whole is None else whole
            target = lines(whole, segment.ways[1])
            target[segment.target] = taken.view(len(taken), *target.shape[1:]).to(whole.dtype)
        return torch.zeros(math.prod(self.shape)) if whole is None else whole
