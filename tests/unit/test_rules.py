"""Each rule accepts another right answer and refuses a wrong one. The table fits torch's own ops."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

from autotest._catalog.names import op_name, torch_op_names
from autotest._oracle.rules import RULES, rule_for

T = torch.tensor
DTYPES = [torch.float32, torch.complex64]


def drawn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(len(shape)))


def phases(like):
    count = like.shape[-1]
    return (
        torch.exp(1j * torch.arange(1.0, count + 1)) if like.is_complex() else -((-1) ** torch.arange(count))
    )


def judge(op, actual, *args, **kwargs):
    rule_for(op_name(op)).compare(actual, op(*args, **kwargs), *args, **kwargs)


def refuses(op, actual, *args, **kwargs):
    with pytest.raises(AssertionError, match="expected"):
        judge(op, actual, *args, **kwargs)


def test_every_key_is_a_canonical_name():
    for name in RULES:
        if name.startswith("torch.ops."):
            assert op_name(functools.reduce(getattr, name.split(".")[1:], torch)) == name
    others = [name for name in RULES if name not in torch_op_names() and ".ops." not in name]
    assert others == ["torch.distributed.tensor.empty"]  # which `sweep --rules` calls by this name


@pytest.mark.filterwarnings("ignore")
def test_every_random_entry_of_op_db_has_a_rule():
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    factories = {"randn", "randint"}  # without a tensor argument they make a constant, not a step
    missing = []
    for info in op_db:
        seeded = "wrapper_set_seed" in getattr(getattr(info.op, "__code__", None), "co_names", ())
        if (seeded or info.has_nondeterministic_output) and info.name not in factories:
            names = [info.name, *(f"torch.{each}" for each in (info.name, f"Tensor.{info.name}"))]
            if not any(name in RULES or f"{name}_" in RULES for name in names):
                missing.append(info.name)
    assert missing == ["item"]  # it is wrapped, but draws nothing


DECOMPOSITIONS = [
    (torch.linalg.eigh, (5, 5), {}),
    (torch.linalg.eigh, (5, 5), {"UPLO": "U"}),
    (torch.linalg.eig, (5, 5), {}),
    (torch.linalg.svd, (5, 3), {}),
    (torch.linalg.svd, (3, 5), {"full_matrices": False}),
    (torch.svd, (5, 3), {"some": False}),
    (torch.svd, (5, 3), {"compute_uv": False}),
    (torch.linalg.qr, (5, 3), {"mode": "complete"}),
    (torch.linalg.qr, (3, 5), {"mode": "r"}),
    (torch.geqrf, (5, 3), {}),
    (torch.linalg.lu, (5, 3), {}),
    (torch.linalg.lu_factor_ex, (3, 5), {}),
    (torch.linalg.ldl_factor, (6, 6), {}),
    (torch.linalg.ldl_factor_ex, (6, 6), {"hermitian": True}),
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("op", "shape", "options"), DECOMPOSITIONS)
def test_other_rounding_passes_and_a_small_error_in_any_factor_fails(op, shape, options, dtype):
    matrix = drawn(2, *shape, dtype=dtype)
    own = op(matrix, **options)
    wide = op(matrix.to(torch.promote_types(dtype, torch.float64)), **options)
    judge(op, [each.to(like.dtype) for each, like in zip(wide, own, strict=True)], matrix, **options)
    for number, factor in enumerate(own):
        if factor.any() and factor.dtype is not torch.int32:
            wrong = factor.clone()
            wrong[1] *= 1.001
            refuses(op, [*own[:number], wrong, *own[number + 1 :]], matrix, **options)


@pytest.mark.parametrize("dtype", DTYPES)
def test_signs_and_phases_are_open(dtype):
    matrix = drawn(2, 4, 4, dtype=dtype)
    turn = phases(matrix)
    w, v = torch.linalg.eigh(matrix)
    judge(torch.linalg.eigh, (w, v * turn), matrix)
    refuses(torch.linalg.eigh, (w, v.flip(-1)), matrix)
    refuses(torch.linalg.eigh, (w, v), matrix, "U")
    u, s, vh = torch.linalg.svd(matrix)
    judge(torch.linalg.svd, (u * turn, s, vh / turn[:, None]), matrix)
    refuses(torch.linalg.svd, (u * turn, s, vh), matrix)
    q, r = torch.linalg.qr(matrix)
    judge(torch.linalg.qr, (q * turn, r / turn[:, None]), matrix)
    w, v = torch.linalg.eig(matrix)
    judge(torch.linalg.eig, (w.flip(-1), (v * phases(v)).flip(-1)), matrix)
    refuses(torch.linalg.eig, (w.flip(-1), v), matrix)
    judge(torch.linalg.eigvals, w.flip(-1), matrix)
    refuses(torch.linalg.eigvals, w[:, [0, 0, 2, 3]], matrix)


def test_repeated_eigenvalues_take_any_basis():
    basis, same = torch.linalg.qr(drawn(3, 3))[0], torch.eye(3)[:, [0, 0, 2]]
    judge(torch.linalg.eigh, (torch.ones(3), basis), torch.eye(3))
    refuses(torch.linalg.eigh, (torch.ones(3), same), torch.eye(3))
    refuses(torch.linalg.eig, (torch.ones(3) + 0j, same + 0j), torch.eye(3))


def test_tied_pivots_are_open_but_small_ones_are_not():
    swapped = T([2, 2], dtype=torch.int32)
    judge(torch.linalg.lu_factor, (T([[-1.0, 3], [-1, 5]]), swapped), T([[1.0, 2], [-1, 3]]))
    refuses(torch.linalg.lu_factor, (T([[1.0, 3], [2, -4]]), swapped), T([[2.0, 2], [1, 3]]))


def test_least_squares_below_full_rank_takes_any_minimiser():
    matrix, sides = T([[1.0, 1], [2, 2], [0, 0]]), T([1.0, 0, 1])
    own = torch.linalg.lstsq(matrix, sides, driver="gelsd")
    judge(torch.linalg.lstsq, (T([0.2, 0]), *own[1:]), matrix, sides, driver="gelsd")
    refuses(torch.linalg.lstsq, (T([0.2, 0.01]), *own[1:]), matrix, sides, driver="gelsd")
    wide = T([[1.0, 1]])
    refuses(torch.linalg.lstsq, (T([2.0, 0]), *torch.linalg.lstsq(wide, T([2.0]))[1:]), wide, T([2.0]))


TIES = [
    (torch.cummax, (T([1.0, 1, 0, 1]), 0), (T([1.0] * 4), T([0, 0, 0, 1])), (T([1.0] * 4), T([1, 1, 1, 1]))),
    (torch.mode, (T([1, 1, 2, 2, 3]),), (T(2), T(2)), (T(3), T(4))),
    (torch.median, (T([1.0, 1, 2]), 0), (T(1.0), T(0)), (T(1.0), T(2))),
    (torch.sort, (T([1.0, 1]),), (T([1.0, 1]), T([1, 0])), (T([1.0, 1]), T([0, 0]))),
    (torch.topk, (T([1.0, 3, 2]), 2, 0, True, False), (T([2.0, 3]), T([2, 1])), (T([1.0, 3]), T([0, 1]))),
    (
        torch.unique,
        (T([5, 7, 5]), False, True, True),
        (T([7, 5]), T([1, 0, 1]), T([1, 2])),
        (T([7, 5]), T([1, 0, 1]), T([2, 1])),
    ),
    (
        F.max_pool1d_with_indices,
        (torch.ones(1, 4), 2, 1, 0, 2),
        (torch.ones(1, 2), T([[2, 3]])),
        (torch.ones(1, 2), T([[1, 3]])),
    ),
    (
        F.adaptive_max_pool2d_with_indices,
        (torch.ones(1, 2, 4), (1, 2)),
        (torch.ones(1, 1, 2), T([[[5, 3]]])),
        (torch.ones(1, 1, 2), T([[[6, 3]]])),
    ),
]


@pytest.mark.parametrize(("op", "args", "right", "wrong"), TIES)
def test_any_tied_element_may_be_named(op, args, right, wrong):
    judge(op, right, *args)
    refuses(op, wrong, *args)


INDEX, SOURCE = T([0, 0, 1]), T([1.0, 2, 3])
WRITES = {
    "torch.scatter": (torch.zeros(3), 0, INDEX, SOURCE),
    "torch.index_copy_": (torch.zeros(3), 0, INDEX, SOURCE),
    "torch.index_put": (torch.zeros(3), (INDEX,), SOURCE),
    "torch.put_": (torch.zeros(3), INDEX, SOURCE),
    "torch.Tensor.__setitem__": (torch.zeros(3), INDEX, SOURCE),
    "torch.nn.functional.max_unpool1d": (SOURCE, INDEX, 1),
}


@pytest.mark.parametrize("name", WRITES)
def test_any_one_duplicate_may_stay(name):
    rule, args, own = rule_for(name), WRITES[name], T([2.0, 3, 0])
    assert rule.nearest(T([1.0, 3, 0]), own, *args).tolist() == [1, 3, 0]
    assert rule.nearest(T([3.0, 1, 1]), own, *args).tolist() == [2, 3, 0]
    for actual, nearest in (([0.0, 5, 7], [0, 5, 7]), ([5.0, 0, 0], [5, 5, 7])):
        assert rule.gradient(T(actual), T([5.0, 5, 7]), SOURCE, own, *args).tolist() == nearest


@pytest.mark.parametrize(
    ("op", "args"), [(torch.msort, ()), (torch.median, ()), (torch.quantile, (0.5,)), (F.max_pool1d, (3,))]
)
def test_tied_elements_share_their_gradient(op, args):
    source = T([2.0, 2, 1]).view((1, 3) if op is F.max_pool1d else 3)

    def is_right(*gradient):
        actual, expected = (T(each).view(source.shape) for each in (gradient, [4.0, 0, 0]))
        nearest = rule_for(op_name(op)).gradient(actual, expected, source, op(source, *args), source, *args)
        return torch.equal(nearest, actual)

    assert is_right(0.0, 4, 0) and is_right(2.0, 2, 0)
    assert not is_right(4.0, 4, 0) and not is_right(0.0, 0, 4)


def test_a_degenerate_gradient_is_still_checked_along_the_matrix():
    matrix, expected = torch.eye(2), T([[1.0, 0], [0, 3]])
    nearest = functools.partial(rule_for("torch.linalg.eigvalsh").gradient, expected=expected, source=matrix)
    for actual, right in ((T([[2.0, 1], [1, 2]]), True), (expected * 1.1, False)):
        assert torch.equal(nearest(actual, result=torch.ones(2), _=matrix), actual) == right


@pytest.mark.parametrize(
    ("op", "args", "wrong"),
    [
        (torch.multinomial, (T([1.0, 0, 1]), 2), T([0, 0])),
        (torch.multinomial, (T([1.0, 0, 1]), 2, True), T([0, 1])),
        (F.gumbel_softmax, (T([1.0, 2]),), T([0.5, 0.6])),
        (F.gumbel_softmax, (T([1.0, 2]), 1, True), T([0.5, 0.5])),
        (F.fractional_max_pool2d, (drawn(1, 4, 4), 2, 2), torch.zeros(1, 2, 2)),
        (torch.svd_lowrank, (drawn(5, 4), 2), (torch.eye(5, 2), torch.ones(2), torch.eye(4, 2))),
        (torch.pca_lowrank, (drawn(5, 4), 4), torch.svd(drawn(5, 4))),
    ],
)
def test_a_whole_draw_is_checked(op, args, wrong):
    joint = rule_for(op_name(op)).joint
    for _ in range(20):
        joint(op(*args), *args)
    with pytest.raises(AssertionError, match="expected"):
        joint(wrong, *args)


def test_only_the_undefined_part_is_left_out():
    base = torch.zeros(4)
    assert rule_for("torch.Tensor.resize_").undefined(base, base[:3])[0].tolist() == [0, 0, 0, 1]
    assert rule_for("torch.as_strided").undefined(base[:3], base[1::2])[0].tolist() == [1, 0, 1]
    result = torch.linalg.cholesky_ex(T([[[1.0]], [[-math.e]]]))
    assert rule_for("torch.linalg.cholesky_ex").undefined(result)[0].flatten().tolist() == [0, 1]
    result = torch.ops.aten._linalg_solve_ex(T([[[1.0]], [[0.0]]]), torch.ones(2, 1, 1))
    solution, *others = rule_for("torch.ops.aten._linalg_solve_ex").undefined(result)
    assert (solution.flatten().tolist(), others) == ([0, 1], [None] * 3)
