"""Bring each phase's tensors to rank 0, and have them judged there. The other ranks get no rows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from autotest._models.activations import Activations
from autotest._models.batches import rows_of
from autotest._models.following import Follower, scores_of
from autotest._models.layouts import Layouts
from autotest._models.lockstep import Held, Lockstep
from autotest._models.mesh import Mesh
from autotest._models.observations import (
    ACTIVATION_GRADIENT,
    EARLY_GRADIENT,
    GRADIENT,
    INPUTS,
    LOSS,
    OUTPUT,
    PARAMETER,
    Key,
    Observation,
    Spot,
)
from autotest._models.plain import Plain
from autotest._models.recording import Recording
from autotest._models.rows import PENDING, RIGHT, WRONG, Row
from autotest._models.weights import Weights

Own = Callable[[], dict[Key, Held]]


class Judge:
    """Every rank makes the same calls to it. Only rank 0 runs the plain model."""

    def __init__(self, ranks: Lockstep, plain: Plain, mesh: Mesh, layouts: Layouts, title: str) -> None:
        self.ranks, self.plain, self.mesh, self.layouts, self.title = ranks, plain, mesh, layouts, title
        self.step = 0
        self.split: set[str] = set()  # the parameters of which some rank holds only a part, or nothing
        self._weights = Weights(mesh, layouts, plain.perturb)
        self._follower: Follower | None = None

    def begin_step(self, batch: Any) -> None:
        self.step, self._follower = self.step + 1, None
        self._activations = Activations(self.mesh, self.layouts, batch, self.plain.perturb)

    def _observe(self, phase: str, own: Own, with_others: bool = False) -> Iterator[Observation]:
        wanted = dict.fromkeys(spot.key for spot in self.plain.expected.get(phase, {}))
        return self.ranks.observe(phase, self.step, list(wanted), own(), with_others)

    def _collect(self, rows: Callable[[], Iterable[Row]]) -> list[Row]:
        def adopted() -> Iterator[Row]:
            for row in rows():
                if row.accepted is not None and self.step and row.status != WRONG:
                    self.plain.adopt(row.phase, row.spot, row.accepted)
                row.accepted = None
                yield row

        return self.ranks.comparing(self.title, lambda: list(adopted()))

    def weights(self, phase: str, own: Own) -> list[Row]:
        """Parameters, their gradients or buffers. Of a tied one, a name that no rank has gets no row."""
        template, shown = self.plain.template, set[str]()

        def rows() -> Iterator[Row]:
            expected = self.plain.expected.get(phase, {})
            for seen in self._observe(phase, own, with_others=phase in (GRADIENT, EARLY_GRADIENT)):
                name = seen.key[0]
                if Spot(*seen.key) not in expected:
                    yield from filter(None, [self._weights.judge_unexpected(seen, not seen.key[1])])
                    continue
                if seen.pieces:
                    shown.add(name)
                    if phase == PARAMETER and not self.step:
                        self._note_split(seen, expected[Spot(name)].value.numel())
                yield self._weights.judge(seen, expected[Spot(name)])

        found = self._collect(rows)
        return [
            row for row in found if row.name in shown or not shown.intersection(template.names_of(row.name))
        ]

    def _note_split(self, seen: Observation, size: int) -> None:
        name = self.plain.template.first_name[seen.key[0]]
        is_split = any(seen.stored.get(rank, 0) < size for rank in range(self.mesh.size))
        self.split = self.split | {name} if is_split else self.split - {name}

    def follow(self, recording: Recording, decides: bool, batch: Any) -> None:
        """Run the plain model's forward pass, with the decisions that the parallel one has made."""
        if decides:
            ran = {
                name
                for names in self.ranks.share("the modules that ran", list(recording.watcher.ran)).values()
                for name in names
            }
            outcomes, guides = self.ranks.comparing(
                self.title,
                lambda: [
                    {seen.key: seen for seen in self.ranks.observe("decisions", self.step, [], own, True)}
                    for own in (recording.outcomes(), recording.guides())
                ],
            )
            if not self.ranks.link.rank:
                decided = self.plain.rehearsal.decided
                self._follower = Follower(
                    self.mesh, rows_of(batch), self.step, outcomes, guides, ran, decided
                )
        self.ranks.on_rank_0(lambda: self.plain.forward(self._follower))

    def _activation_rows(self, seen: Observation, is_strict: bool) -> Iterator[Row]:
        expected = self.plain.expected[seen.phase]
        spots = [spot for spot in expected if spot.key == seen.key]
        calls = max(self.plain.last.watcher.counts[seen.key], *(spot.call + 1 for spot in spots))
        for spot in spots:
            yield self._activations.judge(seen, spot, calls, expected[spot], is_strict)

    def outputs(self, own: Own) -> list[Row]:
        """In forward order, with the random draws, and the scores of any choice that went another way."""
        is_called_by_us = self.plain.training.own_step is None

        def rows() -> Iterator[Row]:
            scores = {scores_of(spot).key for spot in self._follower.followed} if self._follower else set()
            for seen in self._observe(OUTPUT, own):
                if seen.key not in scores:
                    yield from self._activation_rows(seen, is_called_by_us and not seen.key[0])
            yield from self._decision_rows(self._follower) if self._follower else ()

        found = self._collect(rows)
        return sorted(found, key=lambda row: self.plain.last.order.get(row.spot, len(self.plain.last.order)))

    def _decision_rows(self, follower: Follower) -> Iterator[Row]:
        for spot, followed in follower.followed.items():
            yield from filter(None, [followed.row])
            if (expected := self.plain.expected.get(OUTPUT, {}).get(scores_of(spot))) is not None:
                seen = replace(follower.guides[spot.key], phase=OUTPUT)
                row = self._activations.judge(
                    seen, scores_of(spot), follower.calls[spot.key], expected, False
                )
                choices = f"{followed.flips} choice{'s' * (followed.flips > 1)}"
                if row.status in (RIGHT, PENDING):
                    row.status, row.note = (
                        RIGHT,
                        f"rounding flipped {choices}, which the plain model followed",
                    )
                elif not self.layouts.leaves_out(spot.name):
                    row.status, row.note = (
                        WRONG,
                        f"{row.note}\nso {choices} went another way, as rounding cannot",
                    )
                row.accepted = None
                yield row

    def loss(self, own: Own) -> list[Row]:
        def rows() -> Iterator[Row]:
            for seen in self._observe(LOSS, own):
                for row in self._activation_rows(seen, bool(seen.pieces)):
                    row.note = row.note if seen.pieces else "no rank's step has returned a loss"
                    yield row

        return self._collect(rows)

    def activation_gradients(self, own: Own) -> list[Row]:
        """In backward order. They serve to place a fault, so one that was not seen gets no row."""

        def rows() -> Iterator[Row]:
            for seen in self._observe(ACTIVATION_GRADIENT, own):
                if (is_of_inputs := seen.key[1].startswith(INPUTS)) or seen.pieces:
                    yield from self._activation_rows(seen, is_of_inputs and bool(seen.pieces))

        found = self._collect(rows)
        self._weights.axes = self._activations.axes
        return sorted(found, key=lambda row: self.plain.last.watcher.flow.time_of(row.spot))
