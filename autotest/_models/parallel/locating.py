"""Make the parallel model, and find the plain model's weights in it."""

from collections.abc import Callable
from functools import partial

import torch

from autotest._compare.assembling.layouts import Layouts
from autotest._compare.rows import Row
from autotest._models.lockstep import Lockstep
from autotest._models.parallel.model import ParallelModel
from autotest._models.parallel.probing import Probing
from autotest._models.template import Template
from autotest._recording.capture.pieces import Elements
from autotest._recording.format import Status

Plan = Callable[[torch.nn.Module], ParallelModel]


class PlanDeclined(Exception):
    """All ranks raise it together, if the plan raises an error for weights that the user has not given it."""


class Locator:
    """It serves all runs of one check, so that it probes at most once."""

    def __init__(self, ranks: Lockstep, plan: Plan, layouts: Layouts, may_thaw: bool) -> None:
        """With `may_thaw`, a frozen weight has to be found too, since the user's step may train it."""
        self._ranks, self._plan, self._layouts, self._may_thaw = ranks, plan, layouts, may_thaw
        self._found: dict[str, list[Elements]] | None = None
        self.remarks: dict[str, str] = {}  # on rank 0: by weight, why it could not be looked for

    def parallelized(
        self, template: Template, judge: Callable[[ParallelModel], list[Row]], is_given: bool
    ) -> ParallelModel:
        """`judge` gives rank 0 the rows of a model's parameters. Its last call is for the model returned.

        If the names do not lead to all weights, it probes. The plan then runs on the real weights once more,
        last of all, since it may keep things such as a pipeline's schedule for the step.
        """
        ranks, layouts = self._ranks, self._layouts

        def is_open(row: Row) -> bool:
            is_needed = row.name in template.trainable or self._may_thaw
            is_due = row.status == Status.WRONG or (row.status != Status.RIGHT and is_needed)
            return (
                is_due
                and row.kind != "dtype"
                and not layouts.leaves_out(row.name)
                and not layouts.of(row.name)
            )

        by_name = judge(parallel := self._made(template, is_given))
        if not any(
            ranks.share("the need to probe", any(map(is_open, by_name)) or bool(parallel.extra())).values()
        ):
            return parallel
        if self._found is None and (failure := self._probe(template)):
            remark = f"parallelize ran again to show where the weights go, and raised {failure}"
            self.remarks = {row.name: remark for row in by_name if is_open(row)}
            return parallel
        del parallel
        parallel, found = self._made(template, is_given), self._found or {}
        everyone = ranks.share("the weights that probing found", list(found)).values()
        parallel.probed = {name: found.get(name, []) for names in everyone for name in names}
        # A name that leads to the right values settles it, unless the probe does too, which knows zeros.
        named = {template.first_name[row.name] for row in by_name if row.status == Status.RIGHT}
        better = [
            row.name
            for row in judge(parallel)
            if not layouts.of(row.name)
            and (row.name not in named or (row.status == Status.RIGHT and not row.missing))
        ]
        better = ranks.share("the weights that are taken as probed", better)[0]
        parallel.probed = {name: parts for name, parts in parallel.probed.items() if name in better}
        parallel.rename_modules(found)
        judge(parallel)
        return parallel

    def _made(self, template: Template, is_given: bool) -> ParallelModel:
        model, made = template.copy_of_rank_0(self._ranks.link), []
        if is_given:
            return self._ranks.in_parallel("parallelize", partial(self._plan, model))
        if failure := self._ranks.try_in_parallel("parallelize", lambda: made.append(self._plan(model))):
            raise PlanDeclined(failure)
        return made[0]

    def _probe(self, template: Template) -> str:
        """Learn what this rank holds. Returns the error that the plan raised on any rank, if it did."""
        probing = Probing(template)

        def probe(digit: int) -> None:
            probing.read(digit, self._plan(probing.probe(digit)).parameters())

        for digit in range(probing.digits):
            if failure := self._ranks.try_in_parallel("parallelize", partial(probe, digit)):
                return failure
        self._found = probing.found()
        return ""
