"""On rank 0: make the plain model decide as the parallel one did, and check those decisions.

A mask is followed whatever it is, but replicas must have drawn the same one, and shards different ones. A
choice is followed if it is right for the parallel model's own scores. If it is not the plain model's choice,
those scores are then compared like an output, so that only rounding can flip it. A sample is followed if the
parallel model's probabilities allow it, and those are always compared.
"""

import itertools
import math
import reprlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import torch

from autotest._compare.assembling.arrangements import Arrangement, Search, resembles
from autotest._compare.thresholds import error_between
from autotest._recording.capture.decisions import Decision
from autotest._recording.format import Followed, Key, Observation, Pieces, Status, TensorId
from autotest._recording.mesh import Mesh, Role

_LEAST_BITS = 30  # two shards' masks must be this unlikely to be equal by chance
_MOST_DEVIATIONS = 6.5  # of the share of elements that a mask keeps


class DecisionReplay:
    """Holds the parallel model's decisions of one step, by the module that made them and their label."""

    def __init__(
        self,
        mesh: Mesh,
        rows: int,
        outcomes: Mapping[Key, Observation],
        guides: Mapping[Key, Observation],
        ran: Collection[str],
        decided: Sequence[tuple[Sequence[str], str]],
        generated: Mapping[Key, Observation] | None = None,
    ) -> None:
        """`ran` names the parallel modules that were seen to run. `decided` has the plain decisions.

        `generated` has the parallel model's outputs, if the step generates.
        """
        self.mesh, self.rows, self.guides, self.ran = mesh, rows, guides, ran
        self.outcomes = {key: _as_masks(seen) if _kept(key[1]) else seen for key, seen in outcomes.items()}
        self.calls = Counter(self.key(modules, label) for modules, label in decided)
        self._generated = generated
        if generated is not None:  # by itself, the plain model may have come to an end at another token
            for key in self.calls.keys() & self.outcomes:
                self.calls[key] = _most_calls(self.outcomes[key])
        self._outputs: dict[TensorId, torch.Tensor | None] = {}
        self.followed: dict[TensorId, Followed] = {}
        self._taken: dict[TensorId, torch.Tensor | None] = {}

    def forget(self) -> None:
        """What was found with the numbers of a run that has turned out to be of no use."""
        self.followed, self._taken, self._outputs = {}, {}, {}

    def key(self, modules: Sequence[str], label: str) -> Key:
        """A decision belongs to the innermost running module that both sides have."""
        return next((name for name in reversed(modules) if name in self.ran), ""), label

    def follow(self, tensor: TensorId, decision: Decision) -> torch.Tensor | None:
        """The parallel model's outcome. The step's first plain run finds it, and the others take the same."""
        if tensor not in self.followed:
            is_draw = decision.dim is None or decision.is_sample
            followed = Followed(tensor, is_draw, self.calls[tensor.key], is_sample=decision.is_sample)
            find = self._sample if decision.is_sample else self._draw if is_draw else self._choice
            self.followed[tensor], self._taken[tensor] = followed, find(followed, decision)
        return self._taken[tensor]

    def logits(self, tensor: TensorId, value: torch.Tensor) -> torch.Tensor | None:
        """In a generation, the parallel model's own numbers for a direct part of the model's output.

        The plain side goes on from them, so a cut such as that of top-p keeps the same tokens on both sides.
        """
        is_direct = tensor.path.count("[") + tensor.path.count(".") <= 1
        seen = (self._generated or {}).get(tensor.key)
        if seen is None or not is_direct or not value.is_floating_point():
            return None
        if tensor not in self._outputs:
            search = Search(self.mesh, seen.pieces, tensor.call, _most_calls(seen), self.rows)
            found = search.exact(value.shape, sums=False) if tensor.call < search.calls else []
            wholes = [arrangement.wholes(seen.pieces)[0] for arrangement in found]
            self._outputs[tensor] = min(
                wholes, key=lambda whole: error_between(whole, value).norm, default=None
            )
        whole = self._outputs[tensor]
        return whole if whole is not None and whole.shape == value.shape else None

    def _search(self, tensor: TensorId, pieces: Pieces) -> Search:
        return Search(self.mesh, pieces, tensor.call, max(self.calls[tensor.key], tensor.call + 1), self.rows)

    def _by_guide(self, tensor: TensorId, decision: Decision) -> Arrangement | None:
        """The arrangement in which the parallel guides come nearest to the plain one."""
        guide, seen = decision.guide, self.guides.get(tensor.key)
        dim = decision.dim
        if guide is None or seen is None or _shapes(seen, dim) != _shapes(self.outcomes[tensor.key], dim):
            return None
        search = self._search(tensor, seen.pieces)
        size = float(guide.nan_to_num(0, 0, 0).norm()) or 1.0

        def error(arrangement: Arrangement) -> float:
            """Differences as small as rounding are ties, in which the plainer arrangement wins."""
            wholes = arrangement.wholes(seen.pieces)
            worst = max(
                error_between(whole.nan_to_num(0, 0, 0), guide.nan_to_num(0, 0, 0)).norm for whole in wholes
            )
            return max(
                worst / size, 8 * torch.finfo(wholes[0].dtype).eps if wholes[0].is_floating_point() else 0
            )

        found = search.exact(guide.shape, sums=dim is None)
        if min(map(error, found), default=1) > 0.1:
            found += [
                option
                for option in search.reordered(guide, math.inf)
                if dim is None or (option.dim != dim and (option.calls is not None or dim == guide.ndim - 1))
            ]
        if dim is not None:
            found = [
                option
                for option in found
                if all(sbp.kind != "split" or sbp.dim != dim for sbp in option.assembly.sbp)
            ]
        return min(found, key=error, default=None)

    def _choice(self, followed: Followed, decision: Decision) -> torch.Tensor | None:
        tensor = followed.tensor
        if tensor.key not in self.outcomes or (arrangement := self._by_guide(tensor, decision)) is None:
            return None
        assert decision.guide is not None and decision.dim is not None and decision.choose
        scores, dim = arrangement.wholes(self.guides[tensor.key].pieces)[0], decision.dim
        chosen = arrangement.wholes(self.outcomes[tensor.key].pieces)[0]
        is_near = error_between(scores, decision.guide).norm <= 0.1 * float(
            decision.guide.nan_to_num(0, 0, 0).norm()
        )
        if chosen.shape != decision.outcome.shape or not (is_near or resembles(scores, decision.guide)):
            return None
        if chosen.numel() and not 0 <= int(chosen.min()) <= int(chosen.max()) < scores.shape[dim]:
            return None
        values = [scores.gather(dim, indices) for indices in (chosen, decision.choose(scores))]
        pair = [chosen, decision.outcome]
        if not decision.is_ordered:
            values, pair = ([side.sort(dim).values for side in both] for both in (values, pair))
        if not torch.equal(*values):
            return None
        followed.flips = int((pair[0] != pair[1]).any(dim).sum())
        return chosen

    def _sample(self, followed: Followed, decision: Decision) -> torch.Tensor | None:
        tensor, followed.ranks = followed.tensor, list(range(self.mesh.size))
        if tensor.key not in self.outcomes or (arrangement := self._by_guide(tensor, decision)) is None:
            followed.status, followed.note = (
                Status.UNSEEN,
                f"the parallel model shows no {decision.label} there",
            )
            return None
        pieces = self.outcomes[tensor.key].pieces
        followed.layout, followed.ranks = str(arrangement), sorted(pieces)
        first, *others = replicas = arrangement.wholes(pieces)
        for tokens, chances in zip(replicas, arrangement.wholes(self.guides[tensor.key].pieces), strict=True):
            if not _is_possible(tokens, chances):
                followed.status, followed.note = Status.WRONG, "it has an index whose probability is zero"
                return None
        if (other := next((other for other in others if not torch.equal(other, first)), None)) is not None:
            # A generation shows whether the ranks go on with their own.
            followed.status = Status.WRONG if self._generated is None else Status.PENDING
            followed.kind = "replica"
            followed.note = (
                f"the ranks hold replicas, but sampled {_some(first)} and {_some(other)}; "
                "they need one seed, or must all go on with the first rank's sample"
            )
        return first

    def _draw(self, followed: Followed, decision: Decision) -> torch.Tensor | None:
        tensor, followed.status, followed.ranks = followed.tensor, Status.UNSEEN, list(range(self.mesh.size))
        if (seen := self.outcomes.get(tensor.key)) is None:
            family = decision.label.partition("(")[0]
            others = [key[1] for key in self.outcomes if key[0] == tensor.name and key not in self.calls]
            if alike := [label for label in others if label.startswith(f"{family}(")]:
                followed.status, followed.note = Status.WRONG, f"the parallel model draws {alike[0]} instead"
            else:
                followed.note = (
                    f"the parallel model draws {' and '.join(others) or 'nothing'} there that can be seen"
                )
            return None
        by_shape = self._search(tensor, seen.pieces).exact(decision.outcome.shape, sums=False)
        guide = (
            decision.guide
            if decision.guide is not None and decision.guide.shape == decision.outcome.shape
            else None
        )
        guided = self._by_guide(tensor, replace(decision, guide=guide))
        if (arrangement := guided or next(iter(by_shape), None)) is None:
            followed.note = (
                f"the ranks' draws do not make its shape {tuple(decision.outcome.shape)} in any layout"
            )
            return None
        arrangement = replace(arrangement, assembly=arrangement.assembly.without_sums)
        followed.status, followed.layout, followed.ranks = Status.RIGHT, str(arrangement), sorted(seen.pieces)
        draws = arrangement.cells(seen.pieces)
        guides = (
            arrangement.cells(self.guides[tensor.key].pieces)
            if guided
            else [draw.new_ones(()) for draw in draws]
        )
        _check_draws(followed, arrangement, draws, [masked != 0 for masked in guides], _kept(decision.label))
        return arrangement.wholes(seen.pieces)[0]


def unfollowed_text(model: torch.nn.Module, followed: Followed) -> str:
    if not followed.is_sample:
        return unseen_text(model, followed.tensor.name, followed.note)
    return (
        f"check_model: the plain side samples, and cannot follow the parallel one: {followed.note}. "
        "Both sides must sample in the same way, outside compiled code, and equally often"
    )


def unseen_text(model: torch.nn.Module, name: str, why: str) -> str:
    return (
        f"check_model: {type(model.get_submodule(name)).__name__} {name!r} draws random numbers, as active "
        f"dropout does, and they cannot be seen: {why}. Compiled code and fused kernels hide their masks. "
        "Call model.eval() first, or set that dropout to 0"
    )


def _most_calls(seen: Observation) -> int:
    return max(map(len, seen.pieces.values()))


def _some(tokens: torch.Tensor) -> str:
    return reprlib.repr(tokens.flatten().tolist())


def _is_possible(tokens: torch.Tensor, chances: torch.Tensor) -> bool:
    """Without replacement, torch fills up with impossible ones once it has taken all others."""
    if tokens.numel() and not 0 <= int(tokens.min()) <= int(tokens.max()) < chances.shape[-1]:
        return False
    due = (chances > 0).sum(-1).clamp(max=tokens.shape[-1])
    return bool(((chances.gather(-1, tokens) > 0).sum(-1) >= due).all())


def _shapes(seen: Observation, chosen: int | None) -> dict[int, list[list[int]]]:
    """Those of the pieces, without the dimension that a choice shortens."""
    return {
        rank: [[size for dim, size in enumerate(piece.shape) if dim != chosen] for piece in own]
        for rank, own in seen.pieces.items()
    }


def _as_masks(seen: Observation) -> Observation:
    return replace(seen, pieces={rank: [piece != 0 for piece in own] for rank, own in seen.pieces.items()})


def _kept(label: str) -> float | None:
    """The chance that a mask keeps an element."""
    family, _, number = label.rstrip(")").partition("(")
    return float(number) if family == "bernoulli" and number else None


def _check_draws(
    followed: Followed,
    arrangement: Arrangement,
    draws: list[torch.Tensor],
    matter: list[torch.Tensor],
    kept: float | None,
) -> None:
    """`matter` marks the elements that are masked and not zero anyway."""
    assembly, grid = arrangement.assembly, arrangement.assembly.grid
    places = grid.places
    for one, two in itertools.combinations(range(len(draws)), 2):
        apart = [axis for (axis, at), (_, other) in zip(places[one], places[two], strict=True) if at != other]
        if len(apart) > 1 or draws[one].shape != draws[two].shape:
            continue
        axis, both = apart[0], (matter[one] & matter[two]).expand_as(draws[one])
        ranks = sorted({grid.cells[one][0], grid.cells[two][0]})
        is_equal, is_split = (
            torch.equal(draws[one][both], draws[two][both]),
            assembly.on(axis).kind == "split",
        )
        who = "two micro-batches" if axis.role == Role.MICRO else f"the ranks along axis {axis.name}"
        if is_split and is_equal and _bits(draws[one][both], kept) >= _LEAST_BITS:
            followed.status, followed.ranks = Status.WRONG, ranks
            followed.note = (
                f"{who} hold different shards, but drew the same random numbers for them; "
                "each shard needs a seed of its own, and all ranks start from the same"
            )
            return
        if not is_split and not is_equal and axis.splits_batch:
            followed.status, followed.note = (
                Status.UNCOMPARED,
                f"{who} drew their own numbers, and the plain model took the first",
            )
        elif not is_split and not is_equal:
            followed.status, followed.kind, followed.ranks = Status.WRONG, "replica", ranks
            followed.note = (
                f"{who} hold replicas, but drew different random numbers for them; they need one seed"
            )
            return
    for draw, matters in zip(draws, matter, strict=True) if kept is not None else ():
        own = draw[matters.expand_as(draw)]
        assert kept is not None
        spread = _MOST_DEVIATIONS * (math.sqrt(len(own) * kept * (1 - kept)) + 1)
        if abs(int(own.count_nonzero()) - len(own) * kept) > spread:
            followed.status, followed.note = (
                Status.WRONG,
                f"a mask keeps {int(own.count_nonzero())} of {len(own)} elements",
            )


def _bits(draw: torch.Tensor, kept: float | None) -> float:
    """How unlikely it is that another draw gives just these numbers."""
    if kept is not None and 0 < kept < 1:
        return -len(draw) * math.log2(kept**2 + (1 - kept) ** 2)
    shares = draw.unique(return_counts=True)[1] / max(len(draw), 1)
    return -len(draw) * math.log2(float(shares.square().sum()) or 1)
