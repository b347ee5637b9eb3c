"""`autotest models`: one parallel plan of transformers after another."""

import copy
import importlib.util
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import Any

from autotest._cli.campaign import Campaign
from autotest._cli.progress import Progress
from autotest._core.findings import PLANS, TASKS, TRANSFORMERS, Conclusion, Tally
from autotest._engine.joining import slow_imports
from autotest._ranks.zygote import Zygote
from autotest._report.text.audit import audit_lines
from autotest._report.text.layers import splits_little
from autotest._report.text.terminal import campaign_text, is_alarming, shortfall_lines, summary_lines

for _package in (TRANSFORMERS, "accelerate"):
    if importlib.util.find_spec(_package) is None:
        raise ValueError(
            f"{_package} is not installed; run: pip install transformers accelerate "
            "(or install this package as 'tensor-autotest[transformers]')"
        )
os.environ["USE_HUB_KERNELS"] = "NO"  # they are remote code
try:
    from autotest._models.transformers import worker
    from autotest._models.transformers.cases import ModelCase, other_loadings
    from autotest._models.transformers.load_report import failed_to_load
    from autotest._models.transformers.names import Architecture, select
except ImportError as _error:
    raise ValueError(
        f"this transformers cannot be used ({_error}); run: pip install --upgrade transformers"
    ) from None

_SLOW_IMPORTS = (
    "transformers.modeling_utils",
    "transformers.modeling_layers",
    "transformers.masking_utils",
    "torch.distributed.fsdp",
    "accelerate",
)
_FEW = 8  # plans, up to which the report keeps every row of the tables of layers


@dataclass
class _ArchitectureCases:
    """The cases of one architecture, without a plan yet."""

    tally: Tally  # of the job that listed them; it says why if there are none
    cases: list[ModelCase] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    lacking: list[str] = field(default_factory=list)


class Models(Campaign):
    """The command `autotest models`, as the leader runs it."""

    command = "models"

    def choose(self) -> Any:
        given = self.arguments
        self.dtypes = list(dict.fromkeys(given.dtype)) or ["float32"]
        if self.ranks < 2:
            raise ValueError("a parallel plan needs at least 2 ranks")
        models, plans = select(given.names), list(dict.fromkeys(given.plan)) or PLANS
        self.tasks = [task for task in TASKS if task in given.task or not given.task]
        # A plan that was asked for by name must not go missing without a word.
        units = [
            (model, plan)
            for model in models
            for plan in plans
            if model.has(plan) or (model.is_named and given.plan)
        ]
        if not units:
            raise ValueError(f"none of these models has a plan for {' or '.join(plans)}")
        self.units, self._is_few = units[given.shard[0] - 1 :: given.shard[1]], len(units) <= _FEW
        if token := given.replay:
            # A test of generation has a name that begins as one of training does, so it is looked for first.
            for task in reversed(TASKS):
                self.tasks = [task]
                self.units = [unit for unit in units if _is_variant(token.test, _first(*unit, task).id)]
                if self.units:
                    break
            if not self.units:
                raise ValueError(f"--replay: the token is for {token.test}, which is not among the models")
        self._listed: dict[int, _ArchitectureCases] = {}  # by the id of the architecture
        firsts = [_first(*unit, task) for unit in self.units for task in self.tasks]
        self._firsts = {case.id: case.subject for case in firsts}
        self._begun: set[int] = set()  # the units
        return [(model.model_type, model.given, plan, self.tasks) for model, plan in self.units]

    def zygote(self) -> Zygote:
        return Zygote(worker.work, f"{worker.__name__}:work", [*slow_imports([self.target]), *_SLOW_IMPORTS])

    def details(self) -> dict[str, Any]:
        return {"all_rows": self._is_few}

    def replay_flags(self) -> list[str]:
        flags = list(self.arguments.names)
        if self.arguments.dtype:
            flags.append(f"--dtype={','.join(self.dtypes)}")
        return flags

    def closing_lines(self) -> list[str]:
        head, *counts, total = summary_lines(
            {name: replace(tally, models=[]) for name, tally in self.tallies.items()}, self.seed, self.ranks
        )
        findings = campaign_text(self.tallies, self.seed, self.ranks, self.replay_command())
        firsts = {test: subject for test, subject in self._firsts.items() if test in self.tallies}
        audit = audit_lines(self.tallies, firsts)  # which names the skipped tests
        failed = {test: own for test, own in self.conclusions.items() if own.outcome == "failed"}
        return [findings, head, counts[0], *audit, *shortfall_lines(failed), total]

    def explore(self, earlier: list[Any]) -> None:
        self.report.data["versions"][TRANSFORMERS] = version(TRANSFORMERS)
        remaining = dict(enumerate(self.units))
        for entry in earlier:
            del remaining[entry["unit"]]
            self._begun.add(entry["unit"])
            for name, tally in entry["tallies"].items():
                self.add(name, Tally.from_json(tally), entry["unit"])
        if earlier:
            print(f"resuming after {len(earlier)} of {len(self.units)} plans", flush=True)
        with Progress(len(self.units), len(earlier), "plans") as progress:
            self.teams.share(remaining, lambda unit: self._check_unit(unit, progress))

    def pieces(self) -> int:
        return len(self.units)

    def busy_cores(self) -> int:
        """For half of the time rank 0 runs the plain model and compares, and the others wait."""
        return self.ranks // 2

    def _check_unit(self, unit: int, progress: Progress) -> None:
        (model, plan), tallies = self.units[unit], dict[str, Tally]()
        for name, tally in (test for task in self.tasks for test in self._check(model, plan, task, progress)):
            self._begun.add(unit)
            tallies[name] = tally
            self.add(name, tally, unit)
            progress.reached(
                len(self._begun),
                f"{name}: {_line(tally, self.conclusions[name])}",
                any(map(is_alarming, tally.findings)),
            )
        self.checkpoints.append({"seed": self.seed, "unit": unit, "tallies": tallies})

    def _check(
        self, model: Architecture, plan: str, task: str, progress: Progress
    ) -> Iterator[tuple[str, Tally]]:
        first = _first(model, plan, task).id
        progress.starting(first)
        if not model.has(plan):
            yield first, Tally(reasons=Counter([f"{model.model_type} has no plan for {plan}"]))
            return
        if not (listing := self._listing(model)).cases:
            yield first, copy.deepcopy(listing.tally)
            return
        for number, case in enumerate(self._cases(model, plan, task, listing)):
            tally = self._tally_of(case, progress)
            if number == 0:
                tally.cases["rejected"] += len(listing.dropped)
                tally.reasons.update(listing.dropped)
                tally.left_out.update(
                    f"layers like {layer}, of which the tiny model has none" for layer in listing.lacking
                )
            yield case.id, tally
            # A checkpoint that does not load must not keep the plan itself from being checked.
            if any(map(failed_to_load, tally.findings)) and not self.arguments.replay:
                yield case.converted().id, self._tally_of(case.converted(), progress)

    def _tally_of(self, case: ModelCase, progress: Progress) -> Tally:
        progress.starting(case.id)
        with self.remote({"test": case.id, "case": case}) as test:
            return test.tally()

    def _cases(
        self, model: Architecture, plan: str, task: str, listing: _ArchitectureCases
    ) -> list[ModelCase]:
        origin = _origin_label(model)
        base, *varied = (
            replace(case, plan=plan, task=task, option=origin).labelled(case.option) for case in listing.cases
        )
        cases = [base, *other_loadings(base, self.ranks, model.has("tp")), *varied][: self.arguments.cases]
        cases = [
            replace(case, dtype=dtype).labelled(f"dtype={dtype}" if dtype != self.dtypes[0] else "")
            for dtype in self.dtypes
            for case in cases
        ]
        if token := self.arguments.replay:
            return [case for case in (*cases, *map(ModelCase.converted, cases)) if case.id == token.test]
        return cases

    def _listing(self, model: Architecture) -> _ArchitectureCases:
        """A user's own config is checked as it is, so none of its options is varied."""
        if id(model) not in self._listed:
            told: dict[str, Any] = {}
            varies = model.given is None and self.arguments.cases != 1
            job = {
                "test": model.model_type,
                "model_type": model.model_type,
                "given": model.given,
                "varies": varies,
            }
            with self.remote(job, told.update) as test:
                tally = test.tally()
            if test.fault:  # no plan has run yet, so this is no finding
                tally = Tally(
                    reasons=Counter([f"the plain model ended in a {test.fault.kind}: {test.fault.message}"])
                )
            cases = [ModelCase(**told_case) for told_case in told.get("cases", [])]
            self._listed[id(model)] = _ArchitectureCases(
                tally, cases, told.get("dropped", []), told.get("lacking", [])
            )
        return self._listed[id(model)]


def _origin_label(model: Architecture) -> str:
    return f"config={model.origin}" if model.origin else ""


def _first(model: Architecture, plan: str, task: str) -> ModelCase:
    """The case without an option, as far as its name goes."""
    return ModelCase(model.model_type, {}, _origin_label(model), plan, task)


def _is_variant(test: str, first: str) -> bool:
    return f"{test[:-1]},".startswith(f"{first[:-1]},")


def _line(tally: Tally, conclusion: Conclusion) -> str:
    if tally.findings:
        return ", ".join(
            f"{'known' if finding.known else finding.kind} finding in {finding.op}"
            for finding in tally.findings
        )
    if conclusion.outcome != "passed":
        why = conclusion.why or "autotest itself failed"
        return f"{'not checked' if conclusion.outcome == 'skipped' else 'failed'}: {why}"
    if any(map(splits_little, tally.models)):
        return "passed, but the plan splits next to nothing"
    return "passed"
