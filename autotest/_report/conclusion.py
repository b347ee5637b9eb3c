"""The one rule for a test's outcome, which pytest and all commands follow.

*Passed* means that what the test set out to compare was compared, and was right. A test that fell short of
that fails if its author can mend it, and is skipped with the reason if the target left nothing to compare.
"""

from collections import Counter

from autotest._core.findings import STRIPED, UNJUDGED, Conclusion, Tally, is_split_class
from autotest._report.text.terminal import headline, no_gradient_text, reasons_text

BACKWARD_PASSES = ("torch.autograd.backward", "torch.autograd.grad", "torch.Tensor.backward")


def conclude(tally: Tally, *, is_generated: bool = False, needs_cases: bool = True) -> Conclusion:
    """`is_generated` says that a command made the calls up, so it is no mistake if torch rejects them.

    Without `needs_cases`, the body may make no dual call at all, and rely on its own assertions.
    """
    if tally.internal_error or not all(finding.known for finding in tally.findings):
        return Conclusion("failed", compared=bool(tally.findings or tally.cases["checked"]))
    is_empty = not (tally.cases["checked"] or tally.findings) and (needs_cases or tally.cases.total() > 0)
    if is_empty and (tally.is_unfinished or not (is_generated or tally.cases["unsupported"])):
        nothing = f"nothing was compared, so the test cannot pass: {reasons_text(tally)}"
        return Conclusion("failed", "\n".join([*_unmet_demands(tally), nothing]), compared=False)
    if is_empty:
        return Conclusion("skipped", _commonest(tally.reasons) or "it has no cases", compared=False)
    if tally.is_unfinished:
        return Conclusion("failed", f"the test did not run all its cases, so it cannot pass: {tally.stopped}")
    if unmet := _unmet_demands(tally):
        return Conclusion("failed", "\n".join(unmet))
    if tally.findings:
        known = (f"known {headline(finding)}: {finding.reason}" for finding in tally.findings)
        return Conclusion("xfailed", "; ".join(dict.fromkeys(known)))
    if why := _declined_splits(tally, is_generated) or tally.missed:
        return Conclusion("skipped", why, compared=False)
    if why := _missed_part(tally):
        return Conclusion("skipped", why)
    return Conclusion("passed")


def _commonest(reasons: Counter[str]) -> str:
    return next((reason for reason, _ in reasons.most_common(1)), "")


def _unmet_demands(tally: Tally) -> list[str]:
    """What the decorators ask for by name. A known finding excuses the gradient that it stood before."""
    unmet = [
        no_gradient_text(function, gradients)
        for function, gradients in tally.without_gradient.items()
        if gradients.auto_backward is True and not gradients.cases.get("failed")
    ]
    why = "".join(f"\n  {count} x {reason}" for reason, count in tally.not_compiled.most_common(3))
    asking = (function for function, has_asked in tally.never_compiled.items() if has_asked)
    return unmet + [f"{function} asks for check_graph, but no case was compiled:{why}" for function in asking]


def _declined_splits(tally: Tally, is_generated: bool) -> str:
    """Why no sharding was tested, if the target is the cause.

    An author has chosen each op of a test, so one declined op is enough. A command tries what it can.
    """
    results = {op: _on_splits(row) for op, row in tally.calls.items() if op not in BACKWARD_PASSES}
    declined = [op for op, seen in results.items() if seen == {"unsupported"}]
    if declined and (not is_generated or len(declined) == sum(map(bool, results.values()))):
        takes_stripes = any(
            "right" in cell
            for op in declined
            for layout, cell in tally.calls[op].items()
            if STRIPED in layout
        )
        inputs = f"every split input of {', '.join(declined)}{' but striped ones' if takes_stripes else ''}"
        example = next((why for why in tally.reasons if why.startswith(f"{declined[0]}: ")), "")
        return f"the target declined {inputs}: {example}".removesuffix(": ")
    if tally.declined_split_cases and not tally.split_cases:
        return f"the target declined every case with a split or partial input: {_commonest(tally.reasons)}"
    return ""


def _on_splits(row: dict[str, dict[str, int]]) -> set[str]:
    """What became of an op's calls with split inputs. Striped ones are rare, and vouch for no others."""
    split = [layout for layout in row if is_split_class(layout)]
    usual = [layout for layout in split if STRIPED not in layout]
    return {result for layout in usual or split for result in row[layout]}


def _missed_part(tally: Tally) -> str:
    """What could have been compared beside the forward calls that were, and never was."""
    for function, gradients in tally.without_gradient.items():
        # "auto" asks for a gradient where both sides have one. A target may well have no backward.
        if any(why.startswith(UNJUDGED) for why in gradients.reasons):
            return f"forward was right, but {no_gradient_text(function, gradients)}"
    for op, error in tally.never_compared.items():
        return f"{op} was never compared: the reference raised each time, and the body caught it: {error}"
    if tally.never_compiled:
        return f"eager mode was right, but no case was compiled: {_commonest(tally.not_compiled)}"
    return ""
