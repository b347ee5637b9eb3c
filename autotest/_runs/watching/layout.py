"""Work out which ranks hold copies of a weight, and which should get different data.

A wrapper or a mesh says so where there is one. Otherwise equal numbers do, unless they are constants, or one
seed may have given them to different layers: to the stages of a pipeline, or to slices that are made alike.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping

from scipy.cluster.hierarchy import DisjointSet

from autotest._core.findings import name_ranks
from autotest._recording.script.events import Held, Piece, Seen
from autotest._runs.sightings import some
from autotest._runs.steps import RankStep, Step, data_in

Place = tuple[str, int]  # a weight's key, and a rank
Entries = Mapping[Place, tuple[Piece, Seen]]
_LEARNING_STEPS = 20


def entries_of(
    step: Step, phase: str, part: Callable[[Held], Seen | None]
) -> dict[Place, tuple[Piece, Seen]]:
    """`phase` names one of the dicts of a `RankStep`. Only "before" has gradients, and serves for no more."""
    return {
        (key, rank): (held.gradient_piece or held.piece, seen)
        for rank, own in step.ranks.items()
        for key, held in getattr(own, phase).items()
        if (seen := part(held)) is not None and not seen.is_term
    }


def is_telling(seen: Seen) -> bool:
    """Whether two tensors that both have these numbers must have got them from one source."""
    return seen.variety == 2 or (math.prod(seen.shape) == 1 and bool((seen.norm or 0) * 1000 % 1))


def data_digests(own: RankStep) -> tuple[str, ...]:
    return tuple(seen.digest for call in own.data_calls() for _, seen in data_in(call))


def _region(piece: Piece) -> Hashable:
    return piece.shape, piece.box, piece.span


def _is_frozen_copy(piece: Piece, original: Piece) -> bool:
    """As a teacher's weight is of the student's, which a wrapper keeps the same on all ranks."""
    is_whole = _region(piece) == _region(original) and not (piece.box or piece.span)
    return is_whole and not (piece.is_trainable or piece.is_buffer) and piece.owner == original.owner


class Layout:
    def __init__(self) -> None:
        self._wholes = DisjointSet()  # of places; those in one set hold parts or copies of one tensor
        self._data = DisjointSet()  # of ranks, which a wrapper says should get different data
        self._pieces: dict[Place, Piece] = {}
        self._first: dict[Place, Seen] = {}
        self._talks: dict[int, set[int]] = defaultdict(set)  # in forward, other than through a wrapper
        self._gathers: set[int] = set()  # ranks whose wrapper communicates in forward
        self._roles: dict[int, Hashable] = {}
        self.is_pipeline = False
        self._has_same_data: set[tuple[int, int]] = set()
        self._steps = 0
        self.ties: dict[str, str] = {}
        self.data_groups: list[list[int]] = []

    def whole(self, place: Place) -> Hashable:
        return self._wholes[place] if place in self._wholes else place  # noqa: SIM401

    def has_copies(self, place: Place) -> bool:
        return place in self._wholes and self._wholes.subset_size(place) > 1

    def replicas(self, entries: Entries) -> Iterator[list[Place]]:
        """Each group of two or more that should be equal."""
        groups = defaultdict(list)
        for place, (piece, _) in entries.items():
            groups[self.whole(place), _region(piece)].append(place)
        return (places for places in groups.values() if len(places) > 1)

    def _join(self, places: list[Place]) -> None:
        for place in places:
            self._wholes.add(place)
            self._wholes.merge(places[0], place)

    def learn(self, step: Step) -> None:
        self._steps += 1
        new = {
            place: entry
            for place, entry in entries_of(step, "start", lambda held: held.weight).items()
            if place not in self._pieces
        }
        if not new and self._steps > _LEARNING_STEPS:
            return
        for (key, rank), (piece, seen) in new.items():
            self._pieces[key, rank], self._first[key, rank] = piece, seen
            self._join([(key, rank), *((key, peer) for peer in piece.peers)])
            for other in (rank, *piece.data_ranks):
                self._data.add(other)
                self._data.merge(rank, other)
        if self._steps == 1:
            self._learn_roles(step)
        gradients = entries_of(step, "before", lambda held: held.gradient)
        for entries in (gradients, entries_of(step, "after", lambda held: held.weight)):
            for places in self._equal(entries):
                self._join([place for place in places if place in gradients or not self.is_pipeline])
        if new:
            self._learn_from_start(new)
            self._learn_ties(new, gradients)
        self.data_groups = self._data_groups(sorted(step.ranks))

    def _learn_roles(self, step: Step) -> None:
        owns = step.ranks
        self.is_pipeline = (
            any(own.stages for own in owns.values()) or len({own.is_early_stage for own in owns.values()}) > 1
        )
        data = {rank: data_digests(own) for rank, own in owns.items()}
        self._has_same_data = {
            (one, two) for one, two in itertools.product(owns, owns) if data[one] == data[two]
        }
        for rank, own in owns.items():
            has_data = any(
                not value.needs_gradient for call in own.data_calls() for value, _ in data_in(call)
            )
            is_middle = own.is_early_stage and not has_data  # two of those may be one stage, or two
            role = f"middle {rank}" if is_middle else "first" if own.is_early_stage else "last"
            self._roles[rank] = (tuple(own.stages) or role) if self.is_pipeline else ()
            wrapped = self._data.subset(rank) if rank in self._data else {rank}
            for call in own.fed_calls():
                self._talks[rank] |= set(call.talks_with) - wrapped
                if call.talks_with and call.layers[-1].kind != "DistributedDataParallel":
                    self._gathers.add(rank)

    def _equal(self, entries: Entries) -> list[list[Place]]:
        groups = defaultdict(list)
        for (key, rank), (piece, seen) in entries.items():
            if is_telling(seen):
                groups[key, _region(piece), seen.digest].append((key, rank))
        return [places for places in groups.values() if len(places) > 1]

    def _learn_from_start(self, new: Entries) -> None:
        by_rank: dict[int, dict[str, tuple[Piece, Seen]]] = defaultdict(dict)
        for (key, rank), entry in new.items():
            piece, original = entry[0], self._pieces.get((entry[0].name, rank))
            if piece.twin and original and _is_frozen_copy(piece, original):
                self._join(
                    [(key, other) for other in original.data_ranks if (key, other) in new] or [(key, rank)]
                )
            if not piece.is_local:
                by_rank[rank][key] = entry
        by_role = defaultdict(list)
        for rank in by_rank:
            by_role[self._roles.get(rank, rank)].append(rank)
        for ranks in by_role.values():
            # Each rank is held against the first of each kind alone, so that a large world takes no longer.
            kinds: list[int] = []
            for rank in ranks:
                if not [other for other in kinds if self._relate(other, rank, by_rank[other], by_rank[rank])]:
                    kinds.append(rank)

    def _relate(
        self, one: int, two: int, own: dict[str, tuple[Piece, Seen]], other: dict[str, tuple[Piece, Seen]]
    ) -> bool:
        """Join the weights that are copies on these two ranks. True if all are."""
        shared = [key for key in own if key in other and _region(own[key][0]) == _region(other[key][0])]
        open_keys = [key for key in shared if self.whole((key, one)) != self.whole((key, two))]
        telling = [key for key in open_keys if is_telling(own[key][1]) and not own[key][0].is_buffer]
        equal = [key for key in telling if own[key][1].digest == other[key][1].digest]
        is_related = bool(equal) or any(
            self.whole((key, one)) == self.whole((key, two)) for key in own if key in other
        )
        has_same_data, talks = (one, two) in self._has_same_data, two in self._talks[one]
        is_on_mesh = any(two in piece.mesh_ranks for piece, _ in own.values())
        if is_on_mesh and has_same_data and (not equal or equal == telling):
            copies = open_keys  # a plan of DTensor leaves the weights outside it whole
        elif talks or is_on_mesh:
            is_made_alike = equal == telling and len(shared) == len(own) == len(other)
            copies = [] if is_made_alike else equal
        elif is_related and ((not has_same_data and one not in self._gathers) or equal == telling):
            copies = open_keys  # data parallelism, in which each rank has the whole model
        else:
            copies = equal
        for key in copies:
            self._join([(key, one), (key, two)])
        return len(copies) == len(open_keys) and len(shared) == len(own)

    def _learn_ties(self, new: Entries, gradients: Entries) -> None:
        """Stages that were built from one seed have many equal weights.

        A tie is an embedding, or has one gradient.
        """
        groups = defaultdict(list)
        for place, (piece, seen) in new.items():
            if self.is_pipeline and is_telling(seen) and place in gradients:
                groups[_region(piece), seen.digest].append(place)
        for places in groups.values():
            if len({self._roles.get(rank) for _, rank in places}) < 2:
                continue
            owners = {new[place][0].owner for place in places}
            is_embedding = any("Embed" in owner for owner in owners) and (
                len(owners) > 1 or len(places) == len({key for key, _ in places}) or len(groups) > 1
            )
            if is_embedding or len({gradients[place][1].digest for place in places}) == 1:
                self._join(places)
                self.ties |= {key: places[0][0] for key, _ in places}

    def _data_groups(self, ranks: list[int]) -> list[list[int]]:
        declared = [sorted(group) for group in self._data.subsets() if len(group) > 1]
        keys = defaultdict(list)
        for (key, rank), piece in self._pieces.items():
            if piece.is_trainable and not piece.data_ranks:
                keys[rank].append((self.whole((key, rank)), _region(piece)))
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for rank in ranks:
            if keys[rank] and not any(rank in group for group in declared):
                group = alike[frozenset(keys[rank])]
                meshes = {
                    other
                    for (_, own), piece in self._pieces.items()
                    if own == rank
                    for other in piece.mesh_ranks
                }
                if not (self._talks[rank] | meshes) & set(group):
                    group.append(rank)
        return [*declared, *(group for group in alike.values() if len(group) > 1)]

    def _by_key(self) -> dict[str, dict[int, Piece]]:
        found: dict[str, dict[int, Piece]] = defaultdict(dict)
        for (key, rank), piece in self._pieces.items():
            if not piece.is_buffer:
                found[key][rank] = piece
        return found

    def sentences(self) -> list[str]:
        """What it has found out."""
        copied, split = defaultdict[tuple[int, ...], int](int), defaultdict[tuple[int, ...], int](int)
        for key, pieces in self._by_key().items():
            groups = defaultdict(list)
            for rank, piece in pieces.items():
                groups[self.whole((key, rank)), _region(piece)].append(rank)
            for ranks in groups.values():
                copied[tuple(ranks)] += len(ranks) > 1
            if len(groups) > 1 and any(piece.box or piece.span for piece in pieces.values()):
                split[tuple(pieces)] += 1
        lines = [
            f"{name_ranks(list(ranks))} hold replicas of {count} weight(s)"
            for ranks, count in copied.items()
            if count
        ]
        lines += [
            f"{name_ranks(list(ranks))} hold shards of {count} weight(s)" for ranks, count in split.items()
        ]
        if self.is_pipeline:
            stages = defaultdict(list)
            for rank, role in self._roles.items():
                stages[role].append(rank)
            lines.append(f"the stages of a pipeline are on {'; '.join(map(name_ranks, stages.values()))}")
        lines += [
            f"{key} is a copy of {first} on another stage" for key, first in self.ties.items() if key != first
        ]
        return [*lines, *(f"{name_ranks(group)} should get different data" for group in self.data_groups)]

    def doubts(self) -> list[str]:
        """The weights of which it cannot say whether their ranks' tensors should be equal."""
        differing, alike = list[str](), list[str]()
        for key, pieces in self._by_key().items():
            for one, two in itertools.pairwise(sorted(pieces, key=lambda rank: str(self._roles.get(rank)))):
                is_peer = self._roles.get(one) == self._roles.get(two) and _region(pieces[one]) == _region(
                    pieces[two]
                )
                if is_peer and not pieces[one].is_idle and self.whole((key, one)) != self.whole((key, two)):
                    is_equal = self._first[key, one].digest == self._first[key, two].digest
                    (alike if is_equal else differing).append(key)
        reasons = (
            (differing, "differ between the ranks from the start, as slices do, and were taken for slices"),
            (alike, "start with the same numbers on several ranks, which may be slices or replicas"),
        )
        return [f"{some(list(dict.fromkeys(keys)))} {why}" for keys, why in reasons if keys]
