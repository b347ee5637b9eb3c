"""A worker's side of `sweep` and `fuzz`: sweep the op, or fuzz the round, that the leader names."""

import functools
import itertools
from typing import Any

import torch

from autotest._adapters import load_target
from autotest._catalog.counterparts import add_users_refs
from autotest._catalog.opinfo import Subject, select
from autotest._core.findings import Tally
from autotest._engine.runner import TestRun
from autotest._engine.search.loop import run_test
from autotest._engine.search.plans import Plan
from autotest._engine.settings import Options
from autotest._explore.jobs import CommandWorker, enter
from autotest._explore.programs import run_program
from autotest._explore.redistribution import REDISTRIBUTE, plan_moves, redistribute, with_redistribution
from autotest._explore.rules.calling import call_overload
from autotest._explore.rules.planning import RulePlan
from autotest._explore.rules.samples import RuleSamples, why_no_call
from autotest._explore.rules.subjects import rules_of, select_rules
from autotest._explore.samples import Samples
from autotest._explore.steering import FuzzCoverage, Steering
from autotest._explore.sweep import call_sample, dtypes_for, plan_cases
from autotest._program.replay import dtype_name

ROUND = 26  # programs, between which the fuzzer looks at the clock
_NO_LIMIT = 10**9


def work(plan: dict[str, Any], subjects: list[Subject] | None = None) -> None:
    """A forked worker has its supervisor's `subjects`."""
    enter(plan)
    if plan.get("rules"):
        _RuleRank(plan, subjects or select_rules(**plan["selection"])).serve()
    else:
        choose = select if plan["command"] == "fuzz" else with_redistribution
        _OpsWorker(plan, subjects or choose(**plan["selection"])).serve()


class _RuleRank(CommandWorker):
    """One worker of `sweep --rules`."""

    def __init__(self, plan: dict[str, Any], subjects: list[Subject]) -> None:
        super().__init__(plan)
        rules = rules_of(self.settings.target)
        self.samples = RuleSamples(subjects, self.settings.seed, rules, plan["selection"]["ops_from"])

    def do(self, test: TestRun, job: dict[str, Any]) -> None:
        number, samples = job["subject"], self.samples
        wanted = [getattr(torch, name) for name in self.plan["dtypes"]]
        dtypes = [dtype for dtype in wanted or (torch.float32, torch.int64) if samples.of(number, dtype)]
        rare = (dtype for dtype in (torch.complex64, torch.bool, torch.bfloat16) if samples.of(number, dtype))
        if not (dtypes := dtypes or list(itertools.islice(rare, 0 if wanted else 1))):
            test.tally.reasons[why_no_call(samples.subjects[number].infos[0])] = 1
            return
        depth = None if self.settings.cases else self.plan["depth"]
        plan = RulePlan(samples, number, test.tally, depth, f"{self.settings.seed}/{test.name}").cases(dtypes)
        body, options = functools.partial(call_overload, samples, number), Options(_NO_LIMIT, False)
        run_test(test, call_overload, body, options, is_global=False, plan=plan)


class _OpsWorker(CommandWorker):
    """One worker of `sweep` or `fuzz`."""

    def __init__(self, plan: dict[str, Any], subjects: list[Subject]) -> None:
        super().__init__(plan)
        kept = 4096 if plan["command"] == "fuzz" else 16
        self.samples = Samples(subjects, self.settings.seed, kept, plan.get("errors", False))
        self.options = Options(n=_NO_LIMIT, reference=plan.get("reference", "torch"))

    def do(self, test: TestRun, job: dict[str, Any]) -> None:
        (self._fuzz if self.plan["command"] == "fuzz" else self._sweep)(test, job)

    def _run(self, test: TestRun, body: Any, plan: Plan, owner: Any = None) -> None:
        run_test(test, owner or body.func, body, self.options, is_global=False, plan=plan)

    def _sweep(self, test: TestRun, job: dict[str, Any]) -> None:
        number, samples = job["subject"], self.samples
        wanted = [getattr(torch, name) for name in self.plan["dtypes"]]
        if samples.subjects[number] == REDISTRIBUTE:
            has_stripes, seed = load_target(self.settings.target).stripes, f"{self.settings.seed}/{test.name}"
            moves = plan_moves(wanted or [torch.float32, torch.int64], has_stripes, seed)
            return self._run(test, redistribute, moves, redistribute)
        dtypes = dtypes_for(samples, number, wanted, with_complex=self.options.reference == "numpy")
        if not dtypes:
            test.tally.reasons[
                f"it does not take {' or '.join(map(dtype_name, wanted)) or 'any dtype'} on a CPU"
            ] = 1
        elif not any(samples.of(number, dtype) for dtype in dtypes):
            what = "error input" if samples.errors else "sample"
            test.tally.reasons[f"it has no {what} with a dense tensor to distribute"] = 1
        else:
            depth = None if self.settings.cases else self.plan["depth"]
            plan = plan_cases(samples, number, dtypes, depth, f"{self.settings.seed}/{test.name}")
            subject = samples.subjects[number]
            add_users_refs(subject.infos if subject.home else ())
            owner = subject.infos[0].sample_inputs_func if subject.home else None
            self._run(test, functools.partial(call_sample, samples, number), plan, owner)

    def _fuzz(self, test: TestRun, job: dict[str, Any]) -> None:
        """The tally goes on from the earlier rounds', so that no finding is shrunk twice."""
        test.tally, coverage = Tally.from_json(job["tally"]), FuzzCoverage(**job["coverage"])
        steering = Steering(self.samples.subjects, coverage, f"{self.settings.seed}/{job['round']}")
        for finding in test.tally.findings:
            test.spent[finding.identity] = test.spent.get(finding.identity, 0) + self.settings.silent_calls
            if finding.kind == "hang":
                test.hangs.update([finding.op])
        self._run(
            test, functools.partial(run_program, self.samples), steering.plan(job["round"] * ROUND, ROUND)
        )
        if self.link.rank == 0:
            self.worker.tell("coverage", coverage=coverage)
