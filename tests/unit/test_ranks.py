import pytest
import torch.distributed as dist

from autotest._ranks.channel import Channel
from autotest._ranks.launchers import OWNER, Launch, detect, signature
from autotest._ranks.store import open_store
from autotest._ranks.worker import device_index

TORCHRUN = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_PORT": "1"}
BATCH = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}
SRUN = {**BATCH, "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "3"}


@pytest.mark.parametrize(
    ("environ", "launch"),
    [
        ({}, None),
        ({"RANK": "first", "WORLD_SIZE": "2"}, None),
        (TORCHRUN, Launch("torchrun", 1, 2)),
        ({**TORCHRUN, OWNER: signature(TORCHRUN)}, None),
        ({"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "3"}, Launch("mpi", 2, 3)),
        (BATCH, None),
        ({**BATCH, "SLURM_STEP_ID": "4294967290"}, None),
        ({**SRUN, "PMI_RANK": "0", "PMI_SIZE": "3"}, Launch("slurm", 0, 3)),
        ({**SRUN, **TORCHRUN}, Launch("torchrun", 1, 2)),
    ],
)
def test_the_launcher_is_told_from_the_environment(environ, launch):
    assert detect(environ) == launch


def test_messages_of_any_size_arrive_in_order_and_leave_nothing_behind():
    server, address = open_store(None)
    sender, receiver = Channel(address.connect(), "c"), Channel(address.connect(), "c")
    before, messages = server.num_keys(), [{"a": [1]}, "x" * 9_000_000, None]
    for message in messages:
        sender.send(message)
    assert [receiver.receive() for _ in messages] == messages
    assert server.num_keys() == before and isinstance(server, dist.TCPStore)


def test_each_rank_gets_a_gpu_of_its_own():
    assert device_index(3, 4, devices=8, one_each=False) == 3
    assert device_index(3, 4, devices=1, one_each=True) == 0
    with pytest.raises(RuntimeError, match="has 1 for 2 ranks"):
        device_index(0, 2, devices=1, one_each=False)
