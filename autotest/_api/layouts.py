"""List or draw placements and layouts. The lists are plain values, fit for `parametrize`."""

import itertools
from collections.abc import Sequence
from typing import Any

from autotest import sbp
from autotest._draw.choices import Choices, Kind
from autotest._draw.generators import Generator, resolve
from autotest._draw.layouts import PARTIALS, checked_placement
from autotest._draw.meshes import placements
from autotest.placement import Placement, mesh_shape
from autotest.sbp import Sbp

__all__ = ["all_placement", "all_sbp", "random_placement", "random_sbp"]


def all_placement() -> list[Placement]:
    """All ranks in a row, in an N-D mesh where they factor, and in other orders and subsets."""
    return list(placements())


def random_placement() -> Generator:
    """One of `all_placement()`."""
    return Generator(lambda choices, _: _pick(choices, "placement", all_placement()), "random_placement()")


def all_sbp(
    placement: Any,
    max_dim: Any = 0,
    *,
    except_split: bool = False,
    except_broadcast: bool = False,
    except_partial_sum: bool = False,
    valid_split_axis: int | Sequence[int] | None = None,
) -> list[tuple[Sbp, ...]]:
    """Every layout on `placement`, with one sbp for each mesh axis: broadcast, a split of each dimension
    below `max_dim` (and among `valid_split_axis`, if given), and each kind of partial, all of which
    `except_partial_sum` leaves out. No layout mixes two kinds of partial."""
    axes = len(mesh_shape(checked_placement(resolve(placement))))
    max_dim, valid = resolve(max_dim, int), resolve(valid_split_axis, int)
    if not isinstance(max_dim, int) or max_dim < 0:
        raise ValueError(f"all_sbp: max_dim must be a whole number, 0 or more, got max_dim={max_dim!r}")
    dims = range(max_dim) if valid is None else [valid] if isinstance(valid, int) else valid
    kinds = [] if except_broadcast else [sbp.broadcast]
    kinds += [] if except_split else [sbp.split(dim) for dim in dims if dim < max_dim]
    kinds += [] if except_partial_sum else PARTIALS
    if not kinds:
        raise ValueError(
            f"all_sbp: the options leave no sbp, with max_dim={max_dim} and valid_split_axis={valid!r}"
        )
    return [mix for mix in itertools.product(kinds, repeat=axes) if len(set(mix) & set(PARTIALS)) < 2]


def random_sbp(placement: Any, max_dim: Any = 0, **options: Any) -> Generator:
    """One of `all_sbp(placement, max_dim, **options)`."""
    return Generator(
        lambda choices, _: _pick(choices, "layout", all_sbp(placement, max_dim, **options)), "random_sbp()"
    )


def _pick(choices: Choices, kind: str, options: Sequence[Any]) -> Any:
    return options[choices.pick(f"{choices.name(kind)}.sbp0", Kind.LAYOUT, len(options))]
