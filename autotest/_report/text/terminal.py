"""Findings and counts as text."""

import shlex
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence

from autotest._core.findings import (
    BACKWARD_KEYS,
    BY_NUMPY,
    CASE_KEYS,
    LAYOUT_KEYS,
    NO_GRADIENT,
    SHAPES_ONLY,
    SILENT_KINDS,
    Conclusion,
    Finding,
    Gradients,
    References,
    Tally,
    add_references,
    in_order,
    name_ranks,
    without_numpy,
)
from autotest._report.text.causes import by_cause, group_lines, strategy_text
from autotest._report.text.layers import layers_text, summary_of_models
from autotest._report.text.ranks import devices_text

_IN_FULL = 8  # findings of a command, beyond which each takes one line
_LONGEST_REASON = 700
_NAMED = 20  # ops, in a line of the summary


def headline(finding: Finding) -> str:
    return f"{finding.kind} finding in {finding.op} on {name_ranks(finding.ranks)}"


def is_alarming(finding: Finding) -> bool:
    return not finding.known and finding.kind != "error"


def finding_text(
    finding: Finding, seed: int, size: int, command: Sequence[str], option: str = "--autotest-replay"
) -> str:
    """`command` runs the finding's test, and takes a token after `option`."""
    rows = [("helper", finding.context), ("call", finding.call)]
    for number, tensor in enumerate(finding.inputs):
        layout = f"[{', '.join(tensor.sbp)}] ({', '.join(tensor.classes)}) on ranks {tensor.placement}"
        rows.append((f"input {number}", f"{tensor.dtype} {tuple(tensor.shape)} {layout}"))
    rows.append(("seen in", ", ".join(finding.seen_in) if finding.inputs else ""))
    if cause := finding.cause:
        rows += [("cause", f"{cause.summary} ({cause.id})"), ("strategy", strategy_text(cause))]
        rows.append(("source", cause.source or ""))
    if finding.earlier_cases:
        rows.append(
            (
                "note",
                f"it depends on earlier calls, in {finding.earlier_cases} case(s) that replay runs first",
            )
        )
    if finding.reproduces is False:
        rows.append(("note", "it did not reproduce when its case ran again, so it is not shrunk"))
    rows.append(("seed", str(seed)))
    if finding.replay:
        rows.append(("replay", shlex.join([*command, f"{option}={finding.replay}"])))
    if finding.repro:
        rows.append(
            (
                "script",
                shlex.join(
                    ["torchrun", "--nproc_per_node", str(finding.script_ranks or size), finding.repro]
                ),
            )
        )
    elif finding.no_script:
        rows.append(("no script", finding.no_script))
    details = [f"{name + ':':<9} {text}" for name, text in rows if text]
    return "\n".join([headline(finding), textwrap.indent("\n".join([finding.message, *details]), "  ")])


def failure_text(tally: Tally, seed: int, size: int, command: Sequence[str]) -> str:
    new = [
        finding_text(finding, seed, size, command)
        for finding in in_order(tally.findings)
        if not finding.known
    ]
    known = [f"known: {headline(finding)}: {finding.reason}" for finding in tally.findings if finding.known]
    layers = [text for text in map(layers_text, tally.models) if text][: len(new)]
    counts = [f"cases: {counts_text(tally.cases, CASE_KEYS)}", *_backward_lines([tally]), tally.stopped]
    return "\n\n".join([*new, *layers, *known, "\n".join(filter(None, counts))])


def campaign_text(tallies: Mapping[str, Tally], seed: int, size: int, command: Sequence[str]) -> str:
    """A command's new findings, silent ones first. Many are grouped by cause, or else by op and kind."""
    new = [finding for tally in tallies.values() for finding in tally.findings if not finding.known]
    new = in_order(sorted(new, key=lambda each: (each.op, each.kind, len(each.layout_class))))
    tests = {
        id(finding): test for test, tally in tallies.items() for finding in tally.findings if finding.of_model
    }
    lines, causes = [], by_cause(tallies)
    if len(new) <= _IN_FULL:
        for finding in new:
            text = finding_text(finding, seed, size, command, "--replay")
            lines += ["", f"{tests[id(finding)]}: {text}" if id(finding) in tests else text]
        if all(len(group.reach) == 1 for group in causes):
            return "\n".join([*lines, ""])
        new = []
    for silent, title in ((True, "Silently wrong"), (False, "Loud")):
        groups: dict[tuple[str, str], list[str]] = {}
        for finding in new:
            if (finding.kind in SILENT_KINDS) == silent and not finding.cause:
                places = (
                    [tests[id(finding)]] if id(finding) in tests else [finding.layout_class, *finding.seen_in]
                )
                groups.setdefault((finding.op, finding.kind), []).extend(places)
        caused = [line for group in causes if group.is_silent == silent for line in group_lines(group)]
        lines += ["", f"{title}:", *caused] if groups or caused else []
        if groups and caused:
            lines.append("  No cause is known for these:")
        lines += [
            f"  {op:<44} {kind:<9} {', '.join(dict.fromkeys(seen))}" for (op, kind), seen in groups.items()
        ]
    return "\n".join([*lines, ""])


def tally_line(tally: Tally) -> str:
    kinds = Counter("known" if finding.known else finding.kind for finding in tally.findings)
    found = f"; findings: {counts_text(kinds, list(kinds))}" if kinds else ""
    found += f"; {tally.stopped}" if tally.stopped else ""
    if not tally.cases.total() and tally.reasons:
        return next(iter(tally.reasons)) + found
    backward = tally.backward
    if not backward.cases:
        return counts_text(tally.cases, CASE_KEYS) + found
    return f"forward: {counts_text(tally.cases, CASE_KEYS)}; backward: {backward_text(backward)}{found}"


def counts_text(counts: Counter[str], keys: Sequence[str]) -> str:
    return ", ".join(f"{counts[key]} {key}" for key in keys)


def backward_text(gradients: Gradients) -> str:
    """The rarer counts are left out when they are zero."""
    keys = [key for key in BACKWARD_KEYS if key in CASE_KEYS or key in gradients.cases]
    return counts_text(Counter(gradients.cases), keys).replace("_", " ")


def no_gradient_text(function: str, gradients: Gradients) -> str:
    """Why a decorated function compared no gradient, and what its author can do."""
    reasons = [f"  {count} x {why}" for why, count in Counter(gradients.reasons).most_common(3)]
    if gradients.auto_backward is True:
        head = f"{NO_GRADIENT}, although {function} has auto_backward=True:"
        return "\n".join([head, *(reasons or ["  no case came as far as its backward pass"])])
    advice = "If only forward is meant, give auto_backward=False, or draw inputs with requires_grad=False."
    return "\n".join([f"{NO_GRADIENT}, although the inputs of {function} need gradients:", *reasons, advice])


def _backward_lines(tallies: Sequence[Tally]) -> list[str]:
    total = Gradients()
    for tally in tallies:
        total.add(tally.backward)
    return [f"backward: {backward_text(total)}"] if total.cases else []


def _gap_lines(tallies: Mapping[str, Tally]) -> list[str]:
    """The tests that compared no gradient, each with its commonest reason, and all else that was left out."""
    lacking = {
        test: Counter(gradients.reasons)
        for test, tally in tallies.items()
        for gradients in tally.without_gradient.values()
        if gradients.reasons
    }
    lines = [f"  {test}: {reasons.most_common(1)[0][0]}" for test, reasons in lacking.items()]
    if len(lines) > _NAMED:
        lines[_NAMED:] = [f"  and {len(lines) - _NAMED} more, which the report names"]
    never = [
        f"{op} was never compared in {test}, whose body caught the reference's {error}"
        for test, tally in tallies.items()
        for op, error in tally.never_compared.items()
    ]
    never += [f"not compared in {test}: {what}" for test, tally in tallies.items() for what in tally.left_out]
    heading = [f"{NO_GRADIENT} in {len(lacking)} test(s):"] if lacking else []
    return heading + lines + never


def shortfall_lines(conclusions: Mapping[str, Conclusion]) -> list[str]:
    """The tests that compared less than they set out to, each with the reason."""
    lines = []
    for outcome in ("skipped", "failed"):
        own = [
            f"{outcome}: {test}: {textwrap.shorten(conclusion.why, _LONGEST_REASON)}"
            for test, conclusion in conclusions.items()
            if conclusion.outcome == outcome and conclusion.why
        ]
        if len(own) > _NAMED:
            own[_NAMED:] = [f"{outcome}: {len(own) - _NAMED} more, which the report names"]
        lines += own
    return lines


def reasons_text(tally: Tally) -> str:
    reasons = [f"  {count} x {reason}" for reason, count in tally.reasons.most_common(3)]
    return "\n".join([counts_text(tally.cases, CASE_KEYS), *reasons, *filter(None, [tally.stopped])])


def _reference_lines(tallies: Sequence[Tally]) -> list[str]:
    """A pass must not look like NumPy's where it is torch's."""
    if all(tally.reference != "numpy" for tally in tallies):
        return []
    counts: References = {}
    for tally in tallies:
        add_references(counts, tally.references)
    calls = [row[BY_NUMPY] for row in counts.values() if BY_NUMPY in row]
    lines = [f"judged against NumPy: {sum(calls)} calls of {len(calls)} ops; gradients are torch's"]
    for in_part, title in ((False, "judged against torch instead"), (True, "in part against torch")):
        if ops := [op for op in without_numpy(counts) if (BY_NUMPY in counts[op]) == in_part]:
            more = f" and {len(ops) - _NAMED} more, which the report names" if len(ops) > _NAMED else ""
            lines.append(f"{title}: {', '.join(ops[:_NAMED])}{more}")
    return lines


def _shapes_only_lines(tallies: Sequence[Tally]) -> list[str]:
    counts = [tally.shapes_only for tally in tallies if tally.shapes_only]
    return [f"{SHAPES_ONLY}: {sum(counts)} checked case(s) of {len(counts)} test(s)"] if counts else []


def _compiled_lines(tallies: Sequence[Tally]) -> list[str]:
    counts = Counter[str]()
    for tally in tallies:
        counts.update(tally.compiled)
    without = sum(bool(tally.compiled) and not tally.compiled.total() for tally in tallies)
    text = ", ".join(f"{count} with {backend}" for backend, count in counts.items())
    if without:
        text += f"; none in {without} test(s)"
    return [f"compiled cases: {text}"] if counts else []


def summary_lines(by_test: Mapping[str, Tally], seed: int, size: int) -> list[str]:
    tallies = list(by_test.values())
    cases = sum((tally.cases for tally in tallies), Counter[str]())
    layouts = sum((tally.layouts for tally in tallies), Counter[str]())
    findings = [finding for tally in tallies for finding in tally.findings]
    known = sum(finding.known for finding in findings)
    stopped = sum(bool(tally.stopped) for tally in tallies)
    targets = ", ".join(sorted({f"{tally.target} {tally.version}" for tally in tallies if tally.target}))
    devices = next((tally.devices for tally in tallies if tally.devices), {})
    return [
        f"{targets + ' on ' if targets else ''}{size} ranks, seed {seed}",
        *([devices_text(devices)] if devices.get("type", "cpu") != "cpu" or devices.get("shared") else []),
        f"cases: {counts_text(cases, CASE_KEYS)}",
        *_backward_lines(tallies),
        f"layouts of inputs: {counts_text(layouts, LAYOUT_KEYS)}",
        *_gap_lines(by_test),
        *([f"stopped early: {stopped} test(s)"] if stopped else []),
        *_shapes_only_lines(tallies),
        *_reference_lines(tallies),
        *_compiled_lines(tallies),
        *summary_of_models([model for tally in tallies for model in tally.models]),
        f"findings: {len(findings) - known} new, {known} known",
    ]
