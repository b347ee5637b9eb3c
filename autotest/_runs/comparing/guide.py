"""Answer the questions of a following run, from the leader's recording."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from fractions import Fraction

import torch

from autotest._recording.script.digests import digest_of
from autotest._recording.script.events import (
    ARGUMENTS,
    Answer,
    Batch,
    Calling,
    Draw,
    Epoch,
    Event,
    Labels,
    Length,
    Sampled,
    Seen,
    Update,
    Weights,
)
from autotest._recording.script.loaders import END
from autotest._recording.script.weights import label
from autotest._runs.comparing import samples
from autotest._runs.comparing.pairing import Pairing
from autotest._runs.comparing.streams import Loaders, Pass, Plan, joined_part, loaded, rows_in
from autotest._runs.comparing.wholes import Aspect
from autotest._runs.launching.logs import ProcessLog
from autotest._runs.steps import Step

_EARLY = Aspect("early", "weight")


@dataclass
class _Progress:
    """How far one following rank has come."""

    counts: Counter[object] = field(default_factory=Counter)  # of each kind of question
    rows: list[samples.Sample] | None = None  # the leader's, for each row of the present call
    draws: Counter[str] = field(default_factory=Counter)  # since that call began
    ratio: Fraction | None = None  # batches for each round, in what it was last dealt
    used: set[samples.Sample] = field(default_factory=set)

    def next(self, *kind: object) -> int:
        self.counts[kind] += 1
        return self.counts[kind] - 1


class Guide:
    def __init__(self, pairing: Pairing, plan: Plan) -> None:
        self._pairing, self._plan, self._leader = pairing, plan, pairing.leader
        self._store, self._loaders = pairing.follower.store, Loaders(pairing.leader)
        self._ranks: dict[int, _Progress] = defaultdict(_Progress)
        self._epochs: dict[int, list[Epoch]] = defaultdict(list)
        self._ratios: dict[object, Fraction] = {}
        self._pool: tuple[object, samples.Pool] | None = None
        self.forced: set[str] = set()  # "samples", "length" and "draws", once one has differed
        self.has_own_divisor = False  # the script may divide a loss by a count of the labels that it had
        self.growth = Fraction(1)  # of the follower's batch
        self.unmatched: dict[int, set[str]] = defaultdict(set)  # by step, draws that were not followed

    def __call__(self, log: ProcessLog, event: Event) -> Answer:
        """It hears of every event, and answers those that are questions."""
        rank, steps = log.hello.rank, self._leader.steps
        if isinstance(event, Epoch):
            self._epochs[rank].append(event)
        if not event.is_question or event.step > len(steps):
            return Answer()
        self._pairing.follower.world, step = log.hello.world, steps[event.step - 1]
        answer = Answer()
        if isinstance(event, Weights | Update):
            answer = self._tensors(rank, step, event)
        elif isinstance(event, Sampled | Batch):
            answer = self._batch(rank, event)
        elif isinstance(event, Length):
            answer = Answer(value=self._loaders.length_for(event, self._plan))
            self.forced |= {"length"} if answer.value else set()
        elif isinstance(event, Calling):
            answer = self._call(rank, step, event)
        elif isinstance(event, Labels):
            answer = self._labels(rank, step, event)
        elif isinstance(event, Draw):
            drawn = (
                self._data_draw(rank, step, event)
                if event.call is None
                else self._model_draw(rank, step, event)
            )
            answer = Answer(
                {}
                if drawn is None
                else self._changed(
                    {"": drawn}, {"": event.seen.digest}, "samples" if event.call is None else "draws"
                )
            )
        self._store.flush()
        return answer

    def _changed(
        self, tensors: dict[str, torch.Tensor], digests: dict[str, str], what: str
    ) -> dict[str, str]:
        new = {path: digest_of(tensor) for path, tensor in tensors.items() if path in digests}
        files = {
            path: self._store.put(tensors[path], digest)
            for path, digest in new.items()
            if digest != digests[path]
        }
        self.forced |= {what} if files else set()
        return files

    def _tensors(self, rank: int, step: Step, event: Weights | Update) -> Answer:
        is_start, files = isinstance(event, Weights), dict[str, str]()
        matcher = self._pairing.matcher(
            step.number, rank, {held.piece.key: held for held in event.held} if is_start else None
        )
        for held in event.held:
            source = matcher.sources.get(key := held.piece.key)
            is_first_look = is_start and not self._ranks[rank].next("look", key)
            for what in ("weight", "gradient", *(f"state {name}" for name in held.state)) if source else ():
                aspect = Aspect("start" if is_start else "before", what)
                if is_first_look and source and source.helds(step, _EARLY):
                    aspect = _EARLY
                if source is None or (seen := aspect.seen(held)) is None or seen.is_term:
                    continue
                for version in source.versions(step, aspect, held.piece)[:1]:
                    if version.seen and version.seen.file:
                        file, count = version.seen.file, math.prod(version.seen.shape)
                    else:
                        tensor = version.load()
                        file, count = self._store.put(tensor, digest_of(tensor)), tensor.numel()
                    is_needed = file.partition("/")[2] != seen.digest and count == math.prod(seen.shape)
                    files |= {label(key, what): file} if is_needed else {}
        return Answer(files)

    def _ratio(self, stream: object, own_rows: int, round_rows: list[int]) -> Fraction:
        """That of a stream's first batch holds for all, since a last one may be short."""
        if stream not in self._ratios:
            self._ratios[stream] = self._plan.per_round(own_rows, round_rows)
            if own_rows:
                self.growth = (sum(round_rows) / self._ratios[stream] / own_rows).limit_denominator(64)
        return self._ratios[stream]

    def _batch(self, rank: int, event: Sampled | Batch) -> Answer:
        epochs = self._epochs[rank]
        at = next(at for at, epoch in enumerate(epochs) if epoch.number == event.epoch)
        current: Pass | None = self._loaders.counterpart(epochs[at], epochs[:at])
        number = self._ranks[rank].next(type(event), event.epoch)
        if current is None or (
            isinstance(event, Sampled)
            and (current.epoch.size != epochs[at].size or not current.round(0)[0].indices)
        ):
            return Answer()
        own_rows = len(event.indices or ()) if isinstance(event, Sampled) else rows_in(event)
        ratio = self._ratio(current.epoch.size, own_rows, [rows_in(batch) for batch in current.round(0)])
        rounds, part, parts = self._plan.share(number, rank, ratio)
        batches = [batch for one in rounds for batch in current.round(one) if rows_in(batch)]
        if not batches:
            return Answer(value=END if current.has_ended else None)
        if isinstance(event, Sampled):
            indices = (
                torch.tensor([index for batch in batches for index in batch.indices or ()])
                .tensor_split(parts)[part]
                .tolist()
            )
            self.forced |= {"samples"} if indices != event.indices else set()
            return Answer(value=indices or END)
        items = [
            loaded({value.path: value.seen for value in batch.tensors}, self._store) for batch in batches
        ]
        digests = {value.path: value.seen.digest for value in event.tensors if value.seen}
        return Answer(self._changed(joined_part(items, part, parts), digests, "samples"))

    def _dealt(
        self,
        rank: int,
        stream: tuple[object, ...],
        by_rank: list[list[dict[str, torch.Tensor]]],
        own_rows: int,
        dim: int = 0,
    ) -> dict[str, torch.Tensor]:
        """The follower's next part of what the leader's ranks had in this step, in this stream."""
        count = max(map(len, by_rank))
        rows = [max(own.shape[dim] for own in items[0].values() if own.ndim > dim) for items in by_rank]
        ratio, number = self._ratio(stream[1:], own_rows, rows), self._ranks[rank].next(*stream)
        self._ranks[rank].ratio = ratio
        if self._plan.by_rank and (ratio * count).denominator == 1:
            total = int(ratio * count)
            part = self._plan.positions.get(rank, 0) * (total // self._plan.parts) + number
            return (
                joined_part([item for items in by_rank for item in items], part, total, dim)
                if part < total
                else {}
            )
        rounds, part, parts = self._plan.share(number, rank, ratio)
        items = [items[one] for one in rounds for items in by_rank if one < len(items)]
        return joined_part(items, part, parts, dim) if items else {}

    def _data_draw(self, rank: int, step: Step, event: Draw) -> torch.Tensor | None:
        """Its rows are along the dimension that is as long as the leader's batch."""
        ranks = samples.data_ranks(step)
        by_rank = [
            [
                draw.seen
                for draw in step.ranks[own].draws
                if draw.call is None and draw.site == event.site and draw.label == event.label
            ]
            for own in ranks
        ]
        if not by_rank or not all(by_rank) or len((first := by_rank[0][0]).shape) != len(event.seen.shape):
            return None
        if (
            len({draws[0].digest for draws in by_rank}) == 1
            and first.shape == event.seen.shape
            and (len(ranks) > 1 or self._plan.scale == 1)
        ):
            number = self._ranks[rank].next(step.number, event.site, event.label)
            return self._store.get(by_rank[0][number].file or "") if number < len(by_rank[0]) else None
        calls = samples.calls_with_data(step, step.ranks[ranks[0]])
        rows = [
            seen.shape[0]
            for call in calls
            if (layer := samples.layer_with_data(call))
            for seen in samples.batched(layer).values()
        ]
        dims = [dim for dim, size in enumerate(first.shape) if size != event.seen.shape[dim]]
        dims = dims or [
            dim for dim, size in enumerate(first.shape) if size in (*rows[:1], sum(rows[:1]) * len(calls))
        ]
        if not dims:
            return None
        items = [[{"": self._store.get(seen.file or "")} for seen in draws] for draws in by_rank]
        return self._dealt(
            rank, (step.number, event.site, event.label), items, event.seen.shape[dims[0]], dims[0]
        ).get("")

    def _call(self, rank: int, step: Step, event: Calling) -> Answer:
        progress, layer, files = self._ranks[rank], event.layer, dict[str, str]()
        own, forced = samples.samples_in(layer, rank, event.number, self._store), dict[str, torch.Tensor]()
        if (
            ARGUMENTS in self._plan.sources
            and own
            and (event.has_grad or not step.has_stepped or self._is_frozen(step, event))
        ):
            forced = self._arguments(rank, step, event, len(own))
            files = self._changed(
                forced, {value.path: value.seen.digest for value in layer.inputs if value.seen}, "samples"
            )
        if rows := {path: forced[path] for path in samples.batched(layer) if path in forced}:
            count = len(next(iter(rows.values())))
            own = [
                samples.Sample(rank, event.number, row, count, {path: one[row] for path, one in rows.items()})
                for row in range(count)
            ]
        progress.rows, progress.draws = None, Counter()
        if any(draw.call is not None for theirs in step.ranks.values() for draw in theirs.draws):
            progress.rows = self._located(rank, step, layer.name, own)
        return Answer(files)

    def _labels(self, rank: int, step: Step, event: Labels) -> Answer:
        """They are dealt as the arguments of the call before them were."""
        progress, stream = self._ranks[rank], (step.number, event.loss)
        by_rank = [
            [
                {"": self._store.get(own.seen.file or "")}
                for own in step.ranks[theirs].labels
                if own.loss == event.loss and own.is_training
            ]
            for theirs in samples.data_ranks(step)
        ]
        if progress.ratio is None or not event.is_training or not by_rank or not all(by_rank):
            return Answer()
        self._ratios[stream[1:]] = progress.ratio
        files = self._changed(self._dealt(rank, stream, by_rank, 0), {"": event.seen.digest}, "labels")
        self.has_own_divisor |= bool(files) and not event.is_mean
        return Answer(files)

    def _is_frozen(self, step: Step, event: Calling) -> bool:
        calls = [call for own in step.ranks.values() for call in samples.calls_with_data(step, own)]
        return any(not call.has_grad and call.layers[-1].kind == event.layer.kind for call in calls)

    def _arguments(self, rank: int, step: Step, event: Calling, own_rows: int) -> dict[str, torch.Tensor]:
        def form(paths: dict[str, Seen]) -> object:
            return [(path, seen.dtype, len(seen.shape), seen.shape[2:]) for path, seen in paths.items()][:1]

        by_rank, wanted = [], form(samples.batched(event.layer))
        for theirs in samples.data_ranks(step):
            calls = [
                call
                for call in samples.calls_with_data(step, step.ranks[theirs], with_skipped=True)
                if call.has_grad == event.has_grad
            ]
            layers = [layer for call in calls if (layer := samples.layer_with_data(call, {event.layer.name}))]
            fitting = [layer for layer in layers if form(samples.batched(layer)) == wanted]
            by_rank.append(
                [loaded({value.path: value.seen for value in layer.inputs}, self._store) for layer in fitting]
            )
        stream = (step.number, event.layer.name, event.has_grad, str(wanted))
        return self._dealt(rank, stream, by_rank, own_rows) if by_rank and all(by_rank) else {}

    def _located(
        self, rank: int, step: Step, name: str, own: list[samples.Sample]
    ) -> list[samples.Sample] | None:
        """A rank of the leader with the same number comes first, since each may draw for its own shard."""
        if self._pool is None or self._pool[0] != (step.number, name):
            theirs = samples.samples_of(step, self._store, {name}, step.ranks)
            self._pool = (step.number, name), samples.Pool(theirs, samples.precision_of(step))
        used, found = self._ranks[rank].used, []
        for sample in own:
            if not (equal := self._pool[1].equal_to(sample)):
                return None
            found.append(min(equal, key=lambda one: (one in used, one.rank != rank)))
            used.add(found[-1])
        return found or None

    def _model_draw(self, rank: int, step: Step, event: Draw) -> torch.Tensor | None:
        """Each row gets what the same sample got. If the leader drew nothing at all, that is a difference."""
        progress, op, shape = self._ranks[rank], event.label.partition("(")[0], event.seen.shape
        number, rows, drawn = progress.draws[op], progress.rows or [], {}
        progress.draws[op] += 1
        for sample in rows:
            draws = [
                draw
                for draw in step.ranks[sample.rank].draws
                if draw.call == sample.call and draw.label.startswith(op)
            ]
            if (sample.rank, sample.call) not in drawn and number < len(draws) and draws[number].seen.file:
                drawn[sample.rank, sample.call] = self._store.get(draws[number].seen.file or "")
        tensors = [drawn.get((sample.rank, sample.call)) for sample in rows]
        if rows and shape and not shape[0] % len(rows):
            each = shape[0] // len(rows)
            if all(
                own is not None and own.shape == (each * sample.rows, *shape[1:])
                for own, sample in zip(tensors, rows, strict=True)
            ):
                return torch.cat(
                    [drawn[sample.rank, sample.call][sample.row * each :][:each] for sample in rows]
                )
        first = next(iter(drawn.values()), None)
        fits = (
            first is not None
            and first.shape == shape
            and all(own is not None and torch.equal(own, first) for own in tensors)
        )
        is_row_for_row = len(drawn) == 1 and [sample.row for sample in rows] == list(range(rows[0].rows))
        has_drawn = step.has_drawn
        if has_drawn and not (fits and is_row_for_row):
            self.unmatched[step.number].add(op)
        return first if fits else None
