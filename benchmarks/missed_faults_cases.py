"""What `missed_faults.py` runs on the ranks: each program unharmed, and then with one fault after another.

A case's verdict is all that counts here, so the cases run through the engine without any shrinking.
"""

import os
import random
from dataclasses import asdict, replace
from typing import Any

import pytest
import torch
from model_programs import PROGRAMS, Draw
from planting import KINDS, Fault
from runs import tell

from autotest import globaltest
from autotest._api import decorators
from autotest._draw.aims import ORDINARY
from autotest._draw.choices import Choices, Recipe
from autotest._engine.case import settle
from autotest._engine.outcome import Outcome
from autotest._engine.recovery.journal import Journal
from autotest._engine.runner import Runner
from autotest._engine.settings import Options
from autotest._program.steps import Call, Op
from autotest._proxy.case import Case
from autotest._proxy.patches import patched

CASES, FAULTS = (int(os.environ[name]) for name in ("CASES", "FAULTS"))  # for each program and dtype
SCALED = bool(os.environ.get("SCALED"))  # only the cases in which the tool makes values large or tiny
_TRIES = 4  # at planting a fault of a given kind in one case
# float16 ends at 65,504, so products of its huge numbers overflow now and then.
MAGNITUDES = {"float32": (2, 1e-4, 1e5), "bfloat16": (2, 1e-4, 1e5), "float16": (2, 1e-2, 1e2)}


class Trial:
    """Runs one program, and notes its steps and the steps that the judge blames."""

    def __init__(self, name: str, dtype: str) -> None:
        self.name, self.dtype = name, dtype
        test = replace(decorators._tests[-1][0], journal=Journal([], [], None))
        self.runner = Runner(test, self._body, PROGRAMS[name], Options(), 0, is_global=False)
        self.fault: Fault | None = None
        self.magnitude = 1.0
        self.steps: list[Any] = []
        self.blamed: list[int | None] = []

    def _body(self) -> Any:
        return PROGRAMS[self.name](Draw(getattr(torch, self.dtype), self.magnitude, not SCALED))

    def run(self, attempt: int, fault: Fault | None = None) -> Outcome:
        self.magnitude, self.blamed = MAGNITUDES[self.dtype][0 if SCALED else attempt % 3], []
        call, judge = Case.call, settle.judge

        def call_with_fault(case: Case, op: Op, args: Any, kwargs: Any) -> Any:
            self.steps = program = case.recorder.trace.program
            calls = sum(isinstance(step, Call) for step in program)
            return call(case, fault.planted_in(op) if fault and fault.step == calls else op, args, kwargs)

        def judge_and_note(*args: Any) -> Any:
            verdict = judge(*args)
            numbers = [at for at, step in enumerate(self.steps) if isinstance(step, Call)]
            found = (each.blamed for each in verdict.findings)
            self.blamed = [numbers.index(at) if at in numbers else None for at in found]
            return verdict

        with patched([(Case, "call", call_with_fault), (settle, "judge", judge_and_note)]):  # type: ignore[list-item]
            outcome = self.runner.run([Recipe(attempt)], counted=True)
        if self.runner.error:
            raise self.runner.error
        return outcome

    def about(self, attempt: int, outcome: Outcome) -> dict[str, Any]:
        findings = [
            {"kind": each.kind, "op": each.op, "layout": each.layout_class, "message": each.message}
            | {"inputs": [f"{tensor.dtype} {tensor.shape} {tensor.sbp}" for tensor in each.inputs]}
            for each in outcome.findings
        ]
        case = {"program": self.name, "dtype": self.dtype, "magnitude": self.magnitude, "attempt": attempt}
        return {**case, "status": outcome.status, "findings": findings}


def _sites(steps: list[Any], in_gradient: bool) -> list[tuple[int, str]]:
    """The calls that work on what was drawn, by their number among all calls. The others make constants."""
    calls = [step for step in steps if isinstance(step, Call)]
    return [
        (number, call.op.name)
        for number, call in enumerate(calls)
        if call.gradients is None and (not in_gradient or (call.differentiable and not call.changed))
    ]


@pytest.mark.parametrize("dtype", MAGNITUDES)
@pytest.mark.parametrize("name", PROGRAMS)
@globaltest
def test_program(name: str, dtype: str) -> None:
    trial, planted = Trial(name, dtype), 0
    rng = random.Random(f"{trial.runner.setup.seed}")
    first = rng.randrange(39) * (CASES < 39)  # a short run still meets every layout and magnitude
    checked, attempt = 0, first
    while (checked < CASES or planted < FAULTS) and attempt < first + 20 * (CASES + FAULTS):
        if SCALED and Choices("", Recipe(attempt)).aim.magnitude == ORDINARY:
            attempt += 1
            continue
        outcome = trial.run(attempt)
        tell("sound", trial.about(attempt, outcome))
        checked += outcome.status == "checked"
        steps = trial.steps
        if outcome.is_clean and not outcome.reasons and planted < FAULTS:
            kind, in_gradient = rng.choice(KINDS), rng.random() < 0.5 and bool(_sites(steps, True))
            for _ in range(_TRIES):
                number, op = rng.choice(_sites(steps, in_gradient))
                fault = Fault(number, kind, in_gradient, rng.randrange(2**32))
                outcome = trial.run(attempt, fault)
                if fault.counts:
                    planted += 1
                    about = {"fault": {**asdict(fault), "op": op}, "blamed": trial.blamed}
                    tell("planted", trial.about(attempt, outcome) | about)
                    break
        attempt += 1
