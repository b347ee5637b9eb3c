"""`autotest watch`: what one run of a script shows by itself."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from autotest._recording.script.events import Orders
from autotest._runs import recordings
from autotest._runs.commands import TMP, Command
from autotest._runs.launching.logs import Logs
from autotest._runs.launching.run import Run
from autotest._runs.room import Room
from autotest._runs.session import DEFAULT_STEPS, Session
from autotest._runs.sharing import RUN
from autotest._runs.verdict import Verdict
from autotest._runs.watching.watcher import Watcher


def watch(
    verdict: Verdict, command: Command, session: Session, draft: Path | None, invite: Callable[[Orders], None]
) -> None:
    """The verdict has what was found even if this is interrupted. With `draft`, the run is recorded there."""
    steps = (session.steps or DEFAULT_STEPS) if draft else 0
    orders = Orders(
        last_step=session.steps, recorded_steps=steps, stores=(str(draft.resolve()),) if draft else ()
    )
    watcher, room = Watcher(verdict, session), draft and Room(draft, steps, 0, session.say)
    with (
        tempfile.TemporaryDirectory(prefix="autotest-", ignore_cleanup_errors=True) as tmp,
        Run(command.filled(TMP, tmp), session.out / RUN, orders, session, has_input=True) as run,
    ):
        is_interrupted = False

        def on_poll(logs: Logs) -> None:
            watcher.preview(logs)
            if room:
                room.look(logs)

        try:
            invite(run.orders)
            for attempt, step in run.steps(on_poll):
                watcher.take(run, attempt, step)
        except KeyboardInterrupt:
            is_interrupted = True
            run.end(is_interrupted=True)
            for attempt, step in run.remaining_steps():
                watcher.take(run, attempt, step)
        watcher.finish(run, is_cut_short=is_interrupted)
        verdict.leave_undecided(watcher.doubts)
        verdict.obstacle = "the run was interrupted" if is_interrupted else watcher.fault or run.blind_spot()
        if draft and (kept := recordings.finish(draft, run, verdict.command)) >= 0:
            session.say(
                f"recorded {f'{kept} step(s)' if kept else 'the calls'}; compare with --reference "
                f"{session.out}"
            )
    if is_interrupted:
        raise KeyboardInterrupt
