"""`autotest compare`: run the script as often as it takes, and say whether two runs train the same model."""

import shutil
from dataclasses import replace
from pathlib import Path

from autotest._runs import recordings
from autotest._runs.commands import Command
from autotest._runs.comparing.concluding import Concluder
from autotest._runs.comparing.lining_up import LinedUp, Liner
from autotest._runs.comparing.noise import KeptReference
from autotest._runs.comparing.runner import Followed, ReferenceFailed, Runner, Script
from autotest._runs.comparing.scales import CannotLineUp, DrawsDiffer
from autotest._runs.comparing.streams import Plan
from autotest._runs.comparing.terms import keys_with_terms
from autotest._runs.recordings import Recorded
from autotest._runs.room import NoRoom
from autotest._runs.session import DEFAULT_STEPS, Session
from autotest._runs.sightings import Sighting, Stage
from autotest._runs.verdict import Verdict
from autotest._runs.watching.watcher import Watcher

_STEPS_AFTER_A_STOP = 3  # at least, by default


class Comparison:
    """It fills `verdict` in, which has what was found even if this is interrupted."""

    def __init__(
        self, verdict: Verdict, test: Script, reference: Command | Recorded, session: Session
    ) -> None:
        self._verdict, self._test, self._reference, self._session = verdict, test, reference, session
        self._steps = session.steps or max(DEFAULT_STEPS, (test.stop_after or 0) + _STEPS_AFTER_A_STOP)
        self._runner = Runner(session, session.out / ".tensors")
        verdict.reference = reference.command if isinstance(reference, Recorded) else str(reference)

    def run(self, kept: KeptReference | None = None) -> None:
        reference = self._reference
        self._runner.clear()  # of a command that was killed
        try:
            if isinstance(reference, Recorded):
                self._against_recording(replace(reference, steps=reference.steps[: self._steps]))
            elif not (kept and self._against_kept(reference, kept)):
                self._with_or_without_dropout(reference)
        except (CannotLineUp, NoRoom) as obstacle:
            self._verdict.obstacle = str(obstacle)
            self._verdict.has_reference_failed = isinstance(obstacle, ReferenceFailed)
        finally:
            self._runner.clear()

    def _watcher(self) -> Watcher:
        return Watcher(self._verdict, self._session)

    def _line_up(self, leader: Recorded, command: Command, test_leads: bool) -> LinedUp:
        tries: list[Followed] = []

        def follow(plan: Plan) -> Followed:
            role, watcher = ("reference", None) if test_leads else ("run", self._watcher())
            self._session.say(
                f"running the {'reference' if test_leads else 'script'}{' again' if tries else ''}"
            )
            tries.append(self._runner.follow(command, role, leader, plan, watcher))
            return tries[-1]

        liner = Liner(leader, follow, command.ranks, test_leads)
        lined_up = liner.line_up(self._verdict)
        for other in tries:
            if other is not lined_up.followed:
                shutil.rmtree(other.pairing.follower.store.folders[0], ignore_errors=True)
        return lined_up

    def _against_recording(self, leader: Recorded) -> None:
        command = self._test.command
        lined_up = self._line_up(leader, command, test_leads=False)
        Concluder(self._verdict, self._runner, command, test_leads=False).conclude(lined_up)

    def _with_or_without_dropout(self, reference: Command) -> None:
        try:
            self._against_command(reference)
        except DrawsDiffer as error:
            self._session.say(f"{error}; both runs go again with dropout off")
            self._runner.clear()
            self._runner.without_dropout = True
            self._verdict.forced = ["dropout was off in both runs, since its masks could not be matched"]
            self._against_command(reference)

    def _against_command(self, reference: Command) -> None:
        leader = self._runner.lead(self._test, "run", self._steps, self._watcher())
        self._end_at_own_finding(leader)
        if not leader.steps:
            return
        if leader.resumes_at == 1:
            raise CannotLineUp(
                "the --then command began again from the start, so nothing of a resume was compared. It may "
                "have found no checkpoint"
            )
        if leader.world == 1 and not self._test.then and reference == replace(self._test.command, ranks=1):
            self._verdict.leave_undecided(
                ["both runs are one command on one rank; give --ranks or --reference"]
            )
        lined_up = self._line_up(leader, reference, test_leads=True)
        if leader.resumes_at and "samples" in lined_up.followed.guide.forced and not lined_up.finding:
            lined_up.finding = self._lost_place(leader, reference, lined_up.followed.pairing.follower.world)
        Concluder(self._verdict, self._runner, reference, test_leads=True).conclude(lined_up)

    def _end_at_own_finding(self, leader: Recorded) -> None:
        """A comparison may find something earlier than the run has shown by itself, or say more about it."""
        first = next((found for found in self._verdict.sightings if not found.finding.known), None)
        if first is None or (first.stage == Stage.FAILURE and leader.trains and first.finding.kind != "hang"):
            return
        if first.call:
            leader.last_call = first.call - 1
            leader.steps[0].keep_calls(leader.last_call)
        count = 0 if first.stage == Stage.FAILURE else first.step - (first.stage <= Stage.OUTPUT)
        leader.steps, leader.is_whole = leader.steps[:count], False

    def _lost_place(self, leader: Recorded, reference: Command, world: int) -> Sighting | None:
        """Forcing hides a resume that has the wrong samples. A straight run on the same ranks shows them."""
        ranks = self._test.command.ranks
        if ranks and ranks != world:
            self._session.say(
                f"running the reference on {ranks} ranks, for the samples that a straight run has"
            )
            straight = self._runner.follow(replace(reference, ranks=ranks), "straight", leader, Plan())
            liner = Liner(leader, lambda _: straight, ranks, test_leads=True)
            if (straight.parted_at or len(straight.steps)) >= (leader.resumes_at or 1):
                if straight.parted_at is None:
                    return None
                if liner.should_match(straight):
                    return liner.data_finding(straight)
        note = (
            "the samples had to be forced, so it is not known whether the resume kept its place in the data"
        )
        self._verdict.leave_undecided([note])
        return None

    def _against_kept(self, reference: Command, kept: KeptReference) -> bool:
        """False if the run under test does not see the reference's samples by itself, or has to lead."""
        if kept.recorded is None and not kept.failure:
            kept.discard()
            try:
                kept.recorded = Runner(self._session, kept.folder).lead(
                    Script(reference), "reference", self._steps, None
                )
            except ReferenceFailed as error:
                kept.failure = str(error)
        if (leader := kept.recorded) is None:
            raise ReferenceFailed(kept.failure)
        if not leader.steps or any(step.has_drawn for step in leader.steps):
            return False
        followed = self._runner.follow(self._test.command, "run", leader, Plan(), self._watcher())
        must_lead = any(step.has_drawn or keys_with_terms(step) for step in followed.steps)
        if not self._verdict.new and (followed.parted_at or must_lead):
            return False
        Concluder(self._verdict, self._runner, reference, False, kept).conclude(LinedUp(followed))
        return True


def compare(
    name: str, run: Command, reference: Command | Path, session: Session, *, kept: KeptReference | None = None
) -> Verdict:
    verdict = Verdict(name, str(run), session.known, ranks=run.ranks or 0)
    other = recordings.load(reference) if isinstance(reference, Path) else reference
    Comparison(verdict, Script(run), other, session).run(kept)
    return verdict
