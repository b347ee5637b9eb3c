"""Making, reading, copying and moving tensors."""

import pytest
import torch
from packaging.version import Version

from autotest import sbp
from autotest._adapters import load_target
from autotest._api.decorators import globaltest
from autotest._core.world import world
from autotest._draw.layouts import PARTIALS
from autotest.conformance._bench import Bench, numbered
from autotest.targets.protocol import holdable


@globaltest
def test_it_describes_itself() -> None:
    target = Bench().target
    assert load_target(target.name) is target, "`name` must be the name that it is registered under"
    Version(target.version())
    target.reset()
    assert target.work() >= 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.bool], ids=str)
@globaltest
def test_a_shard_reads_back(dtype: torch.dtype) -> None:
    bench = Bench()
    for shape in ((2 * world.size, 3), (2 * world.size - 1, 2), (world.size + 1, 2), (1, 2), (0, 2)):
        for layout in bench.layouts([sbp.broadcast, sbp.split(0), sbp.split(1)]):
            whole = numbered(*shape, dtype=dtype)
            if holdable(bench.target, layout, shape) != layout:
                with pytest.raises(NotImplementedError):
                    bench.place(whole, layout)
                continue
            tensor = bench.place(whole, layout)
            for _ in range(2):  # reading changes nothing
                bench.check(tensor, bench.piece(whole, layout))


@pytest.mark.parametrize("shape", [(), (3, 2)], ids=str)
@globaltest
def test_each_rank_keeps_its_own_term(shape: tuple[int, ...]) -> None:
    bench, whole = Bench(), numbered(*shape)
    for layout in bench.layouts(PARTIALS):
        try:
            tensor = bench.place(whole, layout)
        except Exception as error:
            if layout.pending in (None, sbp.partial_sum) or not bench.target.refuses(error):
                raise
        else:
            bench.check(tensor, bench.piece(whole, layout))


@globaltest
def test_a_copy_keeps_the_layout_and_has_its_own_data() -> None:
    bench, whole = Bench(), numbered(2 * world.size - 1, 2)
    for layout in bench.layouts([sbp.broadcast, sbp.split(0), sbp.partial_sum], [bench.everyone]):
        tensor, other = bench.place(whole, layout), bench.piece(-whole, layout)
        bench.check(bench.target.copy(tensor), bench.piece(whole, layout))
        bench.check(bench.target.copy(tensor, other.local), other)
        bench.check(tensor, bench.piece(whole, layout))
    tensor = bench.place(whole, bench.broadcast)
    for copy in (bench.target.copy(tensor), bench.target.redistribute(tensor, bench.broadcast)):
        bench.call(torch.Tensor.add_, (whole, copy), (whole, tensor))
        bench.check(copy, bench.piece(2 * whole, bench.broadcast))
        bench.check(tensor, bench.piece(whole, bench.broadcast))


@globaltest
def test_a_move_to_broadcast_gives_the_whole() -> None:
    bench, whole = Bench(), numbered(2 * world.size, 3)
    for layout in bench.layouts([sbp.split(0), sbp.partial_sum], [bench.everyone]):
        terms = layout.count_along("partial")
        moved = bench.target.redistribute(bench.place(whole, layout), bench.broadcast)
        bench.check(moved, bench.piece(whole * (terms * (terms + 1) // 2), bench.broadcast))


@globaltest
def test_only_tensors_are_adopted() -> None:
    bench = Bench()
    tensor = bench.place(numbered(2), bench.broadcast)
    assert bench.target.adopt(tensor, bench.everyone) is tensor
    for other in (None, 1, 1.5, True, "text", object()):
        assert bench.target.adopt(other, bench.everyone) is None, f"{other!r} is no tensor"
