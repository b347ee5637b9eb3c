"""Signals, dead supervisors and dead machines end a run promptly, with its results and no process left."""

import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from harness import BIN, clean_env, command, finish, leftovers, processes_in, start, wait_for, write_test

WAITING = """
import os, pathlib, subprocess, time
import torch.distributed as dist
from autotest import autotest, random_tensor

@autotest(n=2)
def test_first():
    return random_tensor(2).sum().to_global()

@autotest(n=1)
def test_waiting():
    child = subprocess.Popen(["sleep", "1000"])
    dist.barrier()
    pathlib.Path(f"waiting{dist.get_rank()}").write_text(str(os.getppid()))
    while not os.path.exists("go on"):
        time.sleep(0.05)
    child.kill()
    return random_tensor(2) * 2
"""
OPTIONS = ("--autotest-json=report.json", "--autotest-timeout=500")


def waiting_run(folder, launcher):
    write_test(folder, WAITING)
    process = start(command(launcher, 2, *OPTIONS), folder, start_new_session=True)
    for rank in (0, 1):
        wait_for(folder / f"waiting{rank}", process)
    return process


def supervisor_of(rank, folder):
    return psutil.Process(int((folder / f"waiting{rank}").read_text())).parent()


@pytest.mark.parametrize(
    ("launcher", "victim", "number"),
    [
        ("plain", "group", signal.SIGINT),
        ("plain", "group", signal.SIGKILL),
        ("torchrun", "group", signal.SIGINT),
        ("torchrun", "group", signal.SIGTERM),
        ("torchrun", 1, signal.SIGKILL),
        ("torchrun", 0, signal.SIGKILL),
        ("mpiexec", 1, signal.SIGTERM),
    ],
)
def test_a_signal_ends_the_run(tmp_path, launcher, victim, number):
    process = waiting_run(tmp_path, launcher)
    if victim == "group":
        os.killpg(process.pid, number)
    else:
        supervisor_of(victim, tmp_path).send_signal(number)
    run = finish(process, tmp_path, timeout=60)
    assert run.status != 0
    assert run.test("test_first")["outcome"] == "passed"
    assert "1 passed" in run.output or (number == signal.SIGKILL and victim != 1)
    assert leftovers(tmp_path) == []


def addresses(processes):
    return {
        each.laddr for process in processes for each in process.net_connections() if each.status == "LISTEN"
    }


def test_two_runs_at_once_listen_on_loopback_only(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("run") for _ in range(2)]
    processes = [
        waiting_run(folder, launcher) for folder, launcher in zip(folders, ["plain", "mpiexec"], strict=True)
    ]
    ours = [each for folder in folders for each in processes_in(folder) if "python" in each.name()]
    # mpiexec leaves a socket of its own open in all that it starts.
    listening = [each.ip for each in addresses(ours) - addresses([psutil.Process(processes[1].pid)])]
    for folder in folders:
        (folder / "go on").touch()
    assert [finish(*each).status for each in zip(processes, folders, strict=True)] == [0, 0]
    assert len(listening) >= 6 and set(listening) == {"127.0.0.1"}


def test_the_environment_that_srun_sets(tmp_path):
    write_test(tmp_path, WAITING)
    (tmp_path / "go on").touch()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        step = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "MASTER_PORT": str(probe.getsockname()[1])}
    line = [sys.executable, "-m", "pytest", *OPTIONS]
    processes = [start(line, tmp_path, env=clean_env(**step, SLURM_PROCID=str(rank))) for rank in (0, 1)]
    first, second = (finish(each, tmp_path) for each in processes)
    assert (first.status, second.status, second.output) == (0, 0, "")
    assert "2 passed" in first.output


def on_two_machines(machines, folders):
    processes = []
    for number, (name, folder) in enumerate(zip(machines, folders, strict=True)):
        write_test(folder, WAITING)
        torchrun = [BIN / "torchrun", "--nnodes=2", f"--node_rank={number}", "--master_addr=10.77.0.1"]
        line = ["ip", "netns", "exec", name, *torchrun, "-m", "pytest", *OPTIONS]
        processes.append(start(line, folder, env=clean_env(GLOO_SOCKET_IFNAME="cable")))
    return processes


def test_two_machines(machines, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("node") for _ in machines]
    for folder in folders:
        (folder / "go on").touch()
    first, second = map(finish, on_two_machines(machines, folders), folders)
    assert (first.status, second.status) == (0, 0), first.output + second.output
    assert "2 passed" in first.output and "passed" not in second.output


def test_a_machine_dies(machines, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("node") for _ in machines]
    processes = on_two_machines(machines, folders)
    wait_for(folders[1] / "waiting1", processes[1])
    # With the cable gone first, no closing socket tells the first machine.
    subprocess.run(["ip", "-n", machines[1], "link", "set", "cable", "down"], check=True, timeout=30)
    first, second = (finish(*each, timeout=120) for each in zip(processes, folders, strict=True))
    assert first.status != 0 and second.status != 0
    assert first.test("test_first")["outcome"] == "passed"
    finding = first.finding("test_waiting")
    assert (finding["kind"], finding["ranks"]) == ("crash", [1])
    assert leftovers(folders[0]) == leftovers(folders[1]) == []
