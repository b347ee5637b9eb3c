"""Put the ranks' pieces together into the tensor that they stand for, or say why they stand for none."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from autotest._oracle.closeness import (
    Strictness,
    compact,
    differing,
    distance,
    identical,
    in_blocks,
    same_elements,
    size_of,
)
from autotest._oracle.trace import dtype_name
from autotest._program.replay import is_inexact, shard, widened
from autotest.placement import Layout, members
from autotest.sbp import Sbp
from autotest.targets.protocol import Piece

_MOST_ORDERS = 24
_MOST_ELEMENTS = 1 << 24  # in all the orders of one sum together
_WIDEST = (torch.float64, torch.complex128)

Groups = dict[tuple[int, int], list[int]]


class Malformed(Exception):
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
        numbers = torch.zeros(self.value.shape, dtype=torch.int16)
        for rank in members(self.layout.placement):
            _put(numbers, self.layout, rank, numbers.new_tensor(self.layout.index_along("split", rank)))
        return numbers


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


def _put(whole: torch.Tensor, layout: Layout, rank: int, local: torch.Tensor) -> None:
    indices = layout.indices(whole.shape, rank)
    if all(isinstance(held, range) for held in indices):
        shard(whole, indices).copy_(local)
    else:
        whole.view(-1)[shard(torch.arange(whole.numel()).view(whole.shape), indices)] = local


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
    groups = replica_groups(layout)
    terms = _terms({part: pieces[ranks[0]] for part, ranks in groups.items()}, groups)
    summed = layout.divisor and len(terms) > 1 and is_inexact(first.dtype)
    whole = Whole(reduced(terms, layout.pending, layout.divisor), layout, terms if summed else [])
    whole.divisor = layout.divisor or 1
    for number in range(1, 1 if strictness.exact_replicas else len(groups[0, 0])):
        others = _terms({part: pieces[ranks[number]] for part, ranks in groups.items()}, groups)
        _add_replica(whole, reduced(others, layout.pending, layout.divisor), expected)
    return whole


def _terms(pieces: Mapping[tuple[int, int], Piece], groups: Groups) -> list[torch.Tensor]:
    """`pieces` has one replica of each shard and term."""
    first = next(iter(pieces.values()))
    layout, count = first.layout, first.layout.count_along("partial")
    if len(pieces) == count and all(_is_whole(piece) for piece in pieces.values()):
        return [pieces[0, term].local for term in range(count)]
    terms = [torch.empty(first.shape, dtype=first.dtype) for _ in range(count)]
    for part, piece in pieces.items():
        _put(terms[part[1]], layout, groups[part][0], piece.local)
    return terms


def _is_whole(piece: Piece) -> bool:
    """Whether it can serve as it is, which spares a large tensor a copy."""
    local = piece.local
    plain = local.is_contiguous() and not local.is_conj() and not local.is_neg()
    return plain and local.dtype == piece.dtype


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
