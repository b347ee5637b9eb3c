"""Each name, default and idiom of OneFlow's dialect, used as its tests use them."""

import typing
import unittest
from collections import OrderedDict

import numpy as np
import pytest

from autotest import Placement, sbp
from autotest._core.world import world
from autotest.compat.oneflow import *

SIZE_ON_IMPORT = random(2, 100).to(int)
VALUE_ON_IMPORT = SIZE_ON_IMPORT.value()
B, P, S = flow.sbp.broadcast, flow.sbp.partial_sum, flow.sbp.split
ROW = flow.placement("cpu", ranks=[0, 1])


def everyone():
    return all_placement()[0]


def test_all_sbp_has_splits_broadcast_and_only_the_sum():
    assert all_sbp(ROW, max_dim=2) == [(S(0),), (S(1),), (B,), (P,)]
    assert all_sbp(ROW) == all_sbp(ROW, max_dim=0, except_broadcast=True) == [(B,)]
    assert all_sbp(ROW, max_dim=3, valid_split_axis=[1, 5], except_partial_sum=True) == [(S(1),), (B,)]
    assert all_sbp(ROW, max_dim=3, valid_split_axis=0, except_broadcast=True) == [(S(0),), (P,)]
    assert all_sbp(ROW, max_dim=3, except_split=True).value() == [(B,), (P,)]
    assert len(all_sbp(flow.placement("cpu", [[0], [1]]), max_dim=1)) == len(all_sbp(dim=2, max_dim=1)) == 9


def test_placements_and_sbps_are_the_cores_with_more_attributes():
    grid = flow.placement(type="cpu", ranks=np.arange(4).reshape(2, 2))
    assert grid == Placement("cpu", [[0, 1], [2, 3]]) and grid.type == "cpu"
    assert grid.ranks.shape == np.array(grid.ranks).shape == (2, 2) and grid.ranks.size == 4
    assert 3 in grid.ranks and 4 not in grid.ranks and ROW.ranks == [0, 1]
    assert flow.placement.all("cpu").ranks == list(range(flow.env.get_world_size()))
    assert {sbp.broadcast: 1}[B] == {B: 1}[B()] == 1 and P() == sbp.partial_sum == P != B
    assert {each.ranks.size for each in all_placement()} == {world.size}
    assert {each.type for each in all_cpu_placement()} == {"cpu"}


def test_dtypes():
    assert (flow.float, flow.double, flow.int, flow.bool) == (
        torch.float32,
        torch.float64,
        torch.int32,
        torch.bool,
    )


def test_argument_lists(monkeypatch):
    given = OrderedDict(shape=[(2,), (3, 4)], device=["cpu", "cuda"])
    monkeypatch.delenv("ONEFLOW_TEST_CPU_ONLY", raising=False)
    assert GenArgList(given) == [((2,), "cpu"), ((2,), "cuda"), ((3, 4), "cpu"), ((3, 4), "cuda")]
    monkeypatch.setitem(os.environ, "ONEFLOW_TEST_CPU_ONLY", "1")
    assert GenArgDict(given) == [{"shape": (2,), "device": "cpu"}, {"shape": (3, 4), "device": "cpu"}]


@pytest.mark.parametrize(("size", "runs"), [(2, "1n1d 1n2d"), (4, "1n1d 1n4d 2n2d"), (8, "1n1d 2n4d")])
def test_skips_go_by_the_number_of_ranks(monkeypatch, size, runs):
    monkeypatch.setattr(world, "size", size)
    for name in ("1n1d", "1n2d", "1n4d", "2n2d", "2n4d"):
        marked = getattr(flow.unittest, f"skip_unless_{name}")()(lambda: None)
        assert getattr(marked, "__unittest_skip__", False) == (name not in runs)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: flow.nn, AttributeError, "flow.nn is not in"),
        (lambda: autotest(check_alclose=False), TypeError, "did you mean check_allclose"),
        (lambda: autotest(check_allclose="no"), ValueError, "check_allclose must be"),
        (lambda: autotest(check_values=False), TypeError, "unknown option"),
        (lambda: autotest(rtol=-1), ValueError, "rtol must be"),
        (lambda: autotest()(lambda: (yield)), TypeError, "generator"),
        (lambda: random_dtype(["floats"]), ValueError, "names from"),
        (lambda: all_sbp([0, 1]), TypeError, "flow.placement"),
        (lambda: all_sbp(ROW, max_dim=-1), ValueError, "max_dim"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_nothing_of_the_dialect_stays_outside_its_bodies():
    assert not hasattr(torch.ones(1), "oneflow")


@autotest(n=1)
def test_named_like_a_test_but_a_helper(test_case, placement, sbp):
    x = random_tensor(2, 8, 8).to_global(placement=placement, sbp=sbp)
    test_case.assertEqual((x.oneflow.placement, x.oneflow.sbp), (placement, sbp))
    test_case.assertEqual(x.placement.ranks.shape, placement.ranks.shape)
    y = x + x
    test_case.assertTrue(y.oneflow.is_global)
    np.testing.assert_array_equal(y.oneflow.detach().cpu().numpy(), y.pytorch.detach().numpy())
    return y, None, x.sum()


@autotest(n=1)
def _test_linear(test_case, placement, sbp):
    m = torch.nn.Linear(8, 8, bias=random())
    m.train(random())
    weight_sbp = random_sbp(placement, max_dim=2, except_partial_sum=True)
    m.weight = torch.nn.Parameter(m.weight.to_global(placement=placement, sbp=weight_sbp))
    test_case.assertEqual(m.oneflow.weight.sbp, tuple(weight_sbp))
    test_case.assertIs(type(m.pytorch.weight.detach()), torch.Tensor)
    return m(random_tensor(2, 8, 8).to_global(placement, sbp))


@autotest(n=3)
def _keeps_its_value(test_case, size, seen):
    test_case.assertEqual((size.value(), SIZE_ON_IMPORT.value()), (seen, VALUE_ON_IMPORT))
    x = random_tensor(1, size)
    test_case.assertEqual(set(x.sbp), {B})
    return x


@autotest(n=3)
def _for_one_device(test_case, device, seen):
    x = random_tensor(2, 4, 4).to(device)
    seen.update(x.sbp)
    return x.sin()


@globaltest
def _loop_in_a_helper(test_case):
    for sbp_ in all_sbp(everyone(), max_dim=2):
        _test_linear(test_case, everyone(), sbp_)


class TestGlobalStyle(flow.unittest.TestCase):
    @globaltest
    def test_sides_and_tuple_results(test_case):
        for placement in all_placement():
            for each in all_sbp(placement, max_dim=1):
                test_named_like_a_test_but_a_helper(test_case, placement, each)

    def test_parameters_from_a_method_without_a_decorator(test_case):
        _loop_in_a_helper(test_case)

    @globaltest
    def test_generators_drawn_outside_a_case(test_case):
        size = random(1, 50).to(int)
        _keeps_its_value(test_case, size, size.value())

    @globaltest
    def test_ranks_and_local_tensors(test_case):
        rank, size = flow.env.get_rank(), flow.env.get_world_size()
        x = torch.Tensor(np.arange(size)).to_global(everyone(), S(0))
        test_case.assertEqual(x.oneflow.to_local().numpy().tolist(), [rank])
        whole = x.to_global(sbp=[B()]).to_local()
        if rank == 0:
            test_case.assertEqual(whole.numpy().tolist(), list(range(size)))

    @globaltest
    def test_higher_derivatives_without_a_helper(test_case):
        x, y, seed = (random_tensor(2, 8, 8).to_global(everyone(), S(0)) for _ in range(3))
        first = torch.autograd.grad(x * y * y, [x, y], seed, True, True)
        second = torch.autograd.grad(first, [x, y], [seed, seed])
        for both in (first, second):
            np.testing.assert_allclose(both.oneflow[1].numpy(), both.pytorch[1].detach(), atol=1e-6)

    @globaltest
    def test_gradients_and_assigned_sides(test_case):
        x = random_tensor(2, 8, 8)
        x.oneflow = x.oneflow.to_global(everyone(), S(1))
        x.pytorch = x.pytorch.cpu()
        test_case.assertEqual(x.sbp, (S(1),))
        (x * 3).sum().backward()
        np.testing.assert_array_equal(x.oneflow.grad.numpy(), x.grad.pytorch)
        with test_case.assertRaisesRegex(ValueError, "one side alone"):
            x.pytorch = x.pytorch + 1

    @globaltest
    def test_a_module_as_a_whole(test_case):
        m = torch.nn.Linear(8, 8).to_global(flow.placement.all(everyone().type), B)
        return m(random_tensor(2, 8, 8).to_global(random_placement().value(), None))


@flow.unittest.skip_unless_1n1d()
class TestOneDeviceStyle(oneflow.unittest.TestCase):
    @globaltest
    def test_defaults_of_random_tensor(test_case):
        floats = [random_tensor(pin_memory=True).pytorch for _ in range(100)]
        test_case.assertEqual({each.ndim for each in floats}, {1, 2, 3, 4, 5})
        test_case.assertEqual({each.shape[0] for each in floats}, {1})
        test_case.assertEqual({size for each in floats for size in each.shape[1:]}, set(range(1, 8)))
        test_case.assertTrue(
            all(each.requires_grad and -1 <= each.min() <= each.max() < 1 for each in floats)
        )
        ints = [random_tensor(1, 200, dtype=int).pytorch.tolist() for _ in range(40)]
        test_case.assertEqual({each for row in ints for each in row}, set(range(-10, 11)))
        test_case.assertTrue((random_tensor(1, 9, low=3).pytorch >= 3).all())
        test_case.assertTrue((random_tensor(1, 9, high=-3).pytorch < -3).all())
        test_case.assertEqual(random_tensor(1, 2, low=2, high=2).pytorch.tolist(), [2, 2])
        test_case.assertEqual(random_tensor(ndim=0).shape, flow.Size([]))

    def test_a_helper_is_sharded_too(test_case):
        seen = set()
        for (device,) in GenArgList(OrderedDict(device=["cpu", "cuda"])):
            _for_one_device(test_case, device, seen)
        test_case.assertTrue(P in seen and seen & {S(0), S(1)})

    @autotest(n=5, auto_backward=False)
    def test_generators(test_case):
        test_case.assertIn((random(1, 4) * 8).to(int).value(), (8, 16, 24))
        for kind in (int, float, bool):
            test_case.assertIs(type(random().to(kind).value()), kind)
        test_case.assertIsInstance(random().to(_size_1_t).value(), int | tuple)
        test_case.assertIsInstance(random().to(_size_2_t).value(), int | tuple)
        test_case.assertEqual(len(random().to(typing.Tuple[int, float]).value()), 2)  # noqa: UP006
        test_case.assertIn((constant(7) | oneof("a", "b")).value(), (7, "a", "b"))
        x = random_tensor(2, 4, 4).to(gpu_device()).to(cpu_device())
        y = torch.roll(x, 1, dims=constant(0) | nothing())
        return torch.sum(y, 0, keepdim=random_bool()), torch.add(x, x, alpha=random_or_nothing(1, 3))

    @autotest(n=5, rtol=1e-3, atol=1e-4, check_graph=False)
    def test_modules(test_case):
        m = torch.nn.ELU(alpha=random() | nothing())
        m.train(random())
        device = random_device()
        m.to(device)
        return m(random_tensor().to(torch.device(device)))

    @autotest(n=5, auto_backward="auto", check_dtype=True)
    def test_dtypes(test_case):
        dtype = random_dtype(["float", "index"])
        x = random_tensor(dtype=int).to(device=random_device(), dtype=dtype)
        test_case.assertTrue(dtype == x.dtype == dtype.pytorch == dtype.oneflow)
        return x + x

    @autotest(n=5, include_complex=True, check_grad_use_random_data=False)
    def test_complex(test_case):
        return (random_tensor(2, 4).to(random_device()) * 2).abs()

    @autotest(n=2, auto_backward=False)
    def test_choices_and_item_assignment(test_case):
        index = choice_tensor(4, (2,), replace=False)
        test_case.assertEqual((index.dtype, len(set(index.numpy()))), (flow.int64, 2))
        x = random_tensor(2, 4, 4).to_global(everyone(), S(0))
        x[:, random(0, 4).to(int)] = random_tensor(1, 4).to_global(everyone(), S(0))
        return x

    @autotest
    def test_a_body_may_return_nothing(test_case):
        torch.Tensor([1, 2]).to(random_device()) + random_tensor(1, 2)

    @profile(torch.Tensor.add)
    def profile_add(test_case):
        raise AssertionError("a timing is not run")


if __name__ == "__main__":
    unittest.main()
