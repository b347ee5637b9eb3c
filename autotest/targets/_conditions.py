"""What the `when` of a `mapping.CallForm` may use. These get the reference's arguments, before the call."""

from typing import Any

import torch

from autotest._core.objects.tree import leaves


def _tensors(given: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(given) if isinstance(leaf, torch.Tensor)]


def tensors(*given: Any) -> bool:
    return all(isinstance(each, torch.Tensor) for each in given)


def numbers(*given: Any) -> bool:
    """Whether each is a number, a nest of numbers, or None."""
    return not _tensors(given)


def alike(*given: Any) -> bool:
    """Whether no type promotion is needed, whose rules each framework makes for itself."""
    found = _tensors(given)
    scalars = (each for each in given if isinstance(each, int | float | complex))
    return len({each.dtype for each in found}) == 1 and all(
        torch.result_type(found[0], each) == found[0].dtype for each in scalars
    )


def floats(*given: Any) -> bool:
    """Real floating-point tensors of one dtype."""
    return alike(*given) and _tensors(given)[0].is_floating_point()


def inexact(*given: Any) -> bool:
    return floats(*given) or (alike(*given) and _tensors(given)[0].is_complex())


def arithmetic(*given: Any) -> bool:
    return alike(*given) and _tensors(given)[0].dtype is not torch.bool


def filled(*given: Any) -> bool:
    """Whether each tensor has dimensions and elements."""
    return all(each.ndim and each.numel() for each in _tensors(given))


def finite(*given: Any) -> bool:
    return all(bool(each.isfinite().all()) for each in _tensors(given))


def no_gradient(*given: Any) -> bool:
    return not (torch.is_grad_enabled() and any(each.requires_grad for each in _tensors(given)))


def smooth(tensor: torch.Tensor, *kinks: Any) -> bool:
    """Whether no gradient is due at a kink or a NaN, where a framework may choose its own."""
    at_kink = any(bool((tensor == kink).any()) for kink in kinks if kink is not None)
    return no_gradient(tensor, kinks) or (finite(tensor, kinks) and not at_kink)


def plain_index(index: Any) -> bool:
    """Whether it has at most one tensor or list, and none of uint8, which only torch reads as a mask."""
    parts = index if isinstance(index, tuple) else (index,)
    advanced = [each for each in parts if isinstance(each, torch.Tensor | list | tuple | bool)]
    numbered = any(type(each) is int for each in parts)  # NumPy counts these as advanced too; torch does not
    return len(advanced) + numbered <= 1 and all(each.dtype != torch.uint8 for each in _tensors(parts))


def untied(tensor: torch.Tensor, dim: int) -> bool:
    """Whether no two elements along `dim` are equal, between which a framework may share a gradient."""
    return finite(tensor) and bool(tensor.sort(dim).values.diff(dim=dim).all())


def lacks_only(tensor: torch.Tensor, like: torch.Tensor, axes: Any) -> bool:
    """Whether the tensor has the shape of `like`, with just these axes left out or of size 1."""
    named = {axis % like.ndim for axis in axes}
    kept = [size for axis, size in enumerate(like.shape) if axis not in named]
    ones = [1 if axis in named else size for axis, size in enumerate(like.shape)]
    return len(named) == len(axes) and list(tensor.shape) in (kept, ones)
