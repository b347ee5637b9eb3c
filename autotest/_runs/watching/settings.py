"""All ranks must use the same settings of the optimizer."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from autotest._core.findings import name_ranks
from autotest._runs.sightings import Sighting, Stage, named, sighting
from autotest._runs.steps import Step
from autotest._runs.watching.layout import Layout


def show(value: Any) -> str:
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def unequal_settings(step: Step, layout: Layout) -> Iterator[tuple[Sighting, list[str]]]:
    """With the keys of the weights that they are for.

    Stages of a pipeline have other weights, and so may have other groups. They must share some value.
    """
    owns = {rank: own for rank, own in step.ranks.items() if own.settings}
    first = next(iter(owns.values()), None)
    if first is None or all(
        own.settings == first.settings and own.optimizers == first.optimizers for own in owns.values()
    ):
        return
    by_weight: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    by_class: dict[tuple[str, str], dict[int, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for rank, own in owns.items():
        for key, settings in own.settings.items():
            for name, value in settings.items():
                by_class[own.optimizers[key], name][rank].setdefault(show(value), key)
                if not layout.is_pipeline or layout.has_copies((key, rank)):
                    by_weight[name, key][rank] = show(value)
    wrong: dict[str, dict[str, dict[int, str]]] = defaultdict(dict)
    for (name, key), values in by_weight.items():
        if len(set(values.values())) > 1:
            wrong[name][key] = values
    for (_, name), used in by_class.items():
        if (
            name not in wrong
            and len(used) > 1
            and not set.intersection(*map(set, used.values()))
            and name != "weight_decay"
        ):
            key = next(iter(list(used.values())[-1].values()))
            wrong[name][key] = {rank: " and ".join(values) for rank, values in used.items()}
    for name, weights in wrong.items():
        key, values = next(iter(weights.items()))
        ranks = defaultdict(list)
        for rank, value in values.items():
            ranks[value].append(rank)
        head = f"in step {step.number}, the optimizer's {name} for {named(key)} differs between the ranks"
        details = "; ".join(f"{value} on {name_ranks(own)}" for value, own in ranks.items())
        advice = "every rank must step the scheduler, and derive its settings from the same numbers"
        yield (
            sighting(
                step.number, Stage.OPTIMIZER, "optimizer", key, values, head, f"it is {details}", advice
            ),
            list(weights),
        )
