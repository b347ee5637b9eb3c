"""Ranks find each other in the environments that schedulers set. Each environment here is a stand-in."""

import os
import socket
import sys

import pytest
import torch.distributed as dist
from harness import clean_env, finish, start, write_test

TEST = """
import torch.distributed as dist
from autotest import *

@autotest(n=2)
def test_it():
    assert dist.get_world_size() == 2
    return random_tensor(2).to_global().sin()
"""
PYTEST = [sys.executable, "-m", "pytest", "--autotest-json=report.json"]


def both_pass(processes, folder):
    first, second = (finish(each, folder, 180) for each in processes)
    assert (first.status, second.status) == (0, 0), first.output + second.output
    return first


def test_a_shell_from_srun_is_no_launch(tmp_path):
    write_test(tmp_path, TEST)
    step = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0", "SLURM_NTASKS": "1"}
    run = finish(start(PYTEST, tmp_path, env=clean_env(**step)), tmp_path)
    assert run.status == 0 and run.report["world_size"] == 2


def test_agents_that_count_restarts_differently(tmp_path):
    write_test(tmp_path, TEST)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, descriptor = listener.getsockname()[1], os.dup(listener.fileno())
    agent = dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor
    )
    launch = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    env = clean_env(**launch, TORCHELASTIC_USE_AGENT_STORE="True")
    for counts in ("00", "10"):  # the second launch finds the first one's keys
        own = [{"RANK": str(rank), "TORCHELASTIC_RESTART_COUNT": each} for rank, each in enumerate(counts)]
        both_pass([start(PYTEST, tmp_path, env=env | each) for each in own], tmp_path)
    assert agent.num_keys() > 1


@pytest.mark.parametrize("address", ["10.77.0.1", "fd77::1"])
def test_the_master_pod_calls_itself_localhost(machines, tmp_path, address):
    if ":" in address and not socket.has_dualstack_ipv6():
        pytest.skip("this kernel has no IPv6")
    write_test(tmp_path, TEST)
    launch = {"WORLD_SIZE": "2", "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "cable"}
    processes = [
        start(
            ["ip", "netns", "exec", name, *PYTEST],
            tmp_path,
            env=clean_env(**launch, RANK=str(rank), MASTER_ADDR=address if rank else "localhost"),
        )
        for rank, name in enumerate(machines)
    ]
    assert both_pass(processes, tmp_path).test("test_it")["outcome"] == "passed"


ALARM = """
import os, signal
import torch.distributed as dist
from autotest import *

def store():
    store = dist.distributed_c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store

@autotest(n=1)
def test_the_watchdog_fires():
    store().set("exception_dump", "1")
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)

@autotest(n=1)
def test_new_workers():
    assert not store().check(["exception_dump"])
    return random_tensor(2).to_global().sin()
"""


def test_nccls_alarm_does_not_reach_new_workers(tmp_path):
    write_test(tmp_path, ALARM)
    run = finish(start(PYTEST, tmp_path), tmp_path)
    assert [each["outcome"] for each in run.report["tests"]] == ["failed", "passed"], run.output
