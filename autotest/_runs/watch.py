"""`autotest watch`: what one run of a script shows by itself."""

import tempfile

from autotest._recording.script.events import Orders
from autotest._runs import stored
from autotest._runs.commands import TMP, Command
from autotest._runs.launching.run import Run
from autotest._runs.room import Room
from autotest._runs.session import DEFAULT_STEPS, Session
from autotest._runs.sharing import SharedFolder
from autotest._runs.verdict import Verdict
from autotest._runs.watching.watcher import Watcher


def watch(verdict: Verdict, command: Command, session: Session, shared: SharedFolder, records: bool) -> None:
    """The verdict has what was found even if this is interrupted."""
    recording, steps = session.out / stored.FOLDER, (session.steps or DEFAULT_STEPS) if records else 0
    orders = Orders(last_step=session.steps, recorded_steps=steps, stores=(str(recording.resolve()),))
    watcher, room = Watcher(verdict, session), Room(recording, steps, session.say, copies=1)
    with tempfile.TemporaryDirectory(prefix="autotest-", ignore_cleanup_errors=True) as tmp:
        with Run(command.filled(TMP, tmp), shared.run_folder, orders, session, has_input=True) as run:
            shared.open(run.orders)
            run.has_company = shared.has_company
            try:
                for attempt, step in run.steps(room.tell if records else None):
                    verdict.version = run.version
                    watcher.take(attempt, step)
            except KeyboardInterrupt:
                run.end(is_interrupted=True)
                for attempt, step in run.remaining_steps():
                    watcher.take(attempt, step)
                watcher.finish(run, is_cut_short=True)
                verdict.obstacle = "the run was interrupted"
                raise
            finally:
                if records:
                    stored.save(recording, run, verdict)
            watcher.finish(run)
            verdict.obstacle = run.blind_spot()
            verdict.is_refused = run.is_refused
