"""The fast check that settles a clean case with one exchange.

Each rank compares its shards with the matching slices of the reference. It tells the others whether it
saw a difference, and sends only what it cannot check alone: checksums of replicas and pending terms.
"""

import zlib
from typing import Any

import torch

from autotest._oracle.evidence.trace import Trace, raw_bytes, tensor_from_json, tensor_to_json
from autotest._oracle.tensors.assembly import reduced, size_of_terms
from autotest._oracle.tensors.closeness import Strictness, differing, identical
from autotest._oracle.tensors.results import is_number_key
from autotest._program.replay import shard
from autotest._program.steps import Call
from autotest.placement import members, share_of
from autotest.sbp import Sbp

_MOST_SENT = 1 << 20  # elements of a term; a larger one goes to rank 0 alone, with the rest


def summarise(trace: Trace, rank: int, strictness: Strictness) -> dict[str, Any] | None:
    """What the others need to clear this rank's results, or None if something differs."""
    if any(event.kind != "detached" for event in trace.seen.events):
        return None
    summary = {}
    for index, step in enumerate(trace.program):
        if not isinstance(step, Call) or index in trace.skipped or rank not in members(step.placement):
            continue
        expected, actual = trace.expected[index], trace.seen.actual[index]
        if step.op.compare or actual.keys() != expected.keys():
            return None
        for key, piece in actual.items():
            due = expected[key]
            layout, local = piece.layout, piece.local
            alike = piece.shape == due.shape and piece.dtype == due.dtype == local.dtype
            share = share_of(layout, tuple(piece.shape), rank)
            if not (alike and layout.placement == step.placement and share and local.shape == share.shape):
                return None
            due = shard(due, share.indices)
            entry: dict[str, Any] = {"sbp": repr(layout.sbp), "part": [share.shard, share.term]}
            if share.is_replicated and not is_number_key(key):
                entry["checksum"] = zlib.crc32(raw_bytes(local))
            if layout.pending:
                if local.numel() > _MOST_SENT:
                    return None
                entry |= {
                    "pending": vars(layout.pending),
                    "divisor": layout.divisor,
                    "term": tensor_to_json(local),
                }
                if share.term == 0:
                    entry["due"] = tensor_to_json(due)
            elif not identical(local, due) and _differs(local, due, strictness):
                return None
            summary[f"{index} {key}"] = entry
    return summary


def _differs(
    actual: torch.Tensor, due: torch.Tensor, strictness: Strictness, terms: torch.Tensor | None = None
) -> bool:
    """A correlation takes the whole tensor, so only the judge can tell it."""
    tests = [strictness, strictness.automatic] if strictness.pcc else [strictness]
    return any(differing(actual, due, due.dtype, each, terms).any() for each in tests)


def all_clear(summaries: list[dict[str, Any] | None], strictness: Strictness) -> bool:
    """Depends on the summaries alone, so every rank comes to the same answer."""
    results: dict[str, list[dict[str, Any]]] = {}
    for summary in summaries:
        if summary is None:
            return False
        for key, entry in summary.items():
            results.setdefault(key, []).append(entry)
    return all(_agree(entries) and _terms_add_up(entries, strictness) for entries in results.values())


def _agree(entries: list[dict[str, Any]]) -> bool:
    copies = {(*entry["part"], entry.get("checksum")) for entry in entries}
    return len({entry["sbp"] for entry in entries}) == 1 and len(copies) == len({copy[:2] for copy in copies})


def _terms_add_up(entries: list[dict[str, Any]], strictness: Strictness) -> bool:
    if "pending" not in entries[0]:
        return True
    pending, divisor = Sbp(**entries[0]["pending"]), entries[0]["divisor"]
    parts = {tuple(entry["part"]): entry for entry in entries}
    for (number, _), holder in parts.items():
        if "due" in holder:
            due = tensor_from_json(holder["due"])
            terms = [tensor_from_json(entry["term"]) for part, entry in parts.items() if part[0] == number]
            total = reduced(terms, pending, divisor)
            size = size_of_terms(terms, divisor)
            if not identical(total, due) and _differs(total, due, strictness, size):
                return False
    return True
