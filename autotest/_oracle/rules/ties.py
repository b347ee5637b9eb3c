"""Ops that pick or order elements. Any of several equal ones may be named."""

from typing import Any

import torch

from autotest._oracle.rules.elements import alike, numbered, require_below, require_equal, shared_out


def require_pointing(
    source: torch.Tensor, dim: int, indices: torch.Tensor, values: torch.Tensor, distinct: bool = True
) -> None:
    source = source.reshape(source.shape or 1)
    if indices.ndim < source.ndim:
        indices, values = indices.unsqueeze(dim), values.unsqueeze(dim)
    require_below(indices, source.shape[dim])
    require_equal(source.gather(dim, indices), values, "the elements that the indices point to")
    repeated = distinct and (indices.sort(dim).values.diff(dim=dim) == 0).any()
    assert not repeated, f"expected distinct indices, actual {indices.tolist()}"


def check_median(actual: Any, expected: Any, input: torch.Tensor, dim: int = -1, *_: Any, **__: Any) -> None:
    if isinstance(expected, torch.Tensor):
        return require_equal(actual, expected, "the value")
    require_equal(actual[0], expected[0], "the values")
    return require_pointing(input, dim, actual[1], actual[0])


def check_mode(actual: Any, expected: Any, input: torch.Tensor, dim: int = -1, *_: Any, **__: Any) -> None:
    """Any of the most frequent values is a mode."""
    require_pointing(input, dim, actual[1], actual[0])
    source = input.reshape(input.shape or 1)
    picks = [
        each[1] if each[1].ndim == source.ndim else each[1].unsqueeze(dim) for each in (actual, expected)
    ]
    got, due = ((source == source.gather(dim, each)).sum(dim).clamp(min=1) for each in picks)
    # A NaN upsets torch's own count, so its mode is not always the most frequent value.
    require_equal(got, torch.maximum(got, due), "how often the mode occurs")


def check_kthvalue(
    actual: Any, expected: Any, input: torch.Tensor, k: int, dim: int = -1, *_: Any, **__: Any
) -> None:
    check_median(actual, expected, input, dim)


def check_topk(
    actual: Any,
    expected: Any,
    input: torch.Tensor,
    k: int,
    dim: int | None = -1,
    largest: bool = True,
    sorted: bool = True,
) -> None:
    dim = -1 if dim is None else dim
    got, due = (each[0] if sorted else each[0].sort(dim).values for each in (actual, expected))
    require_equal(got, due, "the values")
    require_pointing(input, dim, actual[1], actual[0])


def check_sort(
    actual: Any, expected: Any, input: Any, dim: int = -1, *_: Any, stable: bool = False, **__: Any
) -> None:
    check_median(actual, expected, input, dim)
    if stable:
        require_equal(actual[1], expected[1], "the indices of a stable sort")


def check_argsort(actual: Any, expected: Any, input: Any, dim: int = -1, *rest: Any, **options: Any) -> None:
    values = input.gather(dim, expected)
    check_sort((values, actual), (values, expected), input, dim, stable=options.get("stable", any(rest[1:])))


def check_running(actual: Any, expected: Any, input: torch.Tensor, dim: int) -> None:
    """`cummax` and `cummin` may name any equal element that they have passed."""
    require_equal(actual[0], expected[0], "the values")
    require_pointing(input, dim, actual[1], actual[0], distinct=False)
    ahead = actual[1] >= torch.ones_like(actual[1]).cumsum(dim)
    assert not ahead.any(), f"expected no index beyond its own position, actual {actual[1].tolist()}"


def check_unique(
    actual: Any,
    expected: Any,
    input: torch.Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> None:
    """Unsorted, the values come in any order, and the inverse and the counts follow it."""

    def in_order(result: Any) -> list[torch.Tensor]:
        values = result[0].movedim(dim or 0, 0)
        order = torch.arange(len(values))
        for column in () if sorted or not values.numel() else values.reshape(len(values), -1).T.flip(0):
            order = order[column[order].argsort(stable=True)]
        return [values[order], *([result[-1][order]] if return_counts else [])]

    actual, expected = ([each] if isinstance(each, torch.Tensor) else each for each in (actual, expected))
    for got, due, what in zip(in_order(actual), in_order(expected), ("values", "counts"), strict=False):
        require_equal(got, due, f"the {what}, in order")
    if return_inverse:
        require_below(actual[1], actual[0].shape[dim or 0])
        restored = actual[0].index_select(dim or 0, actual[1].reshape(-1)).reshape(input.shape)
        require_equal(restored, input, "the elements that the inverse points to")


def tied_gradient(
    actual: torch.Tensor, expected: torch.Tensor, source: torch.Tensor, dim: Any
) -> torch.Tensor:
    """Without indices, the op does not say which of the equal elements along `dim` it took."""
    if source.numel() < 2:
        return expected
    lines, places = (
        each.reshape(-1) if dim is None else each.movedim(dim, -1) for each in (source, numbered(source))
    )
    ordered, order = lines.sort()
    starts = torch.ones_like(ordered, dtype=torch.bool)
    starts[..., 1:] = ~alike(ordered[..., 1:], ordered[..., :-1])
    groups = torch.zeros(source.numel(), dtype=torch.long)
    groups[places.gather(-1, order).reshape(-1)] = starts.reshape(-1).cumsum(0) - 1
    return shared_out(actual, expected, groups.view(source.shape))


def msort_gradient(actual: Any, expected: Any, source: Any, *_: Any) -> torch.Tensor:
    return tied_gradient(actual, expected, source, 0)


def median_gradient(actual: Any, expected: Any, source: Any, result: Any, *_: Any, **__: Any) -> torch.Tensor:
    return tied_gradient(actual, expected, source, None) if isinstance(result, torch.Tensor) else expected


def quantile_gradient(
    actual: Any,
    expected: Any,
    source: Any,
    result: Any,
    input: Any,
    q: Any,
    dim: Any = None,
    *_: Any,
    **__: Any,
) -> torch.Tensor:
    return tied_gradient(actual, expected, source, dim) if source is input else expected
