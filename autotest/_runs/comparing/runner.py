"""The runs of one comparison: each with a new `{tmp}`, its own output, and a folder for its tensors."""

import functools
import itertools
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from autotest._core.findings import Finding
from autotest._recording.script.events import DRAWS, Orders
from autotest._recording.script.store import Store
from autotest._runs.commands import TMP, Command
from autotest._runs.comparing.guide import Guide
from autotest._runs.comparing.overlaps import Overlap, overlap
from autotest._runs.comparing.pairing import Pairing
from autotest._runs.comparing.resuming import steps_before
from autotest._runs.comparing.scales import CannotLineUp
from autotest._runs.comparing.streams import Plan
from autotest._runs.launching.logs import Logs
from autotest._runs.launching.run import Run
from autotest._runs.recordings import Recorded
from autotest._runs.room import Room
from autotest._runs.session import DEFAULT_STEPS, Session
from autotest._runs.steps import Step
from autotest._runs.watching.watcher import Watcher

USE_TMP = "If the script resumes from what an earlier run has written, give it {tmp} as its folder"


class ReferenceFailed(CannotLineUp):
    """It does not even run by itself."""


@dataclass(frozen=True)
class Script:
    """A command, and the one that goes on from it as a resumed job does."""

    command: Command
    then: Command | None = None
    stop_after: int | None = None


@dataclass
class Followed:
    """One try at following the leader."""

    pairing: Pairing
    plan: Plan
    guide: Guide
    overlaps: dict[int, Overlap] = field(default_factory=dict)
    parted_at: int | None = None  # the first step with other samples
    failure: Finding | None = None
    blind_spot: str = ""
    is_refused: bool = False
    has_more_steps: bool = False  # than the leader

    @property
    def steps(self) -> list[Step]:
        return self.pairing.follower.steps


class Runner:
    """`folder` has the tensors, and goes when the comparison ends."""

    def __init__(self, session: Session, folder: Path) -> None:
        self.session, self.folder = session, folder.resolve()
        self.without_dropout = False
        self._counts: dict[str, Iterator[int]] = {}

    def _label(self, role: str) -> str:
        number = next(self._counts.setdefault(role, itertools.count(1)))
        return role if number == 1 else f"{role}-{number}"

    @contextmanager
    def _run(
        self,
        command: Command,
        label: str,
        orders: Orders,
        tmp: str,
        is_shown: bool,
        guide: Guide | None = None,
    ) -> Iterator[Run]:
        session = replace(self.session, shows_output=is_shown and self.session.shows_output)
        orders = replace(orders, without_dropout=self.without_dropout)
        with Run(command.filled(TMP, tmp), session.out / "runs" / label, orders, session, guide) as run:
            yield run

    def _store(self, label: str, *others: Store) -> Store:
        (folder := self.folder / label).mkdir(parents=True)
        return Store([folder, *(path for store in others for path in store.folders)])

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def lead(self, script: Script, role: str, steps: int, watcher: Watcher | None) -> Recorded:
        """Record a run as it is.

        With a watcher it is the run under test, and ends at its first new finding.
        """
        label = self._label(role)
        recorded = Recorded(str(script.command), 1, self._store(label))
        say = self.session.say if label == "run" else lambda _: None
        room = Room(recorded.store.folders[0], steps, 2, say, is_asked=self.session.steps is not None)
        orders = Orders(
            last_step=script.stop_after or steps,
            recorded_steps=steps,
            stores=tuple(map(str, recorded.store.folders)),
        )
        with tempfile.TemporaryDirectory(prefix="autotest-", ignore_cleanup_errors=True) as tmp:
            with self._run(script.command, label, orders, tmp, is_shown=label == "run") as run:
                has_ended = self._record(run, recorded, steps, watcher, room.look)
            if script.then and has_ended:
                if run.is_halted and not script.stop_after:
                    raise CannotLineUp(
                        f"the first command takes more than {steps} steps, so --then never began; "
                        "give --stop-after, or more --steps"
                    )
                orders = replace(orders, last_step=steps)
                with self._run(script.then, self._label("then"), orders, tmp, is_shown=label == "run") as run:
                    self._record(run, recorded, steps, watcher, lambda _: None, is_resumed=True)
        return recorded

    def _record(
        self,
        run: Run,
        recorded: Recorded,
        steps: int,
        watcher: Watcher | None,
        on_poll: Callable[[Logs], None],
        is_resumed: bool = False,
    ) -> bool:
        """Whether it went on to its end, or to its last step, with no finding."""
        offset, is_cut_short = None if is_resumed else 0, False
        for attempt, step in run.steps(_unless_blind(on_poll)):
            if len(run.logs.attempts) > 1:
                raise CannotLineUp(
                    "the command trains in several launches one after another; compare takes one, "
                    "or two with --then"
                )
            if offset is None:
                if not (step.has_stepped and recorded.trains):
                    break
                offset = steps_before(recorded.steps, step, recorded.store)
                recorded.steps, recorded.resumes_at = recorded.steps[:offset], offset + 1
            step.number += offset
            if step.number <= steps:
                recorded.add(step)
            if watcher and step.number <= steps:
                watcher.take(run, attempt, step)
            if is_cut_short := step.has_stepped and (
                step.number > steps or bool(watcher and watcher.has_new)
            ):
                break
        recorded.world = max(recorded.world, run.world)
        recorded.is_whole = not (is_cut_short or run.is_halted or run.failure)
        if watcher:
            watcher.finish(run, is_cut_short, offset or 0)
        elif run.failure:
            raise ReferenceFailed(f"the reference failed: {run.failure.message}")
        if not run.failure and not (watcher and watcher.has_new):
            if blind_spot := (watcher and watcher.fault) or run.blind_spot(needs_steps=recorded.trains):
                raise (CannotLineUp if watcher else ReferenceFailed)(blind_spot)
            if offset is None:
                raise CannotLineUp("the --then command took no step, so nothing of the resume was compared")
        return not (run.failure or (watcher and watcher.has_new))

    def follow(
        self,
        command: Command,
        role: str,
        leader: Recorded,
        plan: Plan,
        watcher: Watcher | None = None,
        **orders: object,
    ) -> Followed:
        """It ends at the first step with other samples, or with dropout that cannot be matched."""
        label, count = self._label(role), len(leader.steps)
        pairing = Pairing(leader, Recorded(str(command), 1, self._store(label, leader.store)))
        followed = Followed(pairing, plan, Guide(pairing, plan))
        has_ended_early = role == "reference" and count < (self.session.steps or DEFAULT_STEPS)
        looks_further = leader.is_whole and (leader.resumes_at is not None or has_ended_early)
        stores = tuple(map(str, pairing.follower.store.folders))
        own = Orders(
            last_step=count + looks_further if leader.trains else None,
            recorded_steps=count,
            stores=stores,
            follows=True,
            asks_for=plan.sources,
        )
        own = replace(own, **orders)  # type: ignore[arg-type]
        with (
            tempfile.TemporaryDirectory(prefix="autotest-", ignore_cleanup_errors=True) as tmp,
            self._run(command, label, own, tmp, label == "run", followed.guide) as run,
        ):
            for attempt, step in run.steps(_unless_blind(functools.partial(_refuse_own_ranks, command))):
                if step.number > count:
                    followed.has_more_steps |= step.has_stepped
                    continue
                if step.has_stepped and not leader.trains:
                    raise CannotLineUp("only one of the two runs takes a step of an optimizer")
                if leader.trains and not step.has_stepped:
                    continue
                step.keep_calls(leader.last_call)
                pairing.follower.add(step)
                if step.number == 1 and role == "reference" and _has_resumed(step, leader):
                    raise CannotLineUp(
                        f"the reference starts from weights that the run under test has trained. {USE_TMP}"
                    )
                if watcher:
                    watcher.take(run, attempt, step)
                if not own.perturbation and not self._is_alike(followed, step):
                    break
            pairing.follower.world = run.world
            is_cut_short = followed.parted_at is not None or bool(followed.guide.draws.unmatched)
            if watcher:
                watcher.finish(run, is_cut_short)
            followed.failure, followed.is_refused = run.failure, run.is_refused
            is_whole = not (run.failure or is_cut_short)
            followed.blind_spot = (watcher and watcher.fault) or (
                run.blind_spot(leader.trains) if is_whole else ""
            )
        return followed

    def _is_alike(self, followed: Followed, step: Step) -> bool:
        pairing = followed.pairing
        found = followed.overlaps[step.number] = overlap(
            pairing.leader.steps[step.number - 1], step, pairing.follower.store
        )
        if not found.is_same:
            followed.parted_at = step.number
        unmatched = followed.guide.draws.unmatched.get(step.number, ())
        has_other_masks = DRAWS in followed.plan.sources and "bernoulli_" in unmatched
        return found.is_same and not (has_other_masks and not self.without_dropout)


def _has_resumed(first: Step, leader: Recorded) -> bool:
    """Whether a follower begins with the state that the leader has trained, as from its checkpoint."""

    def digests(steps: list[Step], phase: str) -> set[str]:
        helds = (
            held for step in steps for own in step.ranks.values() for held in getattr(own, phase).values()
        )
        return {held.weight.digest for held in helds if held.weight and held.weight.variety == 2}

    def counter(step: Step) -> float:
        return max(
            (held.counter or 0 for own in step.ranks.values() for held in own.before.values()), default=0
        )

    trained = digests(leader.steps, "after") - digests(leader.steps[:1], "start")
    return bool(trained & digests([first], "start")) or counter(first) > counter(leader.steps[0]) + 1


def _unless_blind(look: Callable[[Logs], None]) -> Callable[[Logs], None]:
    """A run that can no longer be recorded is of no use to a comparison."""

    def on_poll(logs: Logs) -> None:
        if logs.problem:
            raise CannotLineUp(logs.problem)
        look(logs)

    return on_poll


def _refuse_own_ranks(command: Command, logs: Logs) -> None:
    if command.ranks == 1 and (world := max((log.hello.world for log in logs.processes), default=1)) > 1:
        raise ReferenceFailed(
            f"the command starts {world} ranks by itself, so it cannot be its own reference on one "
            "rank. Give --reference with a command that uses one"
        )
