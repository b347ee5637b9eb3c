"""Plan the fuzzer's programs, towards pairs of op and layout that no program has had yet.

Some layouts arise only as results: a pending norm, a striped split, a view that the target had to gather.
A program that reached one is kept, and later programs start with it, which the target has cached.
"""

import random
from dataclasses import dataclass, field
from typing import Any

from autotest._catalog.opinfo import Subject
from autotest._core.findings import SILENT_KINDS
from autotest._draw.choices import Recipe
from autotest._engine.outcome import Outcome
from autotest._engine.search.plans import Plan
from autotest._explore.programs import CAST, FIRST_OP, REDISTRIBUTE, SLOTS, Note, move_for

_KEPT = 4  # programs for each state
_FRESH = 0.35  # the share of programs that start from nothing
_BRANCHES = 4  # ops that one program tries on a state


@dataclass
class FuzzCoverage:
    """Lasts from round to round, as JSON."""

    tried: dict[str, list[int]] = field(default_factory=dict)  # by state: the moves
    starts: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # by state: programs that reach it
    # By move, counts: "dud" for no result on the target, "pending" for a reduction that it left open,
    # "view" for a view that it made, and "ran" for any result.
    # In programs that were checked: "checked", and "checked split" if its source was split.
    # Also "cost", the repeats that checking it as a random op took.
    records: dict[str, dict[str, int]] = field(default_factory=dict)
    wrong: dict[str, int] = field(
        default_factory=dict
    )  # by state: how many steps from it were silently wrong

    @property
    def pairs(self) -> int:
        return sum(map(len, self.tried.values()))

    def checked_steps(self, subject: int, sign: str) -> int:
        """One of the counts in `records`, for an op out of place and in place together."""
        moves = (move_for(subject, in_place) for in_place in (False, True))
        return sum(self.records.get(str(move), {}).get(sign, 0) for move in moves)


def _is_pending(state: str) -> bool:
    return "P(" in state.partition(",")[0]


def _appeal(state: str) -> float:
    """A sweep draws the plain layouts itself, so the fuzzer's time goes to the others."""
    if "view of" in state:
        own, base = state.split(", view of ")
        return 1 if own.split()[0] == base else 4
    rare = any(word in state for word in ("norm", "product", "striped"))
    return (8 if rare else 1) / (3 if "whole" in state else 1)


class Steering:
    """Chooses the programs of one round, and learns from what they reached."""

    def __init__(self, subjects: list[Subject], coverage: FuzzCoverage, seed: str) -> None:
        self.coverage, self.rng = coverage, random.Random(seed)
        # Programs are mostly made of tensor methods, so those come before special functions.
        self.weights = {REDISTRIBUTE: 10 + len(subjects) / 8, CAST: 10 + len(subjects) / 8}
        for number, subject in enumerate(subjects):
            common = any(getattr(info, "method_variant", None) for info in subject.infos)
            self.weights[move_for(number, False)] = 3 if common else 1
            if any(getattr(info, "inplace_variant", None) for info in subject.infos):
                self.weights[move_for(number, True)] = 1

    def _moves(self, state: str | None, count: int) -> list[int]:
        tried = set(self.coverage.tried.get(state or "", ()))

        def weight(move: int) -> float:
            record = self.coverage.records.get(str(move), {})
            found = (
                self.weights[move]
                * (1 + record.get("ran", 0))
                / (1 + record.get("ran", 0) + record.get("dud", 0))
            )
            found /= 1 + record.get("cost", 0) / 50
            if state is None:
                return found * (3 if not record or record.get("view") else 1)
            if "view of" in state and move >= FIRST_OP and (move - FIRST_OP) % 2:
                found *= 20  # a write
            if _is_pending(state) and record.get("pending"):
                found *= 20  # what lets a reduction through may let the wrong one through
            return found / (30 if move in tried else 1)

        return self.rng.choices(list(self.weights), list(map(weight, self.weights)), k=count)

    def _promise(self, state: str) -> float:
        """A state from which most steps go wrong has one bug, which every further op would show again."""
        tried, wrong = len(self.coverage.tried.get(state, ())), self.coverage.wrong.get(state, 0)
        return _appeal(state) / (10 + tried) ** 0.5 / (1 + (4 * wrong / (4 + tried)) ** 2 * wrong)

    def _next_choices(self) -> dict[str, int]:
        starts = self.coverage.starts
        fixed: dict[str, int] = {}
        state, source = None, 0
        if starts and self.rng.random() > _FRESH:
            [state] = self.rng.choices(list(starts), list(map(self._promise, starts)))
            start = self.rng.choice(starts[state])
            fixed, source = dict(start["choices"]), start["slot"]
        origin = source
        for slot, move in enumerate(self._moves(state, _BRANCHES), source + 1):
            fixed |= {f"step{slot}.on": 1, f"step{slot}.move": move, f"step{slot}.from": origin}
            origin = slot if self.rng.random() < 0.3 else source
        return fixed

    def _learn(self, outcome: Outcome) -> None:
        notes = {note.slot: note for note in (Note(**fields) for fields in outcome.notes)}
        faulty = {finding.step for finding in outcome.findings}
        silent = {finding.step for finding in outcome.findings if finding.kind in SILENT_KINDS}
        for note in notes.values():
            tried = self.coverage.tried.setdefault(note.before, [])
            if note.steps and note.move not in tried:
                tried.append(note.move)
            record = self.coverage.records.setdefault(str(note.move), {})
            if silent.intersection(note.steps):
                self.coverage.wrong[note.before] = self.coverage.wrong.get(note.before, 0) + 1
            if note.repeats:
                record["cost"] = record.get("cost", 0) + note.repeats
            after = note.after or ""
            signs = {"dud": not after, "ran": after, "view": "view" in after and "view" not in note.before}
            is_checked = bool(note.steps) and outcome.status == "checked"
            signs |= {"checked": is_checked, "checked split": is_checked and "S" in note.before.split(",")[0]}
            for sign, shown in (signs | {"pending": _is_pending(after)}).items():
                if shown:
                    record[sign] = record.get(sign, 0) + 1
            line = [note]
            while line[-1].source in notes:
                line.append(notes[line[-1].source])
            sound = not any(faulty.intersection(note.steps) for note in line)
            if after and sound and note.slot <= SLOTS - _BRANCHES:
                self._keep(after, line, outcome.choices[0])

    def _keep(self, state: str, line: list[Note], made: dict[str, int]) -> None:
        """One for each last move, the shorter the better."""
        prefixes = ("mesh", "arg", "tensor", "move", *(f"step{note.slot}." for note in line))
        choices = {name: choice for name, choice in made.items() if name.startswith(prefixes)}
        start = {"slot": line[0].slot, "move": line[0].move, "length": len(line), "choices": choices}
        kept = self.coverage.starts.setdefault(state, [])
        rival = next((note for note in kept if note["move"] == start["move"]), None)
        rival = rival or (self.rng.choice(kept) if len(kept) >= _KEPT else None)
        if rival is None:
            kept.append(start)
        elif len(line) <= rival["length"] + (self.rng.random() < 0.2):
            kept[kept.index(rival)] = start

    def plan(self, first: int, count: int) -> Plan:
        for attempt in range(first, first + count):
            self._learn((yield Recipe(attempt, self._next_choices())))
