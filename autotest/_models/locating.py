"""Make the parallel model, and find the plain model's weights in it."""

from collections.abc import Callable
from functools import partial

import torch

from autotest._models.copies import Template
from autotest._models.judging import Judge
from autotest._models.lockstep import Lockstep
from autotest._models.observations import PARAMETER
from autotest._models.parallel import Parallel
from autotest._models.probing import Elements, Probing
from autotest._models.rows import RIGHT, WRONG, Row

Plan = Callable[[torch.nn.Module], Parallel]


def parallelized(ranks: Lockstep, judge: Judge, template: Template, plan: Plan) -> tuple[Parallel, list[Row]]:
    """Returns the rows of the parameters too. If their names do not lead to all of them, it probes.

    The plan then runs on the true weights once more, last of all, since it may keep things such as a
    pipeline's schedule for the step.
    """

    def made() -> Parallel:
        model = template.copy_of_rank_0(ranks.link)
        return ranks.in_parallel("parallelize", partial(plan, model))

    def is_open(row: Row) -> bool:
        is_due = row.status == WRONG or (row.status != RIGHT and row.name in template.trainable)
        is_due = is_due and row.kind != "dtype"
        return is_due and not judge.layouts.leaves_out(row.name) and not judge.layouts.of(row.name)

    parallel = made()
    by_name = judge.weights(PARAMETER, parallel.weights)
    if not any(
        ranks.share("the need to probe", any(map(is_open, by_name)) or bool(parallel.extra())).values()
    ):
        return parallel, by_name
    found, failure = _probed(ranks, template, plan)
    if failure:
        for row in filter(is_open, by_name):
            row.note += f"\nparallelize ran again to show where the weights go, and raised {failure}"
        return parallel, by_name
    del parallel
    parallel = made()
    everyone = ranks.share("the weights that probing found", list(found)).values()
    parallel.probed = {name: found.get(name, []) for names in everyone for name in names}
    by_probe = judge.weights(PARAMETER, parallel.weights)
    # A name that leads to the right values settles it, unless the probe does too: it also knows about zeros.
    named = {template.first_name[row.name] for row in by_name if row.status == RIGHT}
    better = [
        row.name
        for row in by_probe
        if not judge.layouts.of(row.name)
        and (row.name not in named or (row.status == RIGHT and not row.missing))
    ]
    better = ranks.share("the weights that are taken as probed", better)[0]
    parallel.probed = {name: each for name, each in parallel.probed.items() if name in better}
    parallel.rename_modules(found)
    return parallel, judge.weights(PARAMETER, parallel.weights)


def _probed(ranks: Lockstep, template: Template, plan: Plan) -> tuple[dict[str, list[Elements]], str]:
    """What this rank holds, or else the error that the plan raised on any rank."""
    probing = Probing(template)

    def probe(digit: int) -> None:
        probing.read(digit, plan(probing.probe(digit)).parameters())

    for digit in range(probing.digits):
        if failure := ranks.try_in_parallel("parallelize", partial(probe, digit)):
            return {}, failure
    return probing.found(), ""
