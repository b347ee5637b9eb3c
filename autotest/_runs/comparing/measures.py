"""How far one tensor is from another."""

import math
from dataclasses import dataclass

import torch

_CHUNK = 1 << 18
EPSILON = {
    name: torch.finfo(getattr(torch, name)).eps for name in ("float64", "float32", "float16", "bfloat16")
}


def is_half(dtype: str) -> bool:
    return EPSILON.get(dtype, 1) > EPSILON["float32"]


def floor_of(precision: str) -> float:
    """The relative error that is rounding without any look at the noise: that of a sum in another order."""
    return EPSILON[precision] / 2 if is_half(precision) else 32 * EPSILON[precision]


@dataclass(frozen=True)
class Measure:
    """Sums over the elements, of which `d` is the actual tensor less the expected one, `e`."""

    count: int = 0
    ee: float = 0.0
    de: float = 0.0
    dd: float = 0.0

    @classmethod
    def between(cls, actual: torch.Tensor, expected: torch.Tensor) -> "Measure":
        """Elements that are infinite or NaN on both sides are equal."""
        if actual.numel() != expected.numel():
            return cls(expected.numel(), 1.0, 0.0, math.inf)
        total = cls()
        sides = (torch.view_as_real(side) if side.is_complex() else side for side in (actual, expected))
        for one, two in zip(*(side.reshape(-1).split(_CHUNK) for side in sides), strict=True):
            one, two = one.double(), two.double()
            gaps = one - two
            if not math.isfinite(dd := float(gaps @ gaps)):
                is_same = (one == two) | (one.isnan() & two.isnan())
                gaps, two = gaps.masked_fill(is_same, 0), two.nan_to_num(0, 0, 0)
                dd = float(gaps @ gaps) if gaps.isfinite().all() else math.inf
            total += cls(len(two), float(two @ two), float(gaps @ two) if math.isfinite(dd) else 0.0, dd)
        return total

    def __add__(self, other: "Measure") -> "Measure":
        return Measure(self.count + other.count, self.ee + other.ee, self.de + other.de, self.dd + other.dd)

    @property
    def error(self) -> float:
        return math.sqrt(self.dd)

    @property
    def size(self) -> float:
        return math.sqrt(self.ee)

    @property
    def relative(self) -> float:
        return self.error / self.size if self.ee else math.inf if self.dd else 0.0

    @property
    def factor(self) -> float:
        """The multiple of the expected tensor that is nearest to the actual one."""
        return 1 + self.de / self.ee if self.ee else 1.0

    def times(self, factor: float) -> "Measure":
        """Were the actual tensor that many times as large."""
        more = factor - 1
        dd = more * more * self.ee + 2 * more * factor * self.de + factor * factor * self.dd
        return Measure(self.count, self.ee, more * self.ee + factor * self.de, max(dd, 0.0))

    def swapped(self) -> "Measure":
        return Measure(
            self.count,
            max(self.ee + 2 * self.de + self.dd, 0.0) if math.isfinite(self.dd) else self.ee,
            -self.de - self.dd if math.isfinite(self.dd) else 0.0,
            self.dd,
        )
