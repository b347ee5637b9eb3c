"""`autotest compare`: run the script as often as it takes, and say whether two runs train the same model."""

import itertools
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from autotest._recording.script.calls import MOST_INFERENCE_CALLS
from autotest._recording.script.events import ARGUMENTS, BATCHES, DRAWS
from autotest._runs import recordings
from autotest._runs.commands import Command
from autotest._runs.comparing import judging
from autotest._runs.comparing.differences import Differences
from autotest._runs.comparing.lining_up import LinedUp, Liner, draws_of
from autotest._runs.comparing.measures import EPSILON, Noise, Row, Thresholds, is_half
from autotest._runs.comparing.pairing import Pairing
from autotest._runs.comparing.runner import Followed, ReferenceFailed, Runner, Script
from autotest._runs.comparing.scales import CannotLineUp, Circumstances, DrawsDiffer, Scales
from autotest._runs.comparing.streams import Plan
from autotest._runs.recordings import Recorded
from autotest._runs.room import NoRoom
from autotest._runs.session import DEFAULT_STEPS, Session
from autotest._runs.sightings import Sighting, Stage, sighting
from autotest._runs.verdict import Verdict
from autotest._runs.watching.watcher import Watcher

_STORED_CAP = (
    32  # floors that the live run's own noise may excuse against a recording, which cannot run again
)
_MOST_ROWS = 20_000  # in the report


@dataclass
class KeptReference:
    """One reference's recording and noise, for several comparisons that then follow it."""

    folder: Path
    recorded: Recorded | None = None
    noise: dict[tuple[int, bool], Recorded] = field(default_factory=dict)
    failure: str = ""

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.recorded, self.noise = None, {}


class Comparison:
    """It fills `verdict` in, which has what was found even if this is interrupted."""

    def __init__(
        self, verdict: Verdict, test: Script, reference: Command | Recorded, session: Session
    ) -> None:
        self._verdict, self._test, self._reference, self._session = verdict, test, reference, session
        self._steps = session.steps or max(DEFAULT_STEPS, (test.stop_after or 0) + 3 if test.then else 0)
        self._runner = Runner(session, session.out / ".tensors")
        self._kept: KeptReference | None = None
        verdict.reference = reference.command if isinstance(reference, Recorded) else str(reference)

    def run(self, kept: KeptReference | None = None) -> None:
        verdict = self._verdict
        with self._own_folder():
            try:
                if not (kept and self._against_kept(kept)):
                    self._with_or_without_dropout()
            except (CannotLineUp, NoRoom) as obstacle:
                verdict.obstacle, verdict.has_reference_failed = (
                    str(obstacle),
                    isinstance(obstacle, ReferenceFailed),
                )

    @contextmanager
    def _own_folder(self) -> Iterator[None]:
        shutil.rmtree(self._runner.folder, ignore_errors=True)  # of a command that was killed
        try:
            yield
        finally:
            shutil.rmtree(self._runner.folder, ignore_errors=True)

    def _with_or_without_dropout(self) -> None:
        try:
            self._compare()
        except DrawsDiffer as error:
            if isinstance(self._reference, Recorded):
                raise
            self._session.say(f"{error}; both runs go again with dropout off")
            shutil.rmtree(self._runner.folder, ignore_errors=True)
            self._runner.without_dropout = True
            self._compare()

    def _watcher(self) -> Watcher:
        return Watcher(self._verdict, self._session)

    def _compare(self) -> None:
        verdict, reference, watcher = self._verdict, self._reference, self._watcher()
        verdict.forced = (
            ["dropout was off in both runs, since its masks could not be matched"]
            if self._runner.without_dropout
            else []
        )
        if isinstance(reference, Recorded):
            leader, command, role = (
                replace(reference, steps=reference.steps[: self._steps]),
                self._test.command,
                "run",
            )
        else:
            leader, command, role = (
                self._runner.lead(self._test, "run", self._steps, watcher),
                reference,
                "reference",
            )
            leader.steps = leader.steps[: self._steps_to_compare(leader)]
            if not leader.steps:
                return
            if leader.resumes_at == 1:
                raise CannotLineUp(
                    "the --then command began again from the start, so nothing of a resume was "
                    "compared. It may have found no checkpoint"
                )
        test_leads, tries = role == "reference", list[Followed]()

        def follow(plan: Plan) -> Followed:
            if not test_leads and tries and verdict.new:  # what the run shows by itself stands
                return replace(tries[-1], parted_at=None)
            self._session.say(
                f"running the {'reference' if test_leads else 'script'}{' again' if tries else ''}"
            )
            tries.append(
                self._runner.follow(command, role, leader, plan, None if test_leads else self._watcher())
            )
            return tries[-1]

        liner = Liner(leader, follow, command.ranks, test_leads, is_stored=not test_leads)
        lined_up = liner.line_up()
        for other in tries:
            if other.pairing is not lined_up.followed.pairing:
                self._runner.discard(other.pairing.follower)
        if leader.resumes_at and "samples" in lined_up.followed.guide.forced and not lined_up.finding:
            lined_up.finding = self._lost_place(leader, command)
        self._judge(lined_up, command, test_leads, liner.must_draw_alike)

    def _steps_to_compare(self, leader: Recorded) -> int:
        """A comparison may find something earlier than the run has shown by itself, or say more about it."""
        first = next((found for found in self._verdict.sightings if not found.finding.known), None)
        if first is None or (first.stage == Stage.FAILURE and leader.trains and first.finding.kind != "hang"):
            return len(leader.steps)
        leader.is_whole = False
        if first.call:
            leader.last_call = first.call - 1
            leader.steps[0].keep_calls(leader.last_call)
        return 0 if first.stage == Stage.FAILURE else first.step - (first.stage <= Stage.OUTPUT)

    def _lost_place(self, leader: Recorded, reference: Command) -> Sighting | None:
        """Forcing the samples would hide a resume that has the wrong ones.

        A straight run on the same ranks shows them.
        """
        ranks = self._test.command.ranks
        if reference.ranks is None or ranks is None or reference.ranks == ranks:
            self._verdict.leave_undecided(
                [
                    "the runs had other samples from the start, so it is not known whether the "
                    "resume kept its place in the data"
                ]
            )
            return None
        self._session.say(f"running the reference on {ranks} ranks, for the samples that a straight run has")

        def follow(plan: Plan) -> Followed:
            return self._runner.follow(replace(reference, ranks=ranks), "straight", leader, plan)

        return Liner(leader, follow, ranks, True, False).lost_place()

    def _against_kept(self, kept: KeptReference) -> bool:
        """False if the run under test does not see the reference's samples and draws by itself."""
        assert isinstance(self._reference, Command)
        if kept.failure:
            raise ReferenceFailed(kept.failure)
        if kept.recorded is None:
            kept.discard()
            try:
                kept.recorded = Runner(self._session, kept.folder).lead(
                    Script(self._reference), "reference", self._steps, None
                )
            except ReferenceFailed as error:
                kept.failure = str(error)
                raise
        leader = kept.recorded
        if not leader.steps or any(own.has_drawn for step in leader.steps for own in step.ranks.values()):
            return False
        followed = self._runner.follow(self._test.command, "run", leader, Plan(), self._watcher())
        if not self._verdict.new and (
            followed.parted_at or any(draws_of(step) != [[]] * len(step.ranks) for step in followed.steps)
        ):
            return False
        self._kept = kept
        self._judge(LinedUp(followed), self._reference, test_leads=False, must_draw_alike=False)
        return True

    def _judge(self, lined_up: LinedUp, command: Command, test_leads: bool, must_draw_alike: bool) -> None:
        verdict, followed = self._verdict, lined_up.followed
        pairing, guide = followed.pairing, followed.guide
        leader, follower = pairing.leader, pairing.follower
        verdict.reference_ranks = follower.world if test_leads else leader.world
        if followed.failure and test_leads:
            raise ReferenceFailed(f"the reference failed: {followed.failure.message}")
        if followed.blind_spot:
            raise (
                ReferenceFailed(f"in the reference, {followed.blind_spot}")
                if test_leads
                else CannotLineUp(followed.blind_spot)
            )
        if any("bernoulli_" in ops for ops in guide.unmatched.values()) and not self._runner.without_dropout:
            raise DrawsDiffer("the masks of dropout could not be matched")
        is_prefix = followed.parted_at is not None and leader.trains
        count = min(len(leader.steps), len(follower.steps) - is_prefix)
        verdict.forced += _forced(followed, test_leads)
        differences = Differences(pairing, test_leads)
        differences.overlaps = followed.overlaps
        circumstances = Circumstances(_unmatched_draws(followed, must_draw_alike), must_draw_alike)
        circumstances.forces_arguments, circumstances.growth = (
            ARGUMENTS in followed.plan.sources,
            float(guide.growth),
        )
        circumstances.has_own_divisor = guide.has_own_divisor
        circumstances.has_fixed_divisor = lambda: self._has_fixed_divisor(command, followed)
        scales = Scales(differences, self._thresholds(followed, command, differences, count), circumstances)
        try:
            self._enter(judging.sightings(scales, count), lined_up.finding)
        finally:
            verdict.tensors = _table(list(scales.table()))
            verdict.steps = max((step for step, _ in scales.shown), default=0)
            verdict.leave_undecided(scales.notes)
        if lined_up.obstacle:
            raise CannotLineUp(lined_up.obstacle)
        if not verdict.new and followed.parted_at is None:
            self._check_lengths(followed, scales, test_leads)

    def _enter(self, sightings: Iterator[Sighting], last: Sighting | None) -> None:
        """What the run has shown by itself is kept, unless a comparison explains it."""
        verdict = self._verdict
        own = [
            found for found in verdict.sightings if not found.finding.known and found.stage != Stage.FAILURE
        ]
        for found in itertools.chain(sightings, filter(None, [last])):
            if own and (found > own[0] or (found == own[0] and found.stage != Stage.GRADIENT)):
                return
            if found.finding.op in (
                other.finding.op for other in verdict.sightings if other.finding.known and other == found
            ):
                continue  # the run has shown this known one by itself
            for other in own if not verdict.is_known(found.finding) else ():
                if other.step == found.step or other.finding.kind == "replica":
                    verdict.withdraw(other)
            if verdict.add(found):
                self._session.on_finding(found.finding)
            if not found.finding.known:
                return

    def _check_lengths(self, followed: Followed, scales: Scales, test_leads: bool) -> None:
        leader, verdict, count = followed.pairing.leader, self._verdict, len(followed.steps)
        is_unforced = "samples" not in followed.guide.forced
        if (
            leader.resumes_at
            and is_unforced
            and (followed.has_more_steps or leader.resumes_at <= count < len(leader.steps))
        ):
            how = (
                "ends, and the straight run goes on"
                if followed.has_more_steps
                else "goes on, and the straight run has ended"
            )
            head = f"after step {count} the resumed run {how}\nthe resume has lost its count of steps"
            self._enter(
                iter([sighting(count + 1, Stage.DATA, "data", None, leader.steps[-1].ranks, head)]), None
            )
        elif count < len(leader.steps) and (test_leads or self._kept):
            whose = "the reference" if test_leads else "the run under test"
            raise CannotLineUp(
                f"{whose} ended after {count} step(s), and the other run took {len(leader.steps)}. "
                f"They agree so far; --steps {count} compares only those"
            )
        elif count < len(leader.steps):
            verdict.leave_undecided(
                [f"the run ended after {count} of the recording's {len(leader.steps)} steps"]
            )
        if len(scales.blank_steps) == count or not count:
            raise CannotLineUp("no gradient was compared: both runs have none, or only zeros")
        if not leader.trains:
            calls = max(len(own.calls) for own in leader.steps[0].ranks.values())
            notes = (
                [f"only the first {MOST_INFERENCE_CALLS} of {calls} calls were compared"]
                if calls > MOST_INFERENCE_CALLS
                else []
            )
            if any(own.backwards for own in leader.steps[0].ranks.values()):
                notes.append(
                    "the script calls no optimizer, so its gradients show only in the outputs of later calls"
                )
            verdict.leave_undecided(notes)

    def _has_fixed_divisor(self, command: Command, followed: Followed) -> bool:
        """Whether the follower's loss has grown with its batch, against a step on its own samples."""
        leader = followed.pairing.leader
        natural = self._runner.follow(
            command, "reference", replace(leader, steps=leader.steps[:1], resumes_at=None), Plan()
        )
        own, forced = (
            (
                abs(sum(loss for own in step.ranks.values() for loss in own.losses))
                for step in (*natural.steps[:1], followed.steps[0])
            )
            if natural.steps
            else (0, 0)
        )
        growth = float(followed.guide.growth)
        return not own or abs(forced / own - growth) < abs(forced / own - 1) * growth**0.5

    def _thresholds(
        self, followed: Followed, command: Command, differences: Differences, count: int
    ) -> Thresholds:
        kept, pairing = self._kept, followed.pairing
        base = pairing.leader if kept else pairing.follower
        precision = differences.sides(1).precision if count else "float32"

        def perturbed(number: int, with_updates: bool) -> Noise:
            run = kept.noise.get((number, with_updates)) if kept else None
            if run is None:
                self._session.say(
                    "running it again with each weight moved by one rounding, to learn its noise"
                )
                runner = (
                    Runner(self._session, kept.folder / f"noise-{number}-{with_updates}")
                    if kept
                    else self._runner
                )
                size = EPSILON[precision] * (0.5 if is_half(precision) else 2)
                leader = replace(
                    pairing.leader, steps=pairing.leader.steps[: None if kept else count], is_whole=False
                )
                again = runner.follow(
                    command,
                    "noise",
                    leader,
                    followed.plan,
                    perturbation=size,
                    seed=number,
                    keeps_updates=with_updates,
                )
                if again.failure or again.blind_spot or not again.steps:
                    why = again.failure.message if again.failure else again.blind_spot
                    raise CannotLineUp(
                        "the noise of the reference is not known, since it failed when it ran "
                        f"again; give {{tmp}} for what it writes\n{why}"
                    )
                run = again.pairing.follower
                if kept:
                    kept.noise[number, with_updates] = run
            run.store.folders += [folder for folder in base.store.folders if folder not in run.store.folders]
            noise_pairing = Pairing(replace(base, resumes_at=None), run.store, run.command)
            noise_pairing.follower = run
            noise = Differences(noise_pairing, test_leads=False)
            noise.overlaps = followed.overlaps
            return lambda step, what: (
                noise.rows(step, what) if with_updates or not what.startswith(("optimizer", "update")) else []
            )

        is_stored = isinstance(self._reference, Recorded)
        return Thresholds(
            perturbed,
            range(1, count + 1),
            _STORED_CAP if is_stored else float("inf"),
            by_leader_names=bool(kept),
        )


def _unmatched_draws(followed: Followed, must_draw_alike: bool) -> dict[int, str]:
    found = {}
    for theirs, ours in zip(followed.pairing.leader.steps, followed.steps, strict=False):
        states = [
            [call.random_state for own in step.ranks.values() for call in own.calls if call.random_state]
            for step in (theirs, ours)
        ]
        is_followed = DRAWS in followed.plan.sources
        if not all(any(own.has_drawn for own in step.ranks.values()) for step in (theirs, ours)):
            continue  # a model that draws in one run alone differs, as when it is left in evaluation mode
        if must_draw_alike and draws_of(theirs) != draws_of(ours):
            found[ours.number] = "the model draws other random numbers than the reference's"
        elif is_followed and (followed.guide.unmatched.get(ours.number) or states[0] != states[1]):
            found[ours.number] = (
                "the models draw random numbers that could not be matched, and the runs differ"
            )
    return found


def _forced(followed: Followed, test_leads: bool) -> list[str]:
    who, other = (
        ("the reference", "the run under test") if test_leads else ("the run under test", "the reference")
    )
    pairing, guide, sources = followed.pairing, followed.guide, followed.plan.sources
    lines = (
        []
        if pairing.had_same_weights
        else [f"{who} started from the weights of {other}, since its own were others"]
    )
    if pairing.leader.trains:
        lines.append(
            f"after each comparison, {who} went on from the weights, gradients and optimizer's "
            f"state of {other}"
        )
    if "samples" in guide.forced:
        how = (
            "as its models' arguments"
            if ARGUMENTS in sources
            else "in the place of its own batches and random data"
            if BATCHES in sources
            else "through its loaders' indices"
        )
        size = f", in batches {float(guide.growth):g} times as large as its own" if guide.growth != 1 else ""
        lines.append(f"{who} got the samples of {other} {how}{size}")
    if "labels" in guide.forced:
        lines.append(f"the loss functions of {who} got the targets of {other}")
    if "length" in guide.forced:
        lines.append(f"len() of its loaders gave {who} the number of batches that {other} has")
    if "draws" in guide.forced:
        lines.append(f"the models of {who} got the random numbers that {other} drew")
    if pairing.leader.resumes_at:
        lines.append(f"by its weights, the --then command goes on with step {pairing.leader.resumes_at}")
    return lines


def _table(rows: list[Row]) -> list[dict[str, object]]:
    """Of too many, those with no error at all go first, and then the earliest."""
    if len(rows) > _MOST_ROWS:
        rows = [row for row in rows if row.measure.dd][-_MOST_ROWS:]
    return [row.in_report() for row in rows]


def compare(
    name: str, run: Command, reference: Command | Path, session: Session, *, kept: KeptReference | None = None
) -> Verdict:
    verdict = Verdict(name, str(run), session.known, ranks=run.ranks or 0)
    Comparison(
        verdict,
        Script(run),
        recordings.load(reference) if isinstance(reference, Path) else reference,
        session,
    ).run(kept)
    return verdict
