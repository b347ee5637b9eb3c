"""In the supervisor: run one test on a team, and after a hang or a crash go on with new workers."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotest._core.findings import Finding, Tally
from autotest._engine.recovery.faults import CaseFault
from autotest._engine.recovery.journal import before_run, read_journal, tally_so_far
from autotest._ranks.diagnosis import Fault
from autotest._ranks.leader import RanksLost
from autotest._ranks.team import Listener, Team

_MOST_REPEATS = 3  # of one fault in a row, beyond which the engine is not getting past it


class RemoteTest:
    """One test as the supervisor sees it, across all the workers that it uses up."""

    def __init__(self, journal: Path, second_try: bool = False) -> None:
        """With `second_try`, the test starts again if a worker dies before the target has had a part."""
        self.journal, self._has_second_try = journal, second_try
        self.fault: Fault | None = None  # one that ended the test
        self.interrupted = False
        self.lost_seconds = 0.0  # on workers that were replaced
        self._tally: Tally | None = None
        self._lines: list[str] = []  # of the journal, from workers that have ended
        self._sent: list[str] = []  # those that the present workers could not write to the file
        self._unwritten: dict[str, None] = {}
        journal.unlink(missing_ok=True)

    def run(
        self, team: Team, job: dict[str, Any], listen: Listener, replaced: Callable[[Fault, bool], None]
    ) -> None:
        """`replaced` hears of each fault, and whether the test starts again after it."""

        def hear(message: dict[str, Any]) -> None:
            if message["what"] == "tally":
                self._tally = Tally.from_json(message["tally"])
            elif message["what"] == "journal":
                self._sent.append(message["line"])
                self._unwritten[message["why"]] = None
            elif message["what"] == "unwritten":
                self._unwritten[message["why"]] = None
            elif message["what"] == "unfit":
                raise RanksLost([message["rank"]], f"rank {message['rank']} cannot go on: {message['why']}")
            else:
                listen(message)

        faults: list[CaseFault] = []
        while self.fault is None:
            started, self._tally = time.monotonic(), None
            resume = {"journal_file": str(self.journal), "journal": self._lines, "faults": faults}
            try:
                fault = team.run({**job, **resume}, hear)
            except RanksLost as lost:
                self.fault = Fault("crash", lost.ranks, str(lost), {"phase": "call"})
                raise
            if fault is None:
                return
            self.lost_seconds += time.monotonic() - started
            places, place = [(other.run_id, other.step) for other in faults], fault.position
            if self._has_second_try and not faults and self._is_before_the_target(fault):
                self._has_second_try = False
            elif "run_id" not in place or places.count((place["run_id"], place.get("step"))) >= _MOST_REPEATS:
                self.fault = fault
            else:
                self._lines += before_run(self._new_lines(), place["run_id"])
                self.journal.unlink(missing_ok=True)
                self._sent.clear()
                faults.append(CaseFault.of(fault))
            replaced(fault, self.fault is None)

    def _is_before_the_target(self, fault: Fault) -> bool:
        """Whether a worker died with no case behind it, and outside any or in the reference."""
        is_outside = "run_id" not in fault.position or fault.position.get("phase") == "reference"
        return fault.kind == "crash" and is_outside and not self._new_lines()

    def _new_lines(self) -> list[str]:
        return [*(read_journal(self.journal) if self.journal.exists() else ()), *self._sent]

    def tally(self) -> Tally:
        tally = self._tally or tally_so_far([*self._lines, *self._new_lines()])
        tally.unwritten = list(dict.fromkeys([*tally.unwritten, *self._unwritten]))
        if self.fault:
            fault, op = self.fault, f"test {self.fault.position.get('phase', 'setup')}"
            finding = Finding(
                fault.kind, op, fault.ranks, fault.message, no_script="it happened outside any case"
            )
            return replace(tally, findings=[*tally.findings, finding])
        return tally
