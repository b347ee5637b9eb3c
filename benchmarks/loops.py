"""The loops that people write without autotest. Each runs the cases that autotest has just run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.testing import assert_close
from torch.testing._internal.distributed._tensor.common_dtensor import DTensorConverter

Function = Callable[..., Any]


@dataclass
class Operand:
    shape: tuple[int, ...]
    placement: Any

    def draw(self) -> torch.Tensor:
        return torch.randn(self.shape)

    def distribute(self, tensor: torch.Tensor, mesh: DeviceMesh) -> DTensor:
        """torch cannot scatter uneven stripes, so each rank cuts those from its own, equal copy."""
        stripes = getattr(self.placement, "split_factor", 1)
        is_uneven = stripes > 1 and self.shape[self.placement.dim] % (stripes * mesh.size())
        return distribute_tensor(tensor, mesh, [self.placement], src_data_rank=None if is_uneven else 0)


Case = Sequence[Operand]  # the inputs, and last the output's gradient


def hand_written(op: Function, cases: Sequence[Case], mesh: DeviceMesh) -> None:
    for *operands, seed in cases:
        plain, gradient = [each.draw().requires_grad_() for each in operands], seed.draw()
        spread = [
            each.distribute(tensor.detach(), mesh).requires_grad_()
            for tensor, each in zip(plain, operands, strict=True)
        ]
        expected, actual = op(*plain), op(*spread)
        assert_close(actual.full_tensor(), expected, rtol=1e-4, atol=1e-4)
        expected.backward(gradient)
        actual.backward(seed.distribute(gradient, mesh))
        for ours, theirs in zip(plain, spread, strict=True):
            assert_close(theirs.grad.full_tensor(), ours.grad, rtol=1e-4, atol=1e-4)  # type: ignore[union-attr]


def floor(op: Function, cases: Sequence[Case], mesh: DeviceMesh) -> None:
    """The op on both sides, forward and backward. Nothing is checked, and no input is sent anywhere."""

    def own_part(whole: torch.Tensor, placement: Any) -> DTensor:
        local = whole.detach()
        if getattr(placement, "split_factor", 1) > 1:
            return distribute_tensor(local, mesh, [placement], src_data_rank=None)
        if placement.is_shard():
            dim = placement.dim
            local = [*local.chunk(mesh.size(), dim), *[local.narrow(dim, 0, 0)] * mesh.size()][
                mesh.get_rank()
            ]
        return DTensor.from_local(local.clone(), mesh, [placement], shape=whole.shape, stride=whole.stride())

    for *operands, seed in cases:
        plain, gradient = [each.draw().requires_grad_() for each in operands], seed.draw()
        spread = [
            own_part(tensor, each.placement).requires_grad_()
            for tensor, each in zip(plain, operands, strict=True)
        ]
        op(*plain).backward(gradient)
        op(*spread).backward(own_part(gradient, seed.placement))


def converter(op: Function, samples: Sequence[Sequence[tuple[int, ...]]], mesh: DeviceMesh) -> int:
    """As PyTorch's own op tests do it: one reference result, and each even layout. Returns the cases."""
    count = 0
    for shapes in samples:
        plain = tuple(torch.randn(shape) for shape in shapes)
        expected = op(*plain)
        for spread, _ in DTensorConverter(mesh, plain, {}):
            assert_close(op(*spread).full_tensor(), expected, rtol=1e-4, atol=1e-4)
            count += 1
    return count
