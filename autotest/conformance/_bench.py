"""Direct access to the run's adapter, from the body of a `@globaltest`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from autotest import sbp
from autotest._draw.meshes import placements
from autotest._program.replay import shard
from autotest._proxy.case import required_case
from autotest._proxy.tensors.running import running
from autotest.placement import Layout, Placement, members, mesh_shape
from autotest.sbp import Sbp
from autotest.targets.protocol import Piece, as_used


def numbered(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return (torch.arange(torch.Size(shape).numel()) + 1).reshape(shape).to(dtype)


class Bench:
    """The run's adapter, with a placement of all ranks ready for use."""

    def __init__(self) -> None:
        self._recorder = required_case("the conformance suite").recorder
        self.target, self.rank = self._recorder.target, self._recorder.link.rank
        self.everyone = placements()[0]
        self.broadcast = Layout.broadcast(self.everyone)
        self._recorder.prepare(self.everyone)

    def layouts(self, kinds: Sequence[Sbp], on: Sequence[Placement] = ()) -> Iterator[Layout]:
        """Each kind along the first mesh axis, by default of every placement."""
        for placement in on or placements():
            self._recorder.prepare(placement)
            rest = (sbp.broadcast,) * (len(mesh_shape(placement)) - 1)
            yield from dict.fromkeys(as_used(self.target, Layout(placement, (kind, *rest))) for kind in kinds)

    def holds(self, layout: Layout) -> bool:
        return self.rank in members(layout.placement)

    def piece(self, whole: torch.Tensor, layout: Layout) -> Piece:
        """In a partial layout, the nth term is n times `whole`."""
        local = whole.new_empty(0) if self.target.shards else whole.clone()
        if self.holds(layout):
            term = whole * (layout.index_along("partial", self.rank) + 1)
            local = shard(term.to(whole.dtype), layout.indices(whole.shape, self.rank)).contiguous()
        return Piece(local, tuple(whole.shape), whole.dtype, layout)

    def place(self, whole: torch.Tensor, layout: Layout, requires_grad: bool = False) -> Any:
        return self.target.place(self.piece(whole, layout), whole.stride(), requires_grad)

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Each argument is a pair of the reference's and the target's."""
        calls, pairs = self.target.calls, kwargs.items()
        if calls is not None:
            function = calls.translate(function, [a for a, _ in args], {key: a for key, (a, _) in pairs})
        with running(None):
            result = self.target.call(function, [b for _, b in args], {key: b for key, (_, b) in pairs})
        return self.target.adopt(result, self.everyone)

    def check(self, tensor: Any, due: Piece) -> None:
        got = self.target.read(tensor)
        if self.holds(due.layout):
            declared, expected = (got.shape, got.dtype, got.layout), (due.shape, due.dtype, due.layout)
            assert declared == expected, f"expected {expected}, actual {declared}"
            torch.testing.assert_close(
                got.local, due.local, rtol=0, atol=0, msg=lambda why: f"{expected}: {why}"
            )
