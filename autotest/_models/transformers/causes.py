"""Tell which findings of different architectures have the same cause."""

import inspect
import re
from typing import Any

from transformers.distributed.parallel_utils import ALL_PARALLEL_STYLES

from autotest._compare.symptoms import MissingReduction, Scaled, Symptom
from autotest._core.disk import package_path
from autotest._core.findings import SILENT_KINDS, Cause, Finding
from autotest._engine.error_signature import error_signature, without_numbers
from autotest._models.transformers.cases import ModelCase
from autotest._models.transformers.whole_text import Mismatch
from autotest._recording.capture.names import in_any_layer

_REFUSAL = r"divisible|evenly|must divide"


def is_refusal(finding: Finding) -> bool:
    """Whether transformers said on purpose, while loading, that the sizes do not suit the plan."""
    is_deliberate = (
        finding.error_type in ("ValueError", "NotImplementedError") and finding.op == "parallelize"
    )
    return is_deliberate and bool(re.search(_REFUSAL, finding.message))


def _style(model: Any, case: ModelCase, name: str) -> str | None:
    """The style that the plan gives this module or weight."""
    used = case.distributed(2)
    plans = [
        plan for plan in ("ep", "tp", "fsdp") if f"{plan}_size" in used and used.get(f"{plan}_plan") != {}
    ]
    names = [name, name.rpartition(".")[0]] if name in dict(model.named_parameters()) else [name]
    rules = [getattr(model, f"{plan}_plan") or {} for plan in plans]
    return next((rule[key] for rule in rules for key in map(in_any_layer, names) if key in rule), None)


def _source(style: str | None) -> str | None:
    if style not in ALL_PARALLEL_STYLES:
        return None
    kind = type(ALL_PARALLEL_STYLES[style])
    return f"{package_path(inspect.getfile(kind))}:{inspect.getsourcelines(kind)[1]}"


def _how_wrong(finding: Finding, symptom: Symptom | None, is_weight: bool) -> str:
    if isinstance(symptom, MissingReduction):
        return "is one rank's term of a sum"
    if isinstance(symptom, Scaled):
        return f"is {symptom.rounded} times what it should be" if is_weight else "is scaled"
    return {
        "shape": "has a wrong shape",
        "dtype": "has a wrong dtype",
        "replica": "differs between ranks",
    }.get(finding.kind, "is wrong")


def cause_of_shared(mismatch: Mismatch, model: Any) -> Cause:
    """A fault that needs no plan goes by what it takes to show, and by the module in which it does."""
    modules = dict(model.named_modules())
    place = in_any_layer(mismatch.op).rpartition("*.")[2] if mismatch.op in modules else "the logits"
    summary = f"without any plan, {mismatch.way} changes the result, first in {place}"
    return Cause(Cause.id_of(summary), summary)


def cause_of(
    finding: Finding, symptom: Symptom | None, case: ModelCase, model: Any, is_in_cache: bool
) -> Cause | None:
    """A wrong number goes by the plan's style for its place and by how it is wrong; an error by its text."""
    style = _style(model, case, finding.op)
    if finding.kind in SILENT_KINDS:
        is_weight = finding.op in dict(model.named_parameters())
        subjects = {
            (True, True): "the gradient of a weight",
            (True, False): "a weight",
            (False, True): "the gradient that leaves a module",
        }
        subject = subjects.get((is_weight, finding.kind == "gradient"), "the output of a module")
        subject = "the cache of a module" if is_in_cache else subject
        place = f"with the style {style}" if style else "for which the plan has no rule"
        summary = f"{subject} {place} {_how_wrong(finding, symptom, is_weight)}"
        return Cause(Cause.id_of(summary), summary, None, style, _source(style))
    if not (signature := error_signature(finding)):
        return None
    summary = re.split(r"(?<=[a-z\]])\. ", without_numbers(signature))[0][:200]
    places = re.findall(r"^  at (.+):(\d+)$", finding.message, re.MULTILINE)
    source = f"{package_path(places[-1][0])}:{places[-1][1]}" if places else None
    return Cause(Cause.id_of(summary), summary, None, style, source)
