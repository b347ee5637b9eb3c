"""Tell which weight of the leading run each weight of the following run is.

Equal values decide first, since they see through renaming, slicing and fusing. Then come a bias's weight, the
names, and last the order in the model.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from autotest._recording.script.events import Held, Piece
from autotest._recording.script.store import Store
from autotest._runs.comparing.by_value import segments_of
from autotest._runs.comparing.wholes import START, Segment, Source, Unit, is_whole
from autotest._runs.steps import Step
from autotest._runs.watching.layout import Layout, is_telling

_FUSED = re.compile(r"qkv|query_key|gate_up|in_proj|c_attn|fused|w13|fc1", re.IGNORECASE)


def units_of(steps: Sequence[Step], store: Store) -> tuple[list[Unit], Layout]:
    """In the order of the stages, the ranks and the model.

    Replicas make one unit, as `watch` has found them.
    """
    layout, trained = Layout(), set[tuple[str, int]]()
    for step in steps:
        layout.learn(step)
        trained |= {
            (key, rank)
            for rank, own in step.ranks.items()
            for key, held in own.before.items()
            if held.gradient
        }
    trained_keys = {key for key, _ in trained}
    units: dict[object, Unit] = {}
    seen = set()
    for step in steps:
        for rank, own in sorted(step.ranks.items(), key=lambda entry: (entry[1].stages, entry[0])):
            for key, held in own.start.items():
                is_stale = layout.is_pipeline and key in trained_keys and (key, rank) not in trained
                if (key, rank) in seen or is_stale or not (held.weight and held.weight.file):
                    continue
                seen.add((key, rank))
                unit = units.setdefault(layout.whole((key, rank)), Unit(held.piece, [], store, step))
                unit.variety = max(
                    unit.variety, 2 if is_telling(held.weight) else min(held.weight.variety, 1)
                )
                peers = [
                    part
                    for part in unit.parts
                    if any(k == key and other in held.piece.peers for k, other in part)
                ]
                if peers:
                    peers[0].append((key, rank))
                else:
                    unit.parts.append([(key, rank)])
    return list(units.values()), layout


def looks_fused(key: str) -> bool:
    return _FUSED.search(key) is not None


def _names(piece: Piece) -> set[str]:
    return {piece.key, *(f"{alias}#{piece.twin}" if piece.twin else alias for alias in piece.aliases)}


def _sibling(key: str, attribute: str) -> str:
    """The key with another last word, as `fc.weight` for `fc.bias` and `up_weight` for `up_bias`."""
    return re.sub(r"(weight|bias)(?=(#\d+)?$)", attribute, key)


class Matcher:
    """For one rank of the following run, whose weights may come in several lots."""

    def __init__(
        self, units: list[Unit], layout: Layout, rank: int, is_same_world: bool, store: Store
    ) -> None:
        self._units, self._layout, self._rank, self._store = units, layout, rank, store
        self._is_same_world = is_same_world
        self._by_name: dict[str, list[Unit]] = defaultdict(list)
        for unit in units:
            for name in unit.names:
                self._by_name[name].append(unit)
        self.sources: dict[str, Source] = {}
        self.unmatched: dict[str, Piece] = {}
        self.is_renamed = False
        self.equal, self.unequal = 0, 0  # of the trainable weights that are no constants

    def match(self, helds: Mapping[str, Held]) -> None:
        new = {
            key: held for key, held in helds.items() if key not in self.sources and key not in self.unmatched
        }
        if not new:
            return
        for key in [key for key, held in new.items() if held.piece.is_idle]:
            if source := self._as_copy(new.pop(key).piece):
                self.sources[key] = source
        found = self._as_own_rank(new)
        if len(found) < len(new):
            found = self._by_values(new)
            self.is_renamed |= any(
                not _names(new[key].piece) & unit.names for key, own in found.items() for unit in own.units
            )
            self._by_siblings(new, found)
            self._by_names(new, found)
            self._by_order(new, found)
        self.sources |= found
        self.unmatched |= {key: held.piece for key, held in new.items() if key not in found}
        for key, source in found.items():
            if (seen := new[key].weight) and is_telling(seen) and not new[key].piece.is_buffer:
                is_equal = self._is_equal(source, new[key])
                self.equal, self.unequal = self.equal + is_equal, self.unequal + (not is_equal)

    def _as_copy(self, piece: Piece) -> Source | None:
        """A copy that has not been called is compared only if the other run has it just so."""
        units = [unit for unit in self._by_name[piece.key] if unit.piece.is_idle]
        return Source(piece.shape, units) if units and units[0].piece.shape == piece.shape else None

    def _is_equal(self, source: Source, held: Held) -> bool:
        versions = source.versions(source.units[0].first, START, held.piece)
        if not versions or not held.weight or not held.weight.file:
            return False
        if versions[0].seen:
            return versions[0].seen.digest == held.weight.digest
        if source.copies and is_whole(held.piece):
            return source.copies[0].digest == held.weight.digest
        return torch.equal(versions[0].load().flatten(), self._store.get(held.weight.file).flatten())

    def _as_own_rank(self, helds: Mapping[str, Held]) -> dict[str, Source]:
        """Two runs with one layout, rank for rank. A buffer may be the rank's own."""
        found = {}
        for key, held in helds.items() if self._is_same_world else ():
            for unit in self._by_name[key]:
                parts = [part for part in unit.parts if (key, self._rank) in part]
                if parts and unit.piece.shape == held.piece.shape:
                    if held.piece.is_buffer and is_whole(unit.piece) and not held.piece.is_broadcast:
                        unit = replace(unit, parts=[[(key, self._rank)]])
                    found[key] = Source(held.piece.shape, [unit])
        return found

    def _by_values(self, helds: Mapping[str, Held]) -> dict[str, Source]:
        wanted = {
            key: (held.piece, held.weight)
            for key, held in helds.items()
            if held.weight
            and held.weight.file
            and is_telling(held.weight)
            and is_whole(held.piece)
            and not held.piece.is_buffer
        }
        offered = (
            [
                unit
                for unit in self._units
                if unit.variety == 2 and not (unit.piece.is_buffer or unit.piece.is_idle)
            ]
            if wanted
            else []
        )
        by_digest: dict[str, list[Unit]] = defaultdict(list)
        for unit in offered:
            by_digest[unit.digest].append(unit)
        if self._layout.is_pipeline and sum(len(units) > 1 for units in by_digest.values()) > 1:
            return {}  # each stage has drawn its weights from the same seed
        found = {}
        for key, (piece, seen) in wanted.items():
            equal = by_digest.get(seen.digest, [])
            named = [unit for unit in equal if unit.names & _names(piece)]
            if equal := named or [unit for unit in equal if unit.piece.twin == piece.twin][:1] or equal[:1]:
                found[key] = Source(piece.shape, equal)
        taken = {unit for source in found.values() for unit in source.units}
        for key, (piece, seen) in wanted.items():
            namesakes = self._by_name[key]
            is_plain = len(namesakes) == 1 and namesakes[0].piece.shape == piece.shape and not found
            free = [
                unit
                for unit in offered
                if unit not in taken and unit.piece.twin == piece.twin and _dtype(unit) == seen.dtype
            ]
            # Single numbers repeat, above all in half precision, so a bias goes by its weight.
            is_bias = len(piece.shape) == 1 and key != _sibling(key, "weight") in wanted
            if key not in found and not (is_plain or is_bias) and free:
                free.sort(key=lambda unit: unit not in namesakes)
                if segments := segments_of(self._store.get(seen.file or ""), free):
                    found[key] = Source(piece.shape, segments=segments)
        return found

    def _by_siblings(self, helds: Mapping[str, Held], found: dict[str, Source]) -> None:
        """A bias lies as the rows of its weight do."""
        for key, held in helds.items():
            weight = found.get(_sibling(key, "weight"))
            if key in found or weight is None or len(shape := held.piece.shape) != 1:
                continue
            biases = {unit: self._bias_of(unit) for unit in weight.units}
            known = {unit: bias for unit, bias in biases.items() if bias}
            if len(known) < len(biases):
                continue
            if all(bias.piece.shape == shape for bias in known.values()) and all(
                s.ways[1] != "rows" or len(s.target) != shape[0] or bool((s.source == s.target).all())
                for s in weight.segments
            ):
                found[key] = Source(shape, list(dict.fromkeys(known.values())))
            elif weight.segments and sum(len(segment.target) for segment in weight.segments) == shape[0]:
                segments = [
                    replace(s, unit=known[s.unit], ways=("elements", "elements")) for s in weight.segments
                ]
                if all(int(s.source.max()) < s.unit.piece.shape[0] for s in segments):
                    found[key] = Source(shape, segments=segments)

    def _bias_of(self, weight: Unit) -> Unit | None:
        key, rank = weight.places[0]
        name = _sibling(key, "bias")
        return next(
            (unit for unit in self._by_name[name] if (name, rank) in unit.places and unit is not weight), None
        )

    def _by_names(self, helds: Mapping[str, Held], found: dict[str, Source]) -> None:
        """Stages that each count their layers from 0 have names that mean nothing."""
        is_recounted = self._layout.is_pipeline and (
            self.is_renamed
            or any(len(units) > 1 and not units[0].piece.is_buffer for units in self._by_name.values())
        )
        taken = {unit for source in found.values() if source.copies for unit in source.units}
        for key, held in helds.items():
            if key in found or is_recounted:
                continue
            units = list(
                dict.fromkeys(unit for name in sorted(_names(held.piece)) for unit in self._by_name[name])
            )
            if not units:
                ends = [
                    name
                    for name in self._by_name
                    if self._by_name[name] and (name.endswith(f".{key}") or key.endswith(f".{name}"))
                ]
                units = self._by_name[ends[0]] if len(ends) == 1 and ends[0] not in helds else []
            if self.is_renamed:
                units = [unit for unit in units if unit not in taken]
            if units and (source := self._of_shapes(held.piece, units)):
                found[key] = source

    def _of_shapes(self, piece: Piece, units: list[Unit]) -> Source | None:
        """Slices lie in the order of their ranks. The last may be padded."""
        shape, shapes = piece.shape, [unit.piece.shape for unit in units]
        if all(own == shape for own in shapes):
            return Source(shape, units)
        dims = {
            dim
            for own in shapes
            if len(own) == len(shape)
            for dim in range(len(shape))
            if own[dim] != shape[dim]
        }
        if len(dims) != 1 or any(len(own) != len(shape) for own in shapes):
            return None
        dim, segments = dims.pop(), []
        size, total = shape[dim], sum(own[dim] for own in shapes)
        start = (
            -(self._rank % (total // size) * size)
            if size and total > size and not total % size and len(units) == 1
            else 0
        )
        for unit in units if total >= size else ():
            source = torch.arange(unit.piece.shape[dim])
            source = source[(source + start >= 0) & (source + start < size)]
            segments += [Segment(unit, source, source + start, (str(dim), str(dim)))] if len(source) else []
            start += unit.piece.shape[dim]
        return Source(shape, segments=segments, is_guess=True) if segments else None

    def _by_order(self, helds: Mapping[str, Held], found: dict[str, Source]) -> None:
        """Each takes the next free unit of its shape and kind, after that of the weight before it."""
        taken = {unit for source in (*self.sources.values(), *found.values()) for unit in source.units}
        position = -1
        for key, held in helds.items():
            piece = held.piece
            if key not in found and all(piece.shape):
                turn = [*self._units[position + 1 :], *self._units[: position + 1]]
                fitting = (
                    unit
                    for unit in turn
                    if (unit.piece.shape, unit.piece.is_buffer, unit.piece.is_trainable)
                    == (piece.shape, piece.is_buffer, piece.is_trainable)
                    and unit.piece.name.rpartition(".")[2] == piece.name.rpartition(".")[2]
                )
                if unit := next(
                    (unit for unit in fitting if not (unit in taken or unit.piece.is_idle)), None
                ):
                    twins = [
                        other
                        for other in self._by_name[unit.piece.key]
                        if not self._layout.is_pipeline and other.digest == unit.digest
                    ]
                    found[key], self.is_renamed = Source(piece.shape, twins or [unit]), True
                    taken.update(found[key].units)
            if key in found and found[key].units[0] in self._units:
                position = self._units.index(found[key].units[0])


def _dtype(unit: Unit) -> str:
    key, rank = unit.places[0]
    seen = unit.first.ranks[rank].start[key].weight
    return seen.dtype if seen else ""
