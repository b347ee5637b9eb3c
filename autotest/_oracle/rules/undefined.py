"""Parts of results that mean nothing. The arguments have the shapes and strides from before the call."""

from typing import Any

import torch

Masks = list[torch.Tensor | None]


def _offsets(tensor: torch.Tensor) -> torch.Tensor:
    """Where each element lies in the tensor's storage."""
    offsets = torch.tensor(tensor.storage_offset())
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        offsets = offsets.unsqueeze(-1) + torch.arange(size) * stride
    return offsets


def beyond_input(result: torch.Tensor, input: torch.Tensor, *_: Any, **__: Any) -> Masks:
    """What `resize_` adds, and what `as_strided` reaches outside the tensor."""
    return [~torch.isin(_offsets(result), _offsets(input))]


def copied_from_beyond(
    result: torch.Tensor, input: torch.Tensor, size: Any, stride: Any, storage_offset: Any = None
) -> Masks:
    return beyond_input(input.as_strided(size, stride, storage_offset), input)


def at_nonfinite(result: torch.Tensor, input: Any, *_: Any, **__: Any) -> Masks:
    """torch's recurrences for polynomials stop at a NaN, and return a variable that they never set."""
    return [~torch.as_tensor(input).isfinite().expand(result.shape)]


def results_from(first: int, result: Any, *_: Any, **__: Any) -> Masks:
    """Work space that only the op's own backward reads."""
    return [
        torch.ones(each.shape, dtype=torch.bool) if number >= first and torch.is_tensor(each) else None
        for number, each in enumerate(result)
    ]


def saved_statistics(result: Any, *args: Any, **kwargs: Any) -> Masks:
    """Batch norm has none in eval mode. `training` is its only flag."""
    flags = [each for each in args if isinstance(each, bool)]
    return results_from(3 if kwargs.get("training", any(flags)) else 1, result)


def failed_matrices(result: Any, *_: Any, **__: Any) -> Masks:
    """Where `info` reports a failure, the result is whatever the routine had got to."""
    values, *others, info = result  # aten's `_linalg_solve_ex` also gives its factorisation
    failed = (info != 0).view(*info.shape, *[1] * (values.ndim - info.ndim))
    return [failed.expand(values.shape), *[None] * len(others), None]


def failed_gradient(
    actual: torch.Tensor, expected: torch.Tensor, source: torch.Tensor, result: Any, *_: Any, **__: Any
) -> torch.Tensor:
    """A matrix whose factorisation failed has no gradient, and nor has a right-hand side that it was for."""
    values, info = result[0], result[-1]
    # `solve_ex` may take a batch of vectors, which gives a result with one dimension fewer.
    own_dims = 1 if source.ndim == 1 or source.ndim == values.ndim == info.ndim + 1 else 2
    failed = (info != 0).view(*info.shape, *[1] * own_dims)
    failed = failed.expand(torch.broadcast_shapes(failed.shape, source.shape)).sum_to_size(source.shape) > 0
    return actual.where(failed, expected)
