"""Max pooling, which may name any of a window's equal maxima. `pool` is the op, over `ndim` dimensions."""

import math
from typing import Any

import torch

from autotest._oracle.rules.elements import alike, require_below, require_equal, shared_out


def window_maxima(pool: Any, ndim: int, values: Any, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """For each plane, a matrix that says which inputs each output may have come from."""
    dtype = torch.promote_types(input.dtype, torch.float32)
    kwargs = {name: each.to(dtype) if torch.is_tensor(each) else each for name, each in kwargs.items()}
    shape, steps = input.shape[-ndim:], kwargs.get("dilation", args[3] if len(args) > 3 else 1)
    dilated = not any(kind in pool.__name__ for kind in ("adaptive", "fractional"))
    steps = torch.tensor(steps if dilated else 1).expand(ndim)
    grids = torch.meshgrid([torch.arange(size, dtype=dtype) for size in shape], indexing="ij")
    planes = math.prod(input.shape[:-ndim])

    def largest(grid: torch.Tensor) -> torch.Tensor:
        """Pooling the coordinates gives each window's ends, however the op lays its windows."""
        pooled = pool(grid.expand(input.shape).contiguous(), *args, **kwargs)
        return (pooled if torch.is_tensor(pooled) else pooled[0]).reshape(planes, -1, 1)

    ends = [(-largest(-grid), largest(grid)) for grid in grids]
    for plane in range(planes):
        found = alike(values.reshape(planes, -1, 1)[plane], input.reshape(planes, -1)[plane])
        for grid, (low, high), step in zip(grids, ends, steps, strict=True):
            at = grid.reshape(-1)
            found &= (low[plane] <= at) & (at <= high[plane]) & ((high[plane] - at) % step == 0)
        yield found


def check_pool(
    pool: Any, ndim: int, actual: Any, expected: Any, input: Any, *args: Any, **kwargs: Any
) -> None:
    if torch.is_tensor(expected):
        return require_equal(actual, expected, "the values")
    require_equal(actual[0], expected[0], "the values")
    require_below(actual[1][actual[1] != expected[1]], math.prod(input.shape[-ndim:]))
    got, due = (each[1].flatten(-ndim).flatten(0, -2) for each in (actual, expected))
    for plane, maxima in enumerate(window_maxima(pool, ndim, expected[0], input, *args, **kwargs)):
        for at in (got[plane] != due[plane]).nonzero().reshape(-1).tolist():
            assert maxima[at, got[plane, at]], (
                f"the index of window {at} in plane {plane}: expected one of "
                f"{maxima[at].nonzero().reshape(-1).tolist()}, actual {got[plane, at].item()}"
            )
    return None


def pool_gradient(
    pool: Any, ndim: int, actual: Any, expected: Any, source: Any, result: Any, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """Without indices, elements that tie for a window may share its gradient in any way."""
    draws = "fractional" in pool.__name__ and kwargs.get("_random_samples") is None
    if not torch.is_tensor(result) or source is not args[0] or draws or not result.numel():
        return expected
    groups = []
    for plane, maxima in enumerate(window_maxima(pool, ndim, result, *args, **kwargs)):
        size = maxima.shape[1]
        labels, before = torch.arange(size), None
        while before is None or not torch.equal(labels, before):  # windows that overlap join their ties
            least = torch.where(maxima, labels, size).amin(1, keepdim=True)
            labels, before = torch.minimum(labels, torch.where(maxima, least, size).amin(0)), labels
        groups.append(labels + plane * size)
    return shared_out(actual, expected, torch.stack(groups).view(source.shape))


def check_drawn_pool(ndim: int, result: Any, input: torch.Tensor, *_: Any, **__: Any) -> None:
    """Wherever the windows fell, each result is an element of its plane."""
    planes = input.flatten(-ndim)
    if torch.is_tensor(result):
        found = alike(result.flatten(-ndim).unsqueeze(-1), planes.unsqueeze(-2)).any(-1)
        assert found.all(), (
            f"expected elements of the input, actual {result.flatten(-ndim)[~found][0].item()}"
        )
    else:
        values, indices = (each.flatten(-ndim) for each in result)
        require_below(indices, planes.shape[-1])
        require_equal(planes.gather(-1, indices), values, "the elements that the indices point to")
