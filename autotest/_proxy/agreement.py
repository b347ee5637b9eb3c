"""After a call of the user's code, the ranks agree on which of its parts both sides have."""

from typing import TYPE_CHECKING, Any

import torch

from autotest._oracle.results import RESULT, SCALAR
from autotest._program.parts import Form, form_of, is_frozen
from autotest._proxy.calls import DualCall
from autotest._proxy.values import frozen

if TYPE_CHECKING:
    from autotest._proxy.custom_calls import CustomCall


def _needs_meeting(call: "CustomCall") -> bool:
    """Whether the target has a say in what is compared. All ranks answer alike, from the reference."""
    nests = (Form.LEAF, Form.SEQUENCE, Form.MAPPING)
    return bool(
        call.objects
        or call.write_back.pairs
        or call.write_back.endless
        or any(value not in call.new or vars(value.reference) for value in call.made.values())
        or any(form_of(type(node)) not in nests for node in call.returned.found.values())
        or not all(_is_fixed(node) for path, node in call.changes.after.found.items() if path != " kwargs")
    )


def agree_on_parts(call: "CustomCall", ok: bool) -> bool:
    """The ranks settle which keys count, as the one that judges may be outside the placement."""
    recorder, index = call.recorder, call.index
    expected, actual = recorder.trace.expected[index], recorder.trace.seen.actual[index]
    unmatched = [key for key in expected if key not in actual and not key.startswith(RESULT)]
    others = [[path, _first_path(call, call.seen[path][0])] for path in call.others] if ok else []
    pairs = call.write_back.pairs
    missing = [at for at, key in enumerate(pairs) if not ok or call.partners.get(key) is None]
    own = {"unmatched": unmatched, "others": others, "missing": missing}
    if not _needs_meeting(call):
        if ok and recorder.holds(index):
            _record_others(call, others)
        return DualCall.agree(call, ok)
    if (replies := recorder.meet(index, ok, own)) is None:
        return False
    _record_others(call, [each for reply in replies.values() for each in reply["others"]])
    _drop(call, set.intersection(*(set(reply["unmatched"]) for reply in replies.values())))
    for at, (key, pair) in enumerate(pairs.items()):
        pair.target = call.partners.get(key) if ok else None
        pair._is_lost = any(at in reply["missing"] for reply in replies.values())
    return True


def _first_path(call: "CustomCall", tensor: torch.Tensor) -> str:
    return next(survey.paths[id(tensor)] for survey in call.surveys if id(tensor) in survey.paths)


def _record_others(call: "CustomCall", others: list[list[str]]) -> None:
    trace = call.recorder.trace
    for path, first in {each[0]: each[1] for each in others}.items():
        due = next(survey.found[first] for survey in call.surveys if first in survey.found)
        trace.expected[call.index][RESULT + path] = frozen(due)
        value = call.known(due)
        tensor = call.seen[path][1] if path in call.seen else value and value.target
        if tensor is not None and call.recorder.holds(call.index):
            trace.seen.actual[call.index][RESULT + path] = call.recorder.read(tensor)


def _drop(call: "CustomCall", keys: set[str]) -> None:
    """The reference's private state, and what lies within a mismatch, has nothing to be compared with."""
    expected = call.recorder.trace.expected[call.index]
    dropped = [value for value in call.new if value.key in keys]
    for key in {value.key for value in dropped} | {key for key in keys if key.startswith(SCALAR)}:
        del expected[key]
    for value in dropped:
        value.lost, value.snapshot = True, None
        del call.recorder.by_reference[id(value.reference)]
    if dropped:
        call.made = {path: value for path, value in call.made.items() if value not in dropped}
        call.new = [value for value in call.new if value not in dropped]
        call.keep_results()


def _is_fixed(node: Any) -> bool:
    """Whether no call can put anything into it."""
    if isinstance(node, torch.Tensor):
        return not vars(node)
    return form_of(type(node)) is Form.LEAF or is_frozen(node)
