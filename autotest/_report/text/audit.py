"""The summary of `autotest models`."""

import textwrap
from collections.abc import Iterable, Mapping

from autotest._core.findings import Tally
from autotest._report.text.layers import coverage_text, splits_little, summary_of_models

_IN_FULL = 8  # tests, beyond which they are only counted


def _listed(title: str, names: Iterable[str]) -> list[str]:
    text = ", ".join(names)
    return (
        textwrap.wrap(f"{title}: {text}", 110, subsequent_indent="  ", break_long_words=False) if text else []
    )


def audit_lines(tallies: Mapping[str, Tally], firsts: Mapping[str, str]) -> list[str]:
    """`firsts` has the plan and task of each test that is the first of its model, plan and task."""
    lines = []
    for plan in dict.fromkeys(firsts.values()):
        own = [tallies[test] for test, first in firsts.items() if first == plan and test in tallies]
        lines.append(
            f"{plan}: {sum(bool(tally.cases['checked']) for tally in own)} of {len(own)} models were checked"
        )
    unchecked = {
        test: tally for test, tally in tallies.items() if not tally.cases["checked"] and not tally.findings
    }
    lines += [
        f"not checked: {test}: {next(iter(tally.reasons), tally.stopped)}"
        for test, tally in unchecked.items()
        if test in firsts or len(unchecked) <= _IN_FULL
    ]
    if len(unchecked) > _IN_FULL and (others := len(unchecked.keys() - firsts.keys())):
        lines.append(f"not checked: {others} case(s) with an option changed; the report says why")
    lines += [
        f"not compared in {test}: {what}"
        for test in firsts
        if test in tallies
        for what in tallies[test].left_out
    ]
    models = [(test, model) for test, tally in tallies.items() for model in tally.models]
    if len(models) <= _IN_FULL:
        lines += [f"{test}: {coverage_text(model)}" for test, model in models if model["passed"]]
        return lines + [
            line.strip()
            for line in summary_of_models([model for _, model in models])
            if "not compared" in line
        ]
    whole = [test for test, model in models if test in firsts and splits_little(model)]
    partly = {
        test
        for test, model in models
        if model["passed"] and any(row["status"] == "not compared" for row in model["layers"])
    }
    if partly:
        lines.append(
            f"in {len(partly)} test(s) that passed, some inner tensors were not compared; "
            "the report names them"
        )
    return lines + _listed("the plan splits next to nothing in", whole)
