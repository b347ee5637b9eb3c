"""How a tensor lies along one mesh axis: split, broadcast or partial."""

import operator
from dataclasses import dataclass
from typing import Literal

__all__ = ["broadcast", "partial_avg", "partial_max", "partial_min", "partial_sum", "split"]


@dataclass(frozen=True, repr=False)
class Sbp:
    """Users make the plain forms below. `stripes` and `power` describe what a target's ops return."""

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


def split(dim: int) -> Sbp:
    """Each rank holds one chunk of dimension `dim`, sized as by `torch.chunk`."""
    if isinstance(dim, bool) or not hasattr(dim, "__index__"):
        raise TypeError(f"sbp.split: dim must be an integer, got {dim!r}")
    return Sbp("split", operator.index(dim))


broadcast = Sbp("broadcast")
partial_sum = Sbp("partial", reduction="sum")
partial_avg = Sbp("partial", reduction="avg")
partial_max = Sbp("partial", reduction="max")
partial_min = Sbp("partial", reduction="min")
