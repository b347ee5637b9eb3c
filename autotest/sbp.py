"""How a tensor lies along one mesh axis: split, broadcast or partial."""

import operator
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

__all__ = ["broadcast", "partial_avg", "partial_max", "partial_min", "partial_sum", "split"]
_MOST_STRIPES = 4096


@dataclass(frozen=True, repr=False)
class Sbp:
    """Users make the forms below. `power` describes what a target's ops return."""

    kind: Literal["broadcast", "split", "partial"]
    dim: int = 0
    reduction: str = ""
    stripes: int = 1  # a split cuts each of this many consecutive stripes on its own
    power: float = 1  # a pending p-norm adds its terms' p-th powers

    def __repr__(self) -> str:
        if self.kind == "broadcast":
            return "B"
        if self.kind == "split":
            return f"S({self.dim})" if self.stripes == 1 else f"S({self.dim}, stripes={self.stripes})"
        return f"P({self.reduction})" if self.power == 1 else f"P(norm {self.power:g})"


def split(dim: int, stripes: int = 1) -> Sbp:
    """Each rank holds one chunk of dimension `dim`, sized as by `torch.chunk`.

    With `stripes`, the dimension is first cut into that many, and each rank holds one chunk of each.
    """
    for name, given in (("dim", dim), ("stripes", stripes)):
        if isinstance(given, bool) or not hasattr(given, "__index__"):
            raise TypeError(f"sbp.split: {name} must be an integer, got {given!r}")
    if not 1 <= stripes <= _MOST_STRIPES:
        raise ValueError(f"sbp.split: stripes must be from 1 to {_MOST_STRIPES}, got {stripes}")
    return _split(operator.index(dim), operator.index(stripes))


@lru_cache(maxsize=1024)
def _split(dim: int, stripes: int) -> Sbp:
    return Sbp("split", dim, stripes=stripes)


broadcast = Sbp("broadcast")
partial_sum = Sbp("partial", reduction="sum")
partial_avg = Sbp("partial", reduction="avg")
partial_max = Sbp("partial", reduction="max")
partial_min = Sbp("partial", reduction="min")
