"""Replicas must be the same, bit for bit."""

import math
import statistics
from collections.abc import Hashable, Iterator
from dataclasses import replace

from autotest._core.findings import name_ranks
from autotest._recording.script.events import Seen
from autotest._runs.sightings import Sighting, Stage, named, sighting, some
from autotest._runs.steps import Step
from autotest._runs.watching.layout import Entries, Layout, Place, entries_of

_NO_GRADIENT = Seen((), "", "zero", 0.0)
_NOT_SHARED = "its gradients differed too, so the optimizer must reduce them, and share out what it updates"


def _is_set_between_steps(step: Step, place: Place) -> bool:
    """Whether forward and backward have left a buffer alone. A single number may be a rank's own metric."""
    key, own = place[0], step.ranks[place[1]]
    first, late = own.start.get(key), own.buffers.get(key)
    return bool(
        first and first.weight and late and late.digest == first.weight.digest and math.prod(late.shape) > 1
    )


def _is_sharded_state(step: Step, place: Place, state: Seen) -> bool:
    """An optimizer that shares its work out keeps the state for its rank's part alone."""
    key, own = place[0], step.ranks[place[1]]
    weight = own.after[key].weight
    return key in own.stepped_together and bool(weight and math.prod(state.shape) < math.prod(weight.shape))


def _only_scaled(entries: Entries, groups: list[list[Place]]) -> list[list[Place]]:
    """One wrong gradient gives each rank its own factor for clipping, by which all others then differ."""

    def ratio(group: list[Place]) -> float:
        norms = [entries[place][1].norm or 0.0 for place in group]
        return min(norms) / (max(norms) or 1.0)

    usual = statistics.median_low(map(ratio, groups)) if groups else 0.0
    scaled = [group for group in groups if usual and math.isclose(ratio(group), usual, rel_tol=1e-5)]
    return scaled if len(scaled) > 2 else []


class Replicas:
    """A weight whose replicas have parted is not looked at again."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.parted: set[Hashable] = set()
        self._started: set[Place] = set()
        self._buffers: dict[Place, str] = {}  # their last digests
        self._agreed: set[str] = set()  # buffers that have changed, and stayed the same on all replicas
        self._local: dict[str, None] = {}
        self._unreduced: dict[str, None] = {}

    def _unequal(self, entries: Entries) -> list[list[Place]]:
        """A script may keep an average up to date only on the rank that saves it."""
        used = {place: entry for place, entry in entries.items() if not entry[0].is_idle}
        groups = (
            group for group in self._layout.replicas(used) if self._layout.whole(group[0]) not in self.parted
        )
        return [group for group in groups if len({entries[place][1].digest for place in group}) > 1]

    def _sighting(
        self,
        step: Step,
        stage: Stage,
        kind: str,
        what: str,
        entries: Entries,
        groups: list[list[Place]],
        advice: str = "",
    ) -> Iterator[Sighting]:
        if not groups:
            return
        self.parted |= {self._layout.whole(group[0]) for group in groups}
        (key, _), versions = groups[0][0], dict[str, list[Place]]()
        for place in groups[0]:
            versions.setdefault(entries[place][1].digest, []).append(place)
        sizes = sorted(map(len, versions.values()))
        odd = [
            place
            for places in versions.values()
            for place in places
            if len(places) < sizes[-1] or sizes[-1] == sizes[-2]
        ]
        names = list(dict.fromkeys(key for key, _ in groups[0]))
        subject = f"{named(key)}{f', which is tied to {some(names[1:])},' if len(names) > 1 else ''}"
        norms = [
            f"{norm:.8g} on {name_ranks([rank for _, rank in places])}"
            for places in versions.values()
            if (norm := entries[places[0]][1].norm) is not None
        ]
        others = [other for other in dict.fromkeys(group[0][0] for group in groups[1:]) if other != key]
        yield sighting(
            step.number,
            stage,
            kind,
            key,
            (rank for _, rank in odd),
            f"{what.format(subject)} differs between {name_ranks([rank for _, rank in groups[0]])}, "
            "which hold replicas",
            f"its norm is {', '.join(norms)}" if norms else "",
            f"the same holds for {some(others)}" if others else "",
            advice,
        )

    def at_start(self, step: Step) -> Iterator[Sighting]:
        """Of the tensors that are seen for the first time.

        A buffer of whole numbers may be the rank's own.
        """
        entries = {
            place: (piece, seen)
            for place, (piece, seen) in entries_of(step, "start", lambda held: held.weight).items()
            if place not in self._started
            and not (piece.is_buffer and (seen.norm is None or not seen.shape or piece.is_broadcast))
        }
        self._started.update(entries)
        entries = {
            (key, rank): entry for (key, rank), entry in entries.items() if key not in step.ranks[rank].early
        }
        for place, (piece, seen) in entries_of(step, "start", lambda held: held.weight).items():
            if piece.is_buffer:
                self._buffers.setdefault(place, seen.digest)
        advice = "give all ranks one seed for the model, or broadcast it from one rank"
        groups = [
            group
            for group in self._unequal(entries)
            if step.number == 1 or not entries[group[0]][0].is_buffer
        ]
        when = "before the first step" if step.number == 1 else f"at the start of step {step.number}"
        yield from self._sighting(step, Stage.WEIGHTS, "replica", f"{when}, {{}}", entries, groups, advice)

    def gradients(self, step: Step) -> Iterator[Sighting]:
        """Backward comes to the last weight first. No gradient is as good as one of zeros."""
        entries = entries_of(
            step,
            "before",
            lambda held: held.gradient if held.gradient and held.gradient.norm != 0 else _NO_GRADIENT,
        )
        what = f"at the optimizer's step {step.number}, the gradient of {{}}"
        advice = "an all-reduce is missing, or the gradient was changed after it on each rank alone"
        wrong = []
        for group in reversed(self._unequal(entries)):
            is_reduced_later = all(step.ranks[rank].may_reduce_later(key) for key, rank in group)
            if is_reduced_later or group[0][0] in self._unreduced:  # `updated` will tell
                self._unreduced[group[0][0]] = None
            else:
                wrong.append(group)
        scaled = _only_scaled(entries, wrong)
        groups = sorted(wrong, key=scaled.__contains__)
        passes = {rank: len(step.ranks[rank].backwards) for group in groups[:1] for _, rank in group}
        if len(set(passes.values())) > 1:
            rank = max(passes, key=passes.__getitem__)
            advice = f"rank {rank} has had more backward passes since its last step, and may have skipped one"
        elif len(scaled) == len(wrong):
            advice = "they all differ by one factor, as when the ranks clip by different norms"
        yield from self._sighting(step, Stage.GRADIENT, "replica", what, entries, groups, advice)

    def state(self, step: Step) -> Iterator[Sighting]:
        names = dict.fromkeys(
            name for own in step.ranks.values() for held in own.after.values() for name in held.state
        )
        counters = entries_of(
            step,
            "after",
            lambda held: (
                None if held.counter is None else replace(_NO_GRADIENT, digest=str(held.counter), norm=None)
            ),
        )
        what = f"after step {step.number}, the optimizer's step counter for {{}}"
        yield from self._sighting(step, Stage.OPTIMIZER, "optimizer", what, counters, self._unequal(counters))
        for name in names:
            entries = entries_of(step, "after", lambda held, name=name: held.state.get(name))  # type: ignore[misc]
            entries = {
                place: entry
                for place, entry in entries.items()
                if not _is_sharded_state(step, place, entry[1])
            }
            what = f"after step {step.number}, the optimizer's {name.replace('{', '(')} for {{}}"
            yield from self._sighting(
                step, Stage.OPTIMIZER, "optimizer", what, entries, self._unequal(entries)
            )

    def updated(self, step: Step) -> Iterator[Sighting]:
        """Ranks that share an optimizer's work exchange their weights after its step."""
        ends = entries_of(step, "end", lambda held: held.weight)
        afters = entries_of(step, "after", lambda held: held.weight)
        for entries in (afters, {place: entry for place, entry in ends.items() if not entry[0].is_buffer}):
            what = f"after step {step.number}, {{}}"
            groups = self._unequal(entries)
            is_unreduced = groups and groups[0][0][0] in self._unreduced
            advice = _NOT_SHARED if is_unreduced else ""
            yield from self._sighting(step, Stage.UPDATE, "replica", what, entries, groups, advice)
        yield from self._changed_buffers(step, ends)

    def _changed_buffers(self, step: Step, ends: Entries) -> Iterator[Sighting]:
        """Statistics of a rank's own batch differ from their first change on.

        Others have agreed until now.
        """
        entries = {
            place: entry for place, entry in ends.items() if entry[0].is_buffer and not entry[0].is_broadcast
        }
        unequal, wrong = self._unequal(entries), []
        for group in self._layout.replicas(entries):
            key, (piece, _) = group[0][0], entries[group[0]]
            changed = [
                self._buffers.get(place, entries[place][1].digest) != entries[place][1].digest
                for place in group
            ]
            if group not in unequal:
                self._agreed |= {key} if any(changed) and entries[group[0]][1].variety else set()
            elif (
                key not in self._local
                and any(changed)
                and (key in self._agreed or "Sync" in piece.owner or _is_set_between_steps(step, group[0]))
            ):
                wrong.append(group)
            else:
                self._local[key] = None
        self._buffers |= {place: seen.digest for place, (_, seen) in entries.items()}
        what = f"after step {step.number}, the buffer {{}}"
        yield from self._sighting(step, Stage.UPDATE, "replica", what, entries, wrong)

    def doubts(self) -> list[str]:
        doubts = [
            (
                self._local,
                "the buffers {} differ between replicas, as statistics of each rank's own batch do",
            ),
            (
                self._unreduced,
                "the gradients of {} differ between replicas at the step, but the weights stay equal, as "
                "when the optimizer reduces them itself",
            ),
        ]
        return [text.format(some(list(keys))) for keys, text in doubts if keys]
