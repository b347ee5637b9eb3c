"""A worker's side of `autotest models`: list an architecture's cases, or check one of them."""

from typing import Any

import torch.distributed as dist
import transformers

from autotest._compare.symptoms import symptom_from_json
from autotest._core.findings import TRANSFORMERS, Finding
from autotest._engine.runner import TestRun
from autotest._engine.search.loop import run_test
from autotest._engine.settings import Options
from autotest._explore.jobs import CommandWorker, enter, mark_known
from autotest._models.transformers.building import Rejected
from autotest._models.transformers.cases import ModelCase, candidates, trial_of, tried_out
from autotest._models.transformers.causes import cause_of, cause_of_shared, is_refusal
from autotest._models.transformers.checking import CaseCheck, GenerationCheck, TrainingCheck
from autotest._models.transformers.load_report import LoadReport
from autotest._models.transformers.script import script_of
from autotest._models.transformers.shrinking import shrunk
from autotest._proxy.tensors.running import UsageError
from autotest._ranks.link import Level
from autotest._ranks.status import PATIENCE
from autotest._report.text.layers import shortened

# Each load makes new process groups, whose threads would soon take more time than the checks.
_MOST_GROUPS = 100


def work(plan: dict[str, Any]) -> None:
    enter(plan)
    transformers.logging.disable_progress_bar()
    _ModelsWorker(plan).serve()


class _ModelsWorker(CommandWorker):
    """One worker of `autotest models`."""

    def __init__(self, plan: dict[str, Any]) -> None:
        super().__init__(plan)
        self.load_report = LoadReport()

    def do(self, test: TestRun, job: dict[str, Any]) -> None:
        entries, test.known = test.known, []  # they go by the version of transformers
        tally = test.tally
        try:
            (self._check if "case" in job else self._list)(test, job)
        except (Rejected, UsageError) as why:
            tally.cases["rejected"] += 1
            tally.reasons[str(why)] += 1
        tally.target, tally.version = TRANSFORMERS, transformers.__version__
        for finding in tally.findings:
            mark_known(tally, finding, entries)

    def _list(self, _: TestRun, job: dict[str, Any]) -> None:
        """The ranks share the work of trying out the options."""
        link = self.link
        tiny = shrunk(job["model_type"], job["given"], link.size)
        base = ModelCase(job["model_type"], tiny.settings)
        others, first, verdicts = candidates(base, link.size) if job["varies"] else [], trial_of(base), []
        for other in others[link.rank :: link.size]:
            link.status.restart_clock(PATIENCE * self.settings.timeout)
            verdict = tried_out(other, first, link.size)
            verdicts.append(vars(verdict) if isinstance(verdict, ModelCase) else verdict)
        shares = link.exchange(Level.STEP, "the options that matter", verdicts)
        judged = [(other, shares[at % link.size][at // link.size]) for at, other in enumerate(others)]
        if link.rank == 0:
            self.worker.tell(
                "cases",
                cases=[base, *(verdict for _, verdict in judged if isinstance(verdict, dict))],
                dropped=[
                    f"{other.option} was dropped: {why}" for other, why in judged if isinstance(why, str)
                ],
                lacking=tiny.lacking,
            )

    def _check(self, test: TestRun, job: dict[str, Any]) -> None:
        case, tally = ModelCase(**job["case"]), test.tally
        check = (GenerationCheck if case.generates else TrainingCheck)(
            case, self.settings.seed % 2**32, self.link
        )
        run_test(test, check.run, check.run, Options(), is_global=True)
        if dist.get_pg_count() > _MOST_GROUPS:
            dist.destroy_process_group()  # upon which the leader replaces the workers
        if refusal := next(filter(is_refusal, tally.findings), None):
            tally.findings.remove(refusal)
            tally.cases["checked"], tally.cases["unsupported"] = 0, 1
            tally.reasons[
                f"the plan refuses it: {refusal.message.splitlines()[0].partition('raised ')[2]}"
            ] += 1
        for finding in tally.findings:
            self._explain(finding, check, next(iter(tally.models), {}))
        tally.left_out.update(check.left_out)
        tally.models = tally.models if self.plan["all_rows"] else list(map(shortened, tally.models))

    def _explain(self, finding: Finding, check: CaseCheck, table: dict[str, Any]) -> None:
        """Add its cause and its script. A hang or a crash has left no `table`."""
        step = table.get("steps")
        wrong = [row for row in table.get("layers", ()) if row["status"] == "wrong"]
        is_in_cache = any(row.get("written_by") == finding.op for row in wrong[:1])
        finding.script, finding.no_script = script_of(finding, check, step or None, is_in_cache), ""
        if isinstance(check, GenerationCheck) and check.shared_fault and check.is_shared(finding):
            finding.cause, finding.script_ranks = cause_of_shared(check.shared_fault[1], check.plain), 1
            return
        symptom = symptom_from_json(table.get("symptoms", {}).get(finding.op))
        finding.cause = cause_of(finding, symptom, check.case, check.plain, is_in_cache)
        self.load_report.add_to(finding)
        if step and (remark := check.remark(step)):
            finding.message += f"\n{remark}"
