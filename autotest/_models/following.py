"""On rank 0: make the plain model decide as the parallel one did, and check those decisions.

A mask is followed whatever it is, but replicas must have drawn the same one, and shards different ones. A
choice is followed if it is right for the parallel model's own scores. If it is not the plain model's choice,
those scores are then compared like an output, so that only rounding can flip it.
"""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from autotest._models.arrangements import Arrangement, Search, resembles
from autotest._models.decisions import Decision
from autotest._models.errors import error_between
from autotest._models.mesh import Mesh, Role
from autotest._models.observations import Key, Observation, Pieces, Spot
from autotest._models.rows import RIGHT, UNCOMPARED, UNSEEN, WRONG, Row

DRAW = "draw of "
_LEAST_BITS = 30  # two shards' masks must be this unlikely to be equal by chance
_MOST_DEVIATIONS = 6.5  # of the share of elements that a mask keeps


@dataclass
class Followed:
    """What became of one decision of the plain model."""

    outcome: torch.Tensor | None = None  # the parallel model's
    row: Row | None = None  # for a draw
    flips: int = 0  # for a choice: in how many places the plain model would have chosen otherwise


class Follower:
    """Holds the parallel model's decisions of one step, by the module that made them and their label."""

    def __init__(
        self,
        mesh: Mesh,
        rows: int,
        step: int,
        outcomes: Mapping[Key, Observation],
        guides: Mapping[Key, Observation],
        ran: Collection[str],
        rehearsed: Sequence[tuple[Sequence[str], str]],
    ) -> None:
        """`ran` names the parallel modules that were seen to run. `rehearsed` has the plain decisions."""
        self.mesh, self.rows, self.step, self.guides, self.ran = mesh, rows, step, guides, ran
        self.outcomes = {key: _as_masks(seen) if _kept(key[1]) else seen for key, seen in outcomes.items()}
        self.calls = Counter(self.key(modules, label) for modules, label in rehearsed)
        self.followed: dict[Spot, Followed] = {}

    def key(self, modules: Sequence[str], label: str) -> Key:
        """A decision belongs to the innermost running module that both sides have."""
        return next((name for name in reversed(modules) if name in self.ran), ""), label

    def follow(self, spot: Spot, decision: Decision) -> Followed:
        """The first plain run of a step finds the outcome, and the others take the same."""
        if spot not in self.followed:
            is_draw = decision.dim is None
            self.followed[spot] = self._draw(spot, decision) if is_draw else self._choice(spot, decision)
        return self.followed[spot]

    def _search(self, spot: Spot, pieces: Pieces) -> Search:
        return Search(self.mesh, pieces, spot.call, max(self.calls[spot.key], spot.call + 1), self.rows)

    def _by_guide(self, spot: Spot, decision: Decision) -> Arrangement | None:
        """The arrangement in which the parallel guides come nearest to the plain one."""
        guide, seen = decision.guide, self.guides.get(spot.key)
        dim = decision.dim
        if guide is None or seen is None or _shapes(seen, dim) != _shapes(self.outcomes[spot.key], dim):
            return None
        search = self._search(spot, seen.pieces)
        size = float(guide.nan_to_num(0, 0, 0).norm()) or 1.0

        def error(arrangement: Arrangement) -> float:
            """Differences as small as rounding are ties, in which the plainer arrangement wins."""
            wholes = arrangement.wholes(seen.pieces)
            worst = max(
                error_between(each.nan_to_num(0, 0, 0), guide.nan_to_num(0, 0, 0)).norm for each in wholes
            )
            return max(
                worst / size, 8 * torch.finfo(wholes[0].dtype).eps if wholes[0].is_floating_point() else 0
            )

        found = search.exact(guide.shape, sums=dim is None)
        if min(map(error, found), default=1) > 0.1:
            found += [
                each
                for each in search.reordered(guide, math.inf)
                if dim is None or (each.dim != dim and (each.calls is not None or dim == guide.ndim - 1))
            ]
        if dim is not None:
            found = [
                each
                for each in found
                if all(sbp.kind != "split" or sbp.dim != dim for sbp in each.reading.sbp)
            ]
        return min(found, key=error, default=None)

    def _choice(self, spot: Spot, decision: Decision) -> Followed:
        if spot.key not in self.outcomes or (arrangement := self._by_guide(spot, decision)) is None:
            return Followed()
        assert decision.guide is not None and decision.dim is not None and decision.choose
        scores, dim = arrangement.wholes(self.guides[spot.key].pieces)[0], decision.dim
        chosen = arrangement.wholes(self.outcomes[spot.key].pieces)[0]
        is_near = error_between(scores, decision.guide).norm <= 0.1 * float(
            decision.guide.nan_to_num(0, 0, 0).norm()
        )
        if chosen.shape != decision.outcome.shape or not (is_near or resembles(scores, decision.guide)):
            return Followed()
        if chosen.numel() and not 0 <= int(chosen.min()) <= int(chosen.max()) < scores.shape[dim]:
            return Followed()
        values = [scores.gather(dim, each) for each in (chosen, decision.choose(scores))]
        pair = [chosen, decision.outcome]
        if not decision.is_ordered:
            values, pair = ([each.sort(dim).values for each in both] for both in (values, pair))
        if not torch.equal(*values):
            return Followed()
        return Followed(chosen, flips=int((pair[0] != pair[1]).any(dim).sum()))

    def _draw(self, spot: Spot, decision: Decision) -> Followed:
        row = Row(spot, DRAW, self.step, list(range(self.mesh.size)), UNSEEN, kind="random")
        if (seen := self.outcomes.get(spot.key)) is None:
            family = decision.label.partition("(")[0]
            others = [key[1] for key in self.outcomes if key[0] == spot.name and key not in self.calls]
            if alike := [label for label in others if label.startswith(f"{family}(")]:
                row.status, row.note = WRONG, f"the parallel model draws {alike[0]} instead"
            else:
                row.note = (
                    f"the parallel model draws {' and '.join(others) or 'nothing'} there that can be seen"
                )
            return Followed(row=row)
        by_shape = self._search(spot, seen.pieces).exact(decision.outcome.shape, sums=False)
        guide = (
            decision.guide
            if decision.guide is not None and decision.guide.shape == decision.outcome.shape
            else None
        )
        guided = self._by_guide(spot, replace(decision, guide=guide))
        if (arrangement := guided or next(iter(by_shape), None)) is None:
            row.note = f"the ranks' draws do not make its shape {tuple(decision.outcome.shape)} in any layout"
            return Followed(row=row)
        arrangement = replace(arrangement, reading=arrangement.reading.without_sums)
        row.status, row.layout, row.ranks = RIGHT, str(arrangement), sorted(seen.pieces)
        draws = arrangement.cells(seen.pieces)
        guides = (
            arrangement.cells(self.guides[spot.key].pieces)
            if guided
            else [each.new_ones(()) for each in draws]
        )
        _check_draws(row, arrangement, draws, [each != 0 for each in guides], _kept(decision.label))
        return Followed(arrangement.wholes(seen.pieces)[0], row)


def scores_of(choice: Spot) -> Spot:
    return choice._replace(path=f" (the scores for {choice.path})")


def unseen_text(model: torch.nn.Module, name: str, why: str) -> str:
    return (
        f"check_model: {type(model.get_submodule(name)).__name__} {name!r} draws random numbers, as active "
        f"dropout does, and they cannot be seen: {why}. Compiled code and fused kernels hide their masks. "
        "Call model.eval() first, or set that dropout to 0"
    )


def _shapes(seen: Observation, chosen: int | None) -> dict[int, list[list[int]]]:
    """Those of the pieces, without the dimension that a choice shortens."""
    return {
        rank: [[size for dim, size in enumerate(each.shape) if dim != chosen] for each in own]
        for rank, own in seen.pieces.items()
    }


def _as_masks(seen: Observation) -> Observation:
    return replace(seen, pieces={rank: [each != 0 for each in own] for rank, own in seen.pieces.items()})


def _kept(label: str) -> float | None:
    """The chance that a mask keeps an element."""
    family, _, number = label.rstrip(")").partition("(")
    return float(number) if family == "bernoulli" and number else None


def _check_draws(
    row: Row,
    arrangement: Arrangement,
    draws: list[torch.Tensor],
    matter: list[torch.Tensor],
    kept: float | None,
) -> None:
    """`matter` marks the elements that are masked and not zero anyway."""
    reading, grid = arrangement.reading, arrangement.reading.grid
    places = grid.places
    for one, two in itertools.combinations(range(len(draws)), 2):
        apart = [axis for (axis, at), (_, other) in zip(places[one], places[two], strict=True) if at != other]
        if len(apart) > 1 or draws[one].shape != draws[two].shape:
            continue
        axis, both = apart[0], (matter[one] & matter[two]).expand_as(draws[one])
        ranks = sorted({grid.cells[one][0], grid.cells[two][0]})
        is_equal, is_split = torch.equal(draws[one][both], draws[two][both]), reading.on(axis).kind == "split"
        who = "two micro-batches" if axis.role == Role.MICRO else f"the ranks along axis {axis.name}"
        if is_split and is_equal and _bits(draws[one][both], kept) >= _LEAST_BITS:
            row.status, row.ranks = WRONG, ranks
            row.note = (
                f"{who} hold different shards, but drew the same random numbers for them; "
                "each shard needs a seed of its own, and all ranks start from the same"
            )
            return
        if not is_split and not is_equal and axis.splits_batch:
            row.status, row.note = (
                UNCOMPARED,
                f"{who} drew their own numbers, and the plain model took the first",
            )
        elif not is_split and not is_equal:
            row.status, row.kind, row.ranks = WRONG, "replica", ranks
            row.note = f"{who} hold replicas, but drew different random numbers for them; they need one seed"
            return
    for draw, matters in zip(draws, matter, strict=True) if kept is not None else ():
        own = draw[matters.expand_as(draw)]
        assert kept is not None
        spread = _MOST_DEVIATIONS * (math.sqrt(len(own) * kept * (1 - kept)) + 1)
        if abs(int(own.count_nonzero()) - len(own) * kept) > spread:
            row.status, row.note = WRONG, f"a mask keeps {int(own.count_nonzero())} of {len(own)} elements"


def _bits(draw: torch.Tensor, kept: float | None) -> float:
    """How unlikely it is that another draw gives just these numbers."""
    if kept is not None and 0 < kept < 1:
        return -len(draw) * math.log2(kept**2 + (1 - kept) ** 2)
    shares = draw.unique(return_counts=True)[1] / max(len(draw), 1)
    return -len(draw) * math.log2(float(shares.square().sum()) or 1)
