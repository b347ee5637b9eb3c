"""Put the ranks' pieces together into the tensor that they stand for, or say why they stand for none."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from autotest._oracle.tensors.closeness import (
    Strictness,
    compact,
    differing,
    distance,
    identical,
    in_blocks,
    same_elements,
    size_of,
)
from autotest._program.replay import dtype_name, is_inexact, shard, widened
from autotest.placement import Layout, members, mesh_shape
from autotest.sbp import Sbp
from autotest.targets.protocol import Piece

_MOST_ORDERS = 24
_MOST_ELEMENTS = 1 << 24  # in all the orders of one sum together
_WIDEST = (torch.float64, torch.complex128)

T = TypeVar("T")
Groups = dict[tuple[int, int], list[int]]


class Malformed(Exception):
    """The ranks' pieces make no whole tensor. `kind` is that of the finding."""

    def __init__(self, kind: str, ranks: list[int], message: str) -> None:
        super().__init__(message)
        self.kind, self.ranks = kind, ranks


@dataclass
class Whole:
    """One of the target's tensors, put together."""

    value: torch.Tensor
    layout: Layout
    terms: list[torch.Tensor] = field(default_factory=list)  # of a pending sum or mean of inexact numbers
    divisor: int = 1  # of the terms' sum
    drift: torch.Tensor | None = None  # how far apart its replicas lie, where they need not be equal

    @functools.cached_property
    def size_of_terms(self) -> torch.Tensor | None:
        return size_of_terms(self.terms, self.divisor)

    def exact(self) -> torch.Tensor:
        """A new tensor with its value in the widest dtype, in which a pending sum is not rounded."""
        if not self.terms:
            return widened(self.value).clone() if self.value.dtype in _WIDEST else widened(self.value)
        total = in_blocks(lambda *terms: functools.reduce(torch.add, map(widened, terms)), *self.terms)
        return total if self.divisor == 1 else total.div_(self.divisor)

    @functools.cached_property
    def roundings(self) -> list[torch.Tensor]:
        """The value, and the other values that the terms can reduce to, depending on their order."""
        found, count = [self.value], len(self.terms)
        most = max(2, min(_MOST_ORDERS, _MOST_ELEMENTS // max(self.value.numel(), 1)))
        for order in itertools.islice(itertools.permutations(self.terms), most if count else 0):
            halves = [
                functools.reduce(torch.add, part) for part in (order[: count // 2], order[count // 2 :])
            ]
            totals = [functools.reduce(torch.add, order), halves[0] + halves[1]]
            if self.divisor > 1:
                shares = (term / self.divisor for term in order)
                totals = [*(total / self.divisor for total in totals), functools.reduce(torch.add, shares)]
            for total in totals:
                if not any(identical(total, known) for known in found):
                    found.append(total)
        return found

    def holders(self, elements: torch.Tensor) -> list[int]:
        """The ranks that hold any of the marked elements."""
        ranks = sorted(members(self.layout.placement))
        return [rank for rank in ranks if shard(elements, self.layout.indices(elements.shape, rank)).any()]

    def shard_numbers(self) -> torch.Tensor:
        """For each element, which shard it is in."""
        layout, shape = self.layout, self.value.shape
        numbers = {
            rank: torch.full(
                [*map(len, layout.indices(shape, rank))], layout.index_along("split", rank), dtype=torch.int16
            )
            for rank in members(layout.placement)
        }
        return _unstriped(next(replicas(layout, numbers))[0], layout)


def reduced(terms: list[torch.Tensor], pending: Sbp | None, divisor: int | None) -> torch.Tensor:
    """`pending` and `divisor` are the layout's."""
    if pending is None or len(terms) == 1:
        return terms[0]
    if pending.reduction in ("max", "min", "product"):
        combine = {"max": torch.maximum, "min": torch.minimum, "product": torch.mul}[pending.reduction]
        return functools.reduce(combine, terms)
    if pending.power != 1:
        total = functools.reduce(torch.add, (widened(term) ** pending.power for term in terms))
        return (total ** (1 / pending.power)).to(terms[0].dtype)

    def added(*blocks: torch.Tensor) -> torch.Tensor:
        total = functools.reduce(torch.add, map(widened, blocks))
        return (total if divisor in (None, 1) else total / divisor).to(terms[0].dtype)

    return in_blocks(added, *terms)


def size_of_terms(terms: list[torch.Tensor], divisor: int | None) -> torch.Tensor | None:
    if len(terms) < 2 or divisor is None:
        return None

    def added(*blocks: torch.Tensor) -> torch.Tensor:
        return compact(functools.reduce(torch.add, map(size_of, blocks)) / divisor, terms[0].dtype)

    return in_blocks(added, *terms)


def fold(layout: Layout, kind: str, items: list[T], join: Callable[[list[T], Sbp], T]) -> T:
    """Join the items, given in `index_along` order, along all mesh axes of one kind from the innermost."""
    for sbp, count in reversed(list(zip(layout.sbp, mesh_shape(layout.placement), strict=True))):
        if sbp.kind == kind:
            items = [join(items[at : at + count], sbp) for at in range(0, len(items), count)]
    return items[0]


def replicas(
    layout: Layout,
    held: Mapping[int, T],
    join: Callable[[list[Any], Sbp], Any] = lambda shards, sbp: torch.cat(shards, sbp.dim),
) -> Iterator[list[T]]:
    """Each replica of a tensor as its terms, with their shards joined. `held` has what each rank holds.

    The shards may have any sizes. A layout without a pending reduction has a single term.
    """
    groups, shards, terms = replica_groups(layout), layout.count_along("split"), layout.count_along("partial")
    for number in range(layout.count_along("broadcast")):
        by_term = ([held[groups[shard, term][number]] for shard in range(shards)] for term in range(terms))
        yield [fold(layout, "split", each, join) for each in by_term]


def _unstriped(joined: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Joining striped shards leaves their elements out of order. The result is contiguous."""
    if all(each.stripes == 1 for each in layout.sbp):
        return joined.contiguous()
    everything = torch.arange(joined.numel()).view(joined.shape)
    positions = {
        rank: shard(everything, layout.indices(joined.shape, rank)) for rank in members(layout.placement)
    }
    return joined.reshape(-1)[next(replicas(layout, positions))[0].reshape(-1).argsort()].view(joined.shape)


def check_declared(pieces: Mapping[int, Piece], expected: torch.Tensor, strictness: Strictness) -> None:
    """The shape and dtype that each rank declares for the whole tensor."""
    shape = tuple(expected.shape)
    if wrong := [rank for rank, piece in pieces.items() if piece.shape != shape]:
        raise Malformed(
            "shape", wrong, f"expected shape {shape}, actual declared shape {pieces[wrong[0]].shape}"
        )
    wrong = [rank for rank, piece in pieces.items() if piece.dtype != expected.dtype]
    if wrong and strictness.check_dtype:
        actual = dtype_name(pieces[wrong[0]].dtype)
        raise Malformed("dtype", wrong, f"expected dtype {dtype_name(expected.dtype)}, actual {actual}")


def _check_pieces(pieces: Mapping[int, Piece], strictness: Strictness) -> None:
    first = next(iter(pieces.values()))
    if any(piece.layout != first.layout for piece in pieces.values()):
        claims = "; ".join(f"rank {rank} {list(piece.layout.sbp)}" for rank, piece in pieces.items())
        raise Malformed("replica", list(pieces), f"the ranks declare different layouts: {claims}")
    layout, sbp = first.layout, list(first.layout.sbp)
    if not layout.fits(first.shape):
        raise Malformed("shape", list(pieces), f"declared layout {sbp} does not fit shape {first.shape}")
    if missing := [rank for rank in members(layout.placement) if rank not in pieces]:
        raise Malformed("shape", missing, f"it lies on {layout.placement}, but not all these ranks hold it")
    if first.dtype.is_complex and layout.pending and layout.pending.reduction in ("max", "min"):
        raise Malformed("value", list(pieces), f"complex numbers have no order, so {sbp} means nothing")
    due = {rank: tuple(map(len, layout.indices(first.shape, rank))) for rank in members(layout.placement)}
    if wrong := [rank for rank, shape in due.items() if tuple(pieces[rank].local.shape) != shape]:
        raise Malformed(
            "shape",
            wrong,
            f"as {first.shape} in layout {sbp}, expected local shape {due[wrong[0]]} on rank {wrong[0]}, "
            f"actual {tuple(pieces[wrong[0]].local.shape)}",
        )
    wrong = [rank for rank in due if pieces[rank].local.dtype != first.dtype]
    if wrong and strictness.check_dtype:
        actual = dtype_name(pieces[wrong[0]].local.dtype)
        raise Malformed("dtype", wrong, f"expected local dtype {dtype_name(first.dtype)}, actual {actual}")


def replica_groups(layout: Layout) -> Groups:
    """For each shard and term, the ranks that should hold the same data."""
    groups: Groups = {}
    for rank in members(layout.placement):
        groups.setdefault(
            (layout.index_along("split", rank), layout.index_along("partial", rank)), []
        ).append(rank)
    return groups


def _check_replicas(
    pieces: Mapping[int, Piece], strictness: Strictness, expected: torch.Tensor | None
) -> None:
    first = next(iter(pieces.values()))
    for ranks in replica_groups(first.layout).values():
        one = pieces[ranks[0]].local
        for other in ranks[1:]:
            two = pieces[other].local
            apart = ~same_elements(one, two)
            if apart.any() and not strictness.exact_replicas:
                # This only names the kind of finding. What passes here, each replica has to pass as a value.
                apart = differing(two, one, one.dtype, Strictness(), size_of(one).max().expand(one.shape) * 4)
            if not apart.any():
                continue
            at = tuple(apart.nonzero()[0].tolist())
            message = (
                f"at local index {at}, rank {ranks[0]} holds {one[at].item()}, rank {other} {two[at].item()}"
            )
            blamed = ranks
            if expected is not None and first.layout.pending is None:
                due = shard(expected, first.layout.indices(first.shape, other))
                message += f"; expected {due[at].item()}"
                blamed = [rank for rank in ranks if not same_elements(pieces[rank].local, due)[at]] or ranks
                clearly = [r for r in ranks if differing(pieces[r].local, due, one.dtype, Strictness()).any()]
                blamed = clearly or blamed
            raise Malformed("replica", blamed, f"replicas differ: {message}")


def assemble(
    pieces: Mapping[int, Piece], strictness: Strictness, expected: torch.Tensor | None = None
) -> Whole:
    """`expected` only serves to tell which of two different replicas is the worse one."""
    _check_pieces(pieces, strictness)
    if strictness.check_values:
        _check_replicas(pieces, strictness, expected)
    first = next(iter(pieces.values()))
    layout = first.layout
    held = {
        rank: pieces[rank].local.to(first.dtype).resolve_conj().resolve_neg()
        for rank in members(layout.placement)
    }
    copies = ([_unstriped(term, layout) for term in each] for each in replicas(layout, held))
    terms = next(copies)
    summed = layout.divisor and len(terms) > 1 and is_inexact(first.dtype)
    whole = Whole(reduced(terms, layout.pending, layout.divisor), layout, terms if summed else [])
    whole.divisor = layout.divisor or 1
    for others in () if strictness.exact_replicas else copies:
        _add_replica(whole, reduced(others, layout.pending, layout.divisor), expected)
    return whole


def _add_replica(whole: Whole, replica: torch.Tensor, expected: torch.Tensor | None) -> None:
    """Each element is judged by its worst replica, and as an operand it stands for all of them."""
    if identical(replica, whole.value) or not is_inexact(replica.dtype):
        return
    apart = distance(replica, whole.value).nan_to_num(posinf=0)
    whole.drift = apart if whole.drift is None else torch.maximum(whole.drift, apart)
    if expected is not None:
        whole.value = replica.where(
            distance(replica, expected) > distance(whole.value, expected), whole.value
        )
