import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autotest import Placement, all_placement, all_sbp, sbp
from autotest._draw.layouts import can_hold
from autotest._draw.meshes import _placements
from autotest._draw.terms import partial_terms
from autotest._oracle.tensors.assembly import Malformed, assemble
from autotest._oracle.tensors.closeness import Strictness, identical
from autotest._program.replay import shard
from autotest.placement import Layout, members, mesh_shape
from autotest.sbp import Sbp
from autotest.targets.protocol import Piece

SQUARE = Placement("cpu", [[0, 1], [2, 3]])
FLOATS = {torch.float16: 16, torch.bfloat16: 32, torch.float32: 32, torch.float64: 64}


@given(st.integers(0, 40), st.integers(1, 8))
def test_shards_are_sized_as_by_torch_chunk(size, count):
    layout = Layout(Placement("cpu", range(count)), (sbp.split(0),))
    chunks = [each.tolist() for each in torch.arange(size).chunk(count)]
    assert [list(layout.indices([size], rank)[0]) for rank in range(count)] == chunks + [[]] * (
        count - len(chunks)
    )


@pytest.mark.parametrize(
    ("shape", "layout", "classes"),
    [
        ((4, 3), (sbp.split(0), sbp.split(0)), {"even"}),
        ((6, 3), (sbp.split(0), sbp.split(0)), {"uneven"}),
        ((4, 1), (sbp.split(0), sbp.split(1)), {"even", "empty"}),
        ((), (sbp.partial_max, sbp.broadcast), {"partial", "broadcast"}),
    ],
)
def test_layout_classes(shape, layout, classes):
    assert Layout(SQUARE, layout).classes(shape) == classes


def in_any_order(terms, reduction):
    combine = {"max": torch.maximum, "min": torch.minimum}.get(reduction, torch.add)
    for first, *rest in itertools.permutations(terms):
        for term in rest:
            first = combine(first, term)
        yield first / len(terms) if reduction == "avg" else first


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from([*FLOATS, torch.int8, torch.uint8, torch.int64, torch.bool]))
    if dtype in FLOATS:
        elements = st.floats(width=FLOATS[dtype])
    else:
        elements = (
            st.booleans()
            if dtype is torch.bool
            else st.integers(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
    return torch.tensor(draw(st.lists(elements, max_size=6)), dtype=dtype)


@given(tensors(), st.sampled_from(["sum", "max", "min"]), st.integers(1, 4), st.integers(0, 99))
def test_terms_reduce_to_the_value_exactly(value, reduction, count, seed):
    terms = partial_terms(value, reduction, count, np.random.default_rng(seed))
    assert all(identical(total, value) for total in in_any_order(terms, reduction))


@given(st.lists(st.integers(-(2**20), 2**20), max_size=6), st.integers(2, 4), st.integers(0, 99))
def test_terms_of_a_mean_are_exact(numbers, count, seed):
    value = torch.tensor(numbers) / 1024
    terms = partial_terms(value, "avg", count, np.random.default_rng(seed))
    assert all(identical(total, value) for total in in_any_order(terms, "avg"))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32, torch.complex64])
def test_several_ranks_hold_a_term_even_of_zero(dtype):
    value = torch.tensor([0, 1, -7, 0.3] * 20).to(dtype)
    terms = torch.stack(partial_terms(value, "sum", 2, np.random.default_rng(0)))
    assert (terms != 0).sum(0).eq(2).float().mean() > 0.9 and (terms[:, ::4] != 0).all()


AXES = st.sampled_from(
    [sbp.broadcast, sbp.split(0), sbp.split(1), Sbp("split", 0, stripes=2), sbp.partial_sum]
)


@given(st.integers(0, 7), st.integers(0, 4), AXES, AXES)
def test_pieces_assemble_into_the_whole(rows, columns, first, second):
    layout, value = Layout(SQUARE, (first, second)), torch.arange(rows * columns * 1.0).view(rows, columns)
    terms = partial_terms(value, "sum", layout.count_along("partial"), np.random.default_rng(0))
    pieces = {
        rank: Piece(
            shard(terms[layout.index_along("partial", rank)], layout.indices(value.shape, rank)),
            (rows, columns),
            value.dtype,
            layout,
        )
        for rank in members(SQUARE)
    }
    assert identical(assemble(pieces, Strictness()).value, value)


def test_a_mean_along_one_axis_of_a_sum_along_another():
    layout = Layout(SQUARE, (sbp.partial_avg, sbp.partial_sum))
    pieces = {rank: Piece(torch.tensor(rank + 1.0), (), torch.float32, layout) for rank in range(4)}
    assert assemble(pieces, Strictness()).value == 5


def test_replicas_may_round_differently_only_where_hardware_does():
    layout = Layout.broadcast(Placement("cpu", [0, 1]))
    pieces = {rank: Piece(torch.tensor([1 + rank * 2**-23]), (1,), torch.float32, layout) for rank in (0, 1)}
    assert assemble(pieces, Strictness(exact_replicas=False)).value == 1
    with pytest.raises(Malformed, match="replicas differ"):
        assemble(pieces, Strictness())


def test_such_replicas_are_judged_by_the_worst():
    layout = Layout.broadcast(Placement("cpu", [0, 1]))
    pieces = {rank: Piece(torch.tensor([1 + rank * 2**-18]), (1,), torch.float32, layout) for rank in (0, 1)}
    assert assemble(pieces, Strictness(exact_replicas=False), torch.ones(1)).value == 1 + 2**-18


def test_a_large_tensor_is_dealt_into_terms_block_by_block():
    value = torch.randn(600, 1000, generator=torch.Generator().manual_seed(0))
    terms = partial_terms(value, "sum", 3, np.random.default_rng(0))
    assert torch.equal(sum(each.double() for each in terms).float(), value)
    assert all((each != 0).float().mean() > 0.5 for each in terms)


def test_four_ranks_have_a_square_subsets_axes_of_one_a_permutation_and_a_slice():
    assert [each.ranks for each in _placements(4, "cpu", None)] == [
        [0, 1, 2, 3],
        [[0, 1], [2, 3]],
        [0, 1],
        [1, 2, 3],
        [[0, 1, 2, 3]],
        [[0], [1], [2], [3]],
        [[0, 2], [1, 3]],
        [0, 2],
        [0, 1, 2],
    ]


@pytest.mark.parametrize(("size", "shape"), [(6, (2, 3)), (8, (2, 2, 2)), (64, (2, 2, 16))])
def test_more_ranks_have_more_axes(size, shape):
    assert shape in map(mesh_shape, _placements(size, "cpu", None))


def test_all_sbp():
    row = all_placement()[0]
    assert (
        repr(all_sbp(row, max_dim=2))
        == "[(B,), (S(0),), (S(1),), (P(sum),), (P(avg),), (P(max),), (P(min),)]"
    )
    assert all_sbp(row, 3, except_broadcast=True, except_partial_sum=True, valid_split_axis=[2]) == [
        (sbp.split(2),)
    ]
    assert not can_hold(sbp.partial_max, torch.complex64)


@pytest.mark.parametrize("ranks", [[], [0, 0], [[0, 1], [2]], [-1], "01", [0.5], None])
def test_bad_ranks_are_named(ranks):
    with pytest.raises(ValueError, match=r"ranks.*got"):
        Placement("cpu", ranks)
