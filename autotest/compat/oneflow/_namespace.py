"""`flow`: the part of the `oneflow` module that tests use to describe themselves. It has no ops."""

from typing import Any

import torch

from autotest import sbp
from autotest._core.world import world
from autotest._proxy.case import running_case
from autotest.compat.oneflow._layouts import CallableSbp, FlowPlacement
from autotest.compat.oneflow._testcase import TestCase, skip_unless


class _Names:
    """A namespace whose error for a missing name says what to use instead."""

    def __init__(self, path: str, /, **names: Any) -> None:
        vars(self).update(names, _path=path)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise AttributeError(
            f"{self._path}.{name} is not in autotest's OneFlow dialect, which has no calls of OneFlow alone; "
            "the dual `torch` makes a call on both sides"
        )

    def __repr__(self) -> str:
        return f"<{self._path} of autotest's OneFlow dialect>"


def _rank() -> int:
    """0 while tests are collected, so that all ranks collect the same."""
    if case := running_case():
        return case.recorder.link.rank
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_MACHINES = ((1, 1), (1, 2), (1, 4), (2, 1), (2, 2), (2, 4))

flow: Any = _Names(
    "flow",
    unittest=_Names(
        "flow.unittest",
        TestCase=TestCase,
        **{f"skip_unless_{nodes}n{devices}d": skip_unless(nodes, devices) for nodes, devices in _MACHINES},
    ),
    sbp=_Names(
        "flow.sbp",
        sbp=sbp.Sbp,
        split=sbp.split,
        broadcast=CallableSbp(**vars(sbp.broadcast)),
        partial_sum=CallableSbp(**vars(sbp.partial_sum)),
    ),
    env=_Names(
        "flow.env",
        get_rank=_rank,
        get_world_size=lambda: world.size,
        all_device_placement=FlowPlacement.all,
    ),
    placement=FlowPlacement,
    Size=torch.Size,
    dtype=torch.dtype,
    char=torch.int8,
    **_DTYPES,
)
