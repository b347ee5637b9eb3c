"""`autotest doctor`: show that passes and findings can be trusted on this launcher and these devices."""

import argparse
import platform
import secrets
import shutil
import tempfile
import textwrap
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from autotest import __version__
from autotest._cli.campaign import Campaign
from autotest._core.device_types import can_hold_mesh, no_mesh_text
from autotest._core.findings import Tally, name_ranks
from autotest._engine.joining import slow_imports
from autotest._explore import doctor
from autotest._explore.doctor import CHECKS, Check
from autotest._ranks.devices import accelerator
from autotest._ranks.launchers import detect
from autotest._ranks.zygote import Zygote
from autotest._report.exit_status import ExitStatus
from autotest._report.text.ranks import devices_text
from autotest._report.text.terminal import headline, reasons_text

_CANNOT_START = (
    "What to do: check that every rank runs the same command with the same torch, that torch was built for "
    "this device, and that each machine can reach MASTER_ADDR. --device cpu tells whether the devices are at "
    "fault."
)


class Doctor(Campaign):
    """The command `autotest doctor`, as the leader runs it. It keeps no files."""

    command = "doctor"

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._passed_over = None  # the machine's accelerator, if DTensor cannot run on it
        if not arguments.device:
            arguments.device = accelerator() or "cpu"
            if not can_hold_mesh(arguments.device):
                self._passed_over, arguments.device = arguments.device, "cpu"
        if arguments.device == accelerator() and not detect():
            arguments.ranks = arguments.ranks or max(torch.accelerator.device_count(), 2)
        arguments.out = Path(tempfile.gettempdir()) / f"autotest-doctor-{secrets.token_hex(8)}"
        super().__init__(arguments)
        if self.ranks < 2:
            raise ValueError("one rank splits nothing, so it can show nothing; start two or more")
        self._passed = 0

    def choose(self) -> None:
        """There is nothing to look up."""

    def zygote(self) -> Zygote:
        return Zygote(doctor.work, f"{doctor.__name__}:work", slow_imports([self.target]))

    def explore(self, earlier: list[Any]) -> None:
        leader = self.teams.crew.leading.leader
        machines = len({hello["machine"] for hello in leader.hellos.values()})
        launcher = self.launch.launcher if self.launch else "autotest itself"
        _say(f"autotest {__version__}, torch {torch.__version__}, NumPy {version('numpy')}, ", end="")
        _say(f"Python {platform.python_version()}")
        _say(f"{self.ranks} ranks on {machines} machine{'s' if machines > 1 else ''}, started by {launcher}")
        if self._passed_over:
            _say(f"{no_mesh_text(self._passed_over)}, so these checks run on the CPU")
        self.teams.share(range(len(CHECKS)), self._check)

    def _check(self, number: int) -> None:
        check, began = CHECKS[number], time.monotonic()
        with self.remote({"test": f"check {number + 1}", "check": number}) as test:
            tally = test.tally()
        if number == 0 and tally.devices:
            _say(devices_text(tally.devices))
        flaw = self._flaw(check, tally)
        self._passed += not flaw
        _say(f"{'FAILED' if flaw else 'ok':<7}{check.title} ({time.monotonic() - began:.0f} s)")
        if flaw:
            _say(textwrap.indent(f"{flaw}\nWhat to do: {check.advice}", " " * 7))

    def _flaw(self, check: Check, tally: Tally) -> str:
        """What went otherwise than it should have."""
        due = [(check.kind, [self.ranks - 1])] if check.kind else []
        if tally.internal_error:
            return tally.internal_error
        if [(finding.kind, finding.ranks) for finding in tally.findings] != due:
            wanted = f"a {check.kind} finding on {name_ranks(due[0][1])}" if due else "no finding"
            got = "".join(f"\n{headline(finding)}: {finding.message}" for finding in tally.findings)
            return f"Expected {wanted}, but got{':' + got if got else ' none.'}"
        if not due and tally.is_unfinished:
            return f"It {tally.stopped}"
        if not due and not (tally.split_cases and tally.backward.cases.get("checked")):
            return f"Its results and gradients were not compared: {reasons_text(tally)}"
        return ""

    def status(self) -> ExitStatus:
        return ExitStatus.OK if self._passed == len(CHECKS) else ExitStatus.FAILED

    def _fail(self, why: str, status: int) -> int:
        return super()._fail(f"{why}\n{_CANNOT_START}", status)

    def _conclude(self) -> None:
        shutil.rmtree(self.arguments.out, ignore_errors=True)
        verdict = "do not rely on autotest here yet" if self.status() else "autotest works here"
        _say(f"{self._passed} of {len(CHECKS)} checks passed: {verdict}.")


def _say(text: str, end: str = "\n") -> None:
    print(text, end=end, flush=True)
