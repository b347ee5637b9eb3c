"""Answer the questions of a following run, from the leader's recording."""

import math
from collections.abc import Iterator, Mapping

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
    Held,
    Labels,
    Length,
    Sampled,
    Seen,
    Update,
    Value,
    Weights,
)
from autotest._recording.script.loaders import END
from autotest._recording.script.weights import label
from autotest._runs.comparing.arguments import Arguments
from autotest._runs.comparing.dealing import Dealer
from autotest._runs.comparing.drawing import ModelDraws
from autotest._runs.comparing.pairing import Pairing
from autotest._runs.comparing.shares import Shares
from autotest._runs.comparing.streams import Plan
from autotest._runs.comparing.terms import versions_for
from autotest._runs.comparing.wholes import Aspect, Source
from autotest._runs.launching.logs import ProcessLog
from autotest._runs.steps import Step

_EARLY = Aspect("early", "weight")


def _by_path(values: list[Value]) -> dict[str, Seen]:
    return {value.path: value.seen for value in values if value.seen}


class Guide:
    def __init__(self, pairing: Pairing, plan: Plan) -> None:
        self._pairing, self._plan, self._store = pairing, plan, pairing.follower.store
        self._looked_at: set[tuple[int, str]] = set()  # by rank and key
        self.shares, self.draws = Shares(plan), ModelDraws(self._store)
        self.dealer = Dealer(pairing.leader, self.shares, self._store)
        self._arguments = Arguments(self.shares, self._store)
        self.forced: set[str] = set()  # "samples", "labels", "length" and "draws", once one has differed
        self.has_own_divisor = False  # the script may divide a loss by a count of the labels that it had

    def __call__(self, log: ProcessLog, event: Event) -> Answer:
        """It hears of every event, and answers those that are questions."""
        rank, steps = log.hello.rank, self._pairing.leader.steps
        if isinstance(event, Epoch):
            self.dealer.begin(rank, event)
        if not event.is_question or event.step > len(steps):
            return Answer()
        self._pairing.follower.world = log.hello.world
        answer = self._answer(rank, steps[event.step - 1], event)
        self._store.flush()
        return answer

    def _answer(self, rank: int, step: Step, event: Event) -> Answer:
        dealer = self.dealer
        match event:
            case Weights() | Update():
                return Answer(dict(self._tensors(rank, step, event)))
            case Sampled():
                indices = dealer.indices(rank, event)
                if indices not in (None, END, event.indices):
                    self.forced.add("samples")
                return Answer(value=indices)
            case Batch():
                if (batch := dealer.batch(rank, event)) is None:
                    return Answer(value=END)
                return self._replacing(_by_path(event.tensors), batch, "samples")
            case Length():
                if length := dealer.length(event):
                    self.forced.add("length")
                return Answer(value=length)
            case Calling():
                is_forced = ARGUMENTS in self._plan.sources
                arguments = self._arguments.of_call(rank, step, event) if is_forced else {}
                self.draws.begin_call(rank, step, event, arguments)
                return self._replacing(_by_path(event.layer.inputs), arguments, "samples")
            case Labels():
                labels = self._arguments.labels(rank, step, event)
                answer = self._replacing({"": event.seen}, {"": labels}, "labels")
                self.has_own_divisor |= bool(answer.files) and not event.is_mean
                return answer
            case Draw(call=None):
                return self._replacing({"": event.seen}, {"": dealer.drawn(rank, step, event)}, "samples")
            case Draw():
                return self._replacing({"": event.seen}, {"": self.draws.drawn(rank, step, event)}, "draws")
        return Answer()

    def _replacing(
        self, own: Mapping[str, Seen], tensors: Mapping[str, torch.Tensor | None], what: str
    ) -> Answer:
        """Those of the leader's `tensors` that differ from the follower's `own`."""
        files = {}
        for path, tensor in tensors.items():
            if tensor is not None and path in own and (digest := digest_of(tensor)) != own[path].digest:
                files[path] = self._store.put(tensor, digest)
                self.forced.add(what)
        return Answer(files)

    def _tensors(self, rank: int, step: Step, event: Weights | Update) -> Iterator[tuple[str, str]]:
        """The label and the file of each weight, gradient and state that the follower must take over."""
        is_start = isinstance(event, Weights)
        helds = {held.piece.key: held for held in event.held}
        matcher = self._pairing.matcher(step.number, rank, helds if is_start else None)
        for key, held in helds.items():
            if (source := matcher.sources.get(key)) is None:
                continue
            whats = ("weight", "gradient", *(f"state {name}" for name in held.state))
            aspects = [Aspect("start" if is_start else "before", what) for what in whats]
            if is_start and (rank, key) not in self._looked_at:
                self._looked_at.add((rank, key))
                aspects = [_EARLY] if source.helds(step, _EARLY) else aspects
            elif is_start and step.number == 1 and any(own.trials for own in step.ranks.values()):
                continue  # the script has moved it for its second pass
            for aspect in aspects:
                if file := self._file_for(rank, step, source, held, aspect):
                    yield label(key, aspect.what), file

    def _file_for(self, rank: int, step: Step, source: Source, held: Held, aspect: Aspect) -> str | None:
        """None if the follower has the leader's numbers already, or cannot take them."""
        seen = aspect.seen(held)
        if seen is None or seen.is_term:
            return None
        if not (versions := versions_for(held, rank, source, step, aspect, self._store)):
            return None
        if (theirs := versions[0].seen) and theirs.file:
            file, count = theirs.file, math.prod(theirs.shape)
        else:
            tensor = versions[0].load()
            file, count = self._store.put(tensor, digest_of(tensor)), tensor.numel()
        return file if file.partition("/")[2] != seen.digest and count == math.prod(seen.shape) else None
