import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest
import torch.distributed as dist

from autotest._ranks import files, zygote
from autotest._ranks.channel import Channel
from autotest._ranks.launchers import OWNER, Launch, detect, signature
from autotest._ranks.pipes import Pipe
from autotest._ranks.status import WorkerStatus
from autotest._ranks.store import first_host, open_store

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
        ({**SRUN, "SLURM_STEP_NUM_TASKS": "1"}, None),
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


@pytest.mark.parametrize(("is_the_task", "launch"), [(False, None), (True, Launch("slurm", 0, 3))])
def test_a_command_typed_in_the_shell_of_several_tasks_is_no_launch(monkeypatch, is_the_task, launch):
    monkeypatch.setattr(os, "isatty", lambda _: True)
    pid = os.getpid() if is_the_task else os.getppid()
    assert detect({**SRUN, "SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(pid)}) == launch


@pytest.mark.parametrize(
    ("name", "address"), [("127.0.0.1", "127.0.0.1"), ("127.0.0.2", "127.0.0.2"), ("localhost", "127.0.0.1")]
)
def test_the_store_listens_on_the_address_that_was_set_by_hand(monkeypatch, name, address):
    with socket.create_server((address, 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": name, "MASTER_PORT": str(port)})
    with ThreadPoolExecutor(2) as pool:
        stores = list(pool.map(open_store, [Launch("torchrun", rank, 2) for rank in (0, 1)], timeout=60))
    listening = [own.laddr for own in psutil.Process().net_connections() if own.status == "LISTEN"]
    assert [own.ip for own in listening if own.port == port] == [address]
    assert stores[0][1] == stores[1][1]


def test_the_workers_files_go_elsewhere_if_the_temporary_folder_is_full(monkeypatch):
    monkeypatch.setattr(files.shutil, "disk_usage", lambda at: SimpleNamespace(free=(at == "/dev/shm") << 30))
    monkeypatch.setattr(zygote.Zygote, "_fork", lambda *_: print)
    monkeypatch.setattr(zygote.gc, "freeze", lambda: None)
    folder = zygote.Zygote(print, "", []).folder
    folder.rmdir()
    assert str(folder.parent) == "/dev/shm"


def test_lines_leave_a_pipe_in_order_however_long_they_are_and_however_late_they_come(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    store = dist.HashStore()
    writer, reader = (Pipe(str(path), Channel(store, "long")) for _ in range(2))
    lines = [b"a", b"b" * 100_000, b"c" * 10_000, b"d"] * 5

    def write():
        for number, line in enumerate(lines):
            time.sleep(0.01 if number % 7 == 6 else 0)
            writer.write(line)

    with ThreadPoolExecutor(2) as threads:
        read = threads.submit(lambda: [reader.read() for _ in lines])
        threads.submit(write).result(timeout=60)
        assert read.result(timeout=60) == lines


def test_the_supervisor_reads_the_phase_that_the_worker_entered_last(tmp_path):
    with closing(WorkerStatus(tmp_path / "s")) as worker, closing(WorkerStatus(tmp_path / "s")) as reader:
        worker.move(step=1, phase="reference")
        worker.enter("target")
        assert reader.read().position == worker.position == {"step": 1, "phase": "target"}
        worker.update(op="sin")
        assert reader.read().position == {"step": 1, "phase": "target", "op": "sin"}
        worker.move(phase="teardown")  # on the page that said "target"
        assert reader.read().position == {"phase": "teardown"}


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("a1,b2", "a1"),
        ("n[007-012,020],login", "n007"),
        ("r[2,5]-n[07,10-12].ib", "r2-n07.ib"),
        ("a,b[1-2]", "a"),
    ],
)
def test_slurms_first_host_is_found_without_scontrol(nodes, first):
    assert first_host(nodes) == first
