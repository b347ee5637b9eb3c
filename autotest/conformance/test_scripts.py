"""What repro scripts copy from the adapter."""

from typing import Any

import torch

from autotest import sbp
from autotest._api.decorators import globaltest
from autotest._core.world import world
from autotest._proxy.tensors.running import running
from autotest.conformance._bench import Bench, numbered

_NAMES = (
    "IMPORTS CONSTANTS mesh_source sbp_source place writable redistribute gather check_shard check_replicas"
)
_WITH_CALLS = "SEED NO_GRAD as_torch"


@globaltest
def test_the_module_has_all_names() -> None:
    target = Bench().target
    names = _NAMES.split()
    if target.calls is not None:
        names += _WITH_CALLS.split()
    missing = [name for name in names if not hasattr(target.script, name)]
    assert not missing, f"{target.script.__name__} lacks {missing}"


@globaltest
def test_a_script_gathers_what_it_placed() -> None:
    bench, whole = Bench(), numbered(2 * world.size - 1, 2)
    script, names = bench.target.script, dict[str, Any]()
    exec(script.IMPORTS, names)
    names |= vars(script)
    mesh = eval(script.mesh_source(world.device, bench.everyone.ranks), names)
    for layout in bench.layouts([sbp.broadcast, sbp.split(0), sbp.partial_sum], [bench.everyone]):
        axes = [eval(script.sbp_source(axis.kind, axis.dim, axis.reduction), names) for axis in layout.sbp]
        terms = [whole * (rank + 1) for rank in range(layout.count_along("partial"))]
        value = torch.stack(terms).sum(0)
        with running(None), eval(script.CONSTANTS, names):
            tensor = script.place(True, value, mesh, axes, *([terms] if layout.pending else []))
            torch.testing.assert_close(script.gather(script.writable(tensor)), value, rtol=0, atol=0)
