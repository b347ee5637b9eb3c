"""Find where a plan puts each element of the weights, by running it on copies that hold codes for them.

An element's code is its position among all elements. Half precision has few distinct numbers, so each copy,
a *probe*, holds one digit of the codes. A digit is written as a number from 256 up to 512: then padding is
no digit, and nor is a digit that the plan has divided or multiplied by a number of ranks.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch.distributed.tensor import DTensor

from autotest._models.template import Template
from autotest._recording.capture.pieces import Elements

_LOW = 256
_MOST_COPIES = 64  # of one element in one tensor; more are a constant that happens to look like a code


class Probing:
    """Reads this rank's part of one probe after another."""

    def __init__(self, template: Template) -> None:
        self._template = template
        weights = {
            name: weight
            for name, weight in template.distinct.items()
            if name in template.parameters and weight.is_floating_point() and weight.element_size() > 1
        }
        ends = list(itertools.accumulate(weight.numel() for weight in weights.values()))
        self._starts, self._total = dict(zip(weights, [0, *ends], strict=False)), max(ends, default=0)
        self._base = int(1 / max([2.0**-23, *(torch.finfo(weight.dtype).eps for weight in weights.values())]))
        self.digits = next(count for count in itertools.count(1) if self._base**count >= self._total)
        self._codes: dict[str, torch.Tensor] = {}  # negative for an element that is none of the plain model's

    def probe(self, digit: int) -> torch.nn.Module:
        def values(name: str, tensor: torch.Tensor) -> torch.Tensor:
            if name not in self._starts:
                return tensor.clone()
            digits = (torch.arange(tensor.numel()) + self._starts[name]) // self._base**digit % self._base
            return (_LOW * (1 + digits.double() / self._base)).to(tensor.dtype).view(tensor.shape)

        return self._template.copy(values)

    def read(self, digit: int, parameters: Mapping[str, torch.Tensor]) -> None:
        for path, tensor in parameters.items():
            if not tensor.is_floating_point() or torch.finfo(tensor.dtype).eps * self._base > 1:
                continue  # the plan has cast it to a dtype that cannot hold the digits
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            digits = (whole.detach().cpu().flatten().double() / _LOW - 1) * self._base
            codes = self._codes.setdefault(path, torch.zeros(len(digits), dtype=torch.int64))
            is_valid = (digits >= 0) & (digits < self._base) & (digits.frac() == 0) & (codes >= 0)
            self._codes[path] = (codes + digits.where(is_valid, 0).long() * self._base**digit).where(
                is_valid, -1
            )

    def found(self) -> dict[str, list[Elements]]:
        """By the first name of each plain weight."""
        found, bounds = defaultdict(list), torch.tensor([*self._starts.values(), self._total])
        for path in list(self._codes):
            codes, sources = self._codes.pop(path).sort(stable=True)
            cuts = torch.searchsorted(codes, bounds).tolist()
            for (name, start), (first, last) in zip(
                self._starts.items(), itertools.pairwise(cuts), strict=True
            ):
                own = codes[first:last]
                # A tensor may hold an element twice.
                copy = torch.arange(len(own)) - torch.searchsorted(own, own)
                for number in copy.unique() if (copy < _MOST_COPIES).all() else ():
                    source, target = sources[first:last][copy == number], own[copy == number] - start
                    found[name].append(Elements(path, _compact(source), _compact(target)))
        return dict(found)


def _compact(positions: torch.Tensor) -> torch.Tensor:
    return positions.int() if int(positions.max()) < 2**31 else positions
