"""Two ranks that share one device."""

import os

import torch as plain
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from autotest import all_placement, all_sbp, autotest, dual, globaltest, random_tensor, sbp

EVERYONE = all_placement()[0]


def rows(layout):
    return random_tensor(2, 4, 6).to_global(EVERYONE, layout)


@globaltest
def test_every_move():
    for source in all_sbp(EVERYONE, 2):
        for goal in (sbp.broadcast, sbp.split(0), sbp.split(1)):
            rows(source).to_global(sbp=goal).sum().backward()


def transposed(x):
    """By the all-to-all that DTensor takes on a GPU."""
    if not isinstance(x, DTensor):
        return x.T
    local = plain.ops._dtensor.shard_dim_alltoall(x.to_local(), 0, 1, x.device_mesh.get_group().group_name)
    return DTensor.from_local(local.T, x.device_mesh, x.placements)


@autotest(n=1, auto_backward=False)
def test_all_to_all():
    return dual(transposed)(rows(sbp.split(0)))


@autotest(n=1)
def test_wrong():
    return rows(sbp.partial_sum).fill_(1).to_global(sbp=sbp.broadcast)


@autotest(n=1)
def test_send():
    def sending(x):
        if isinstance(x, DTensor):
            (dist.recv if dist.get_rank() else dist.send)(
                plain.zeros(1, device=x.device), 1 - dist.get_rank()
            )
        return x * 2

    return dual(sending)(rows(sbp.split(0)))


@autotest(n=1)
def test_local_rank_is_the_number_of_the_device():
    plain.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))  # as transformers does
    return rows(sbp.split(0)).sin()
