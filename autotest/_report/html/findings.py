"""The page's findings, in groups and in order, with their pictures and scripts."""

import functools
import json
import re
from pathlib import Path
from typing import Any

from autotest._core.findings import KINDS, SCRIPT, SILENT_KINDS, Cause
from autotest._oracle.evidence.outline import outline
from autotest._report.stored.reading import Json, classes_of, showing_again
from autotest._report.text.causes import reach_of
from autotest.placement import Layout, Placement, members
from autotest.sbp import Sbp, broadcast

_LONGEST_SCRIPT = 200_000  # bytes; a longer one is mostly the values of a tensor that did not shrink
_OPTIONS = re.compile(r",(?!generate[],]).*\]$")  # in a model's test, after its plan and task
_SPLIT = re.compile(r"S\((\d+)(?:, stripes=(\d+))?\)")


def result_of(finding: Json) -> str:
    return "silent" if finding["kind"] in SILENT_KINDS else "loud"


def is_of_op(finding: Json, test: Json) -> bool:
    """Whether it is about a call in some layout, and not about a model's layer or a user's script."""
    return not (finding["of_model"] or test["run"])


def finding_groups(tests: list[Json], folder: Path) -> list[Json]:
    """An op's findings of one kind, layout class and cause are a group. Any other finding is one by itself.

    A script's findings keep their order, which is that of cause and effect.
    """
    groups: dict[str, Json] = {}
    for test in tests:
        for number, finding in enumerate(test["findings"]):
            op, kind, of_op = finding["op"], finding["kind"], is_of_op(finding, test)
            cause = (finding.get("cause") or {}).get("id")
            place = [finding["layout_class"]] if of_op else [test["id"], str(number)]
            key = Cause.id_of(op, kind, *place, cause or "")
            fresh = {"key": key, "op": None if op == SCRIPT else op, "kind": kind, "cause": cause}
            fresh |= {"layout": finding["layout_class"] if of_op else None, "result": result_of(finding)}
            group = groups.setdefault(
                key, fresh | {"known": True, "seen_in": [], "tests": [], "findings": []}
            )
            group["known"] &= bool(finding.get("known"))
            if of_op:
                group["seen_in"] = sorted({*group["seen_in"], *classes_of(finding)})
            group["tests"] += [test["id"], *(other["id"] for other in showing_again(finding, tests))]
            inputs = [_input(json.dumps(given)) for given in finding.get("inputs", [])]
            more = {"op": group["op"], "test": test["id"], "is_first": number == 0, "inputs": inputs}
            more["place"] = _OPTIONS.sub("]", test["id"]) if finding["of_model"] else op
            group["findings"].append({**finding, **more, **_script(finding, folder)})
    if any(test["run"] for test in tests):
        return list(groups.values())
    return _as_in_terminal(list(groups.values()))


def _as_in_terminal(groups: list[Json]) -> list[Json]:
    """The causes that reach furthest, and then the groups without one. The page parts silent from loud."""
    places: dict[str, list[tuple[str, str, bool]]] = {}
    for group in groups:
        places.setdefault(group["cause"], []).extend(
            (finding["test"], group["op"] or SCRIPT, finding["of_model"])
            for finding in group["findings"]
            if not finding.get("known")
        )
    reach = {cause: len(reach_of(own)) for cause, own in places.items() if cause}

    def order(group: Json) -> tuple[Any, ...]:
        kind = KINDS.index(group["kind"]) if group["kind"] in KINDS else len(KINDS)
        cause = not group["cause"], -reach.get(group["cause"], 0), group["cause"] or ""
        # Within a cause, a model's findings stay together, with the first divergence first.
        place = (
            ("", 0, "")
            if group["cause"] and not group["layout"]
            else (group["op"] or "", kind, group["layout"] or "")
        )
        return *cause, group["known"], group["result"] != "silent", *place

    return sorted(groups, key=order)


@functools.lru_cache(maxsize=1024)
def _input(encoded: str) -> Json:
    """An input, with who holds what around the end of its first shard, if we know its layout."""
    tensor = json.loads(encoded)
    try:
        layout = Layout(Placement("cpu", tensor["placement"]), tuple(map(_sbp, tensor["sbp"])))
        first = layout.indices(tensor["shape"], next(iter(members(layout.placement))))
    except (KeyError, IndexError, ValueError):
        return tensor
    centre = [len(held) if len(held) < size else 0 for held, size in zip(first, tensor["shape"], strict=True)]
    return outline(tensor["shape"], layout, centre) | tensor


def _sbp(text: str) -> Sbp:
    """The sbp as far as it decides which elements a rank holds. A term of a partial tensor has them all."""
    if match := _SPLIT.fullmatch(text):
        return Sbp("split", int(match[1]), stripes=int(match[2] or 1))
    if text == "B" or text.startswith("P("):
        return broadcast
    raise ValueError(text)


def _script(finding: Json, folder: Path) -> Json:
    if not (repro := finding.get("repro")):
        return {}
    for path in (Path(repro), folder / repro):
        try:
            if path.suffix == ".py" and path.is_file():
                if path.stat().st_size > _LONGEST_SCRIPT:
                    return {"script_note": "The script is too long to show here."}
                return {"script": path.read_text(encoding="utf-8", errors="replace")}
        except OSError:
            continue
    return {"script_note": "The script could not be read when this page was written."}
