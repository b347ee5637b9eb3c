"""A launch that the harness forks from its server behaves as a new interpreter does."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import BIN, clean_env, finish, kill_tree, leftovers, processes_in, start, wait_for, warm_python

SELF_PORTRAIT = """
import atexit, json, os, sys
facts = [sys.argv, os.getcwd(), sys.path, os.environ["WORD"], input(), __name__]
atexit.register(print, json.dumps(facts))
print("torch" in sys.modules, file=sys.stderr)
sys.exit(7)
"""
HOOKS = """
import atexit, sys, traceback
def hook(kind, error, frames):
    print(kind.__name__, [frame.name for frame in traceback.extract_tb(frames)])
sys.excepthook = hook
atexit.register(print, "at exit")
"""
UNFINISHED = """
import atexit, threading
file = open("open", "w")
file.write("program")
threading.Timer(0.2, file.write, [", thread"]).start()
atexit.register(file.write, ", exit")
print("no end of line", end="")
"""
WAITING = """
import pathlib, subprocess, time
subprocess.Popen(["sleep", "100"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
pathlib.Path("waiting").touch()
time.sleep(100)
"""


def program(folder, source):
    (folder / "program.py").write_text(source)
    return [sys.executable, "program.py"]


@pytest.mark.parametrize("way", [["program.py"], ["-m", "program"]])
def test_a_fork_sees_what_a_new_interpreter_sees(tmp_path, way):
    program(tmp_path, SELF_PORTRAIT)
    line, env = [sys.executable, *way, "two words"], clean_env(WORD="mine", PYTHONPATH=str(tmp_path / "lib"))
    fork, new = (
        finish(start(line, tmp_path, cold, env=env, stdin=subprocess.PIPE), tmp_path, 60, typed="typed\n")
        for cold in (False, True)
    )
    assert fork.status == new.status == 7
    assert fork.output.splitlines() == ["True", new.output.splitlines()[1]]


def test_a_fork_ends_after_its_threads_and_writes_its_open_files(tmp_path):
    run = finish(start(program(tmp_path, UNFINISHED), tmp_path), tmp_path, 60)
    assert (run.status, run.output) == (0, "no end of line")
    assert (tmp_path / "open").read_text() == "program, thread, exit"


def test_a_warm_python_takes_the_hooks_of_a_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HOOKS)
    program(tmp_path, "def fail():\n    raise KeyError\nfail()")
    env = clean_env(PYTHONPATH=str(tmp_path))
    fork, new = (
        finish(start([python, "program.py"], tmp_path, env=env), tmp_path, 60)
        for python in (warm_python(), sys.executable)
    )
    assert fork.status == new.status == 1
    assert fork.output == new.output == "KeyError ['<module>', 'fail']\nat exit\n"


def test_a_variable_that_torch_reads_at_its_import_gets_a_new_interpreter(tmp_path):
    line = program(tmp_path, "import sys; print('torch' in sys.modules)")
    assert finish(start(line, tmp_path, env=clean_env(TORCH_LOGS="dynamo")), tmp_path, 60).output == "False\n"


def test_the_ranks_of_torchrun_are_forks_with_random_states_of_their_own(tmp_path):
    draws = "[random.random(), numpy.random.rand(), sys.modules['torch'].rand(()).item()]"
    program(tmp_path, f"import os, random, sys, numpy\nprint({draws}, file=open(os.environ['RANK'], 'w'))")
    line = [BIN / "torchrun", "--standalone", "--nproc_per_node=2", "program.py"]
    run = finish(start(line, tmp_path), tmp_path, 60)
    assert run.status == 0, run.output
    assert len({draw for rank in "01" for draw in json.loads((tmp_path / rank).read_text())}) == 6


def test_a_signal_reaches_the_program_and_what_that_leaves_behind_shows(tmp_path):
    process = start(program(tmp_path, WAITING), tmp_path)
    wait_for(tmp_path / "waiting", process)
    process.terminate()
    assert finish(process, tmp_path, 60).status == -signal.SIGTERM
    [orphan] = processes_in(tmp_path)
    assert orphan.name() == "sleep"
    orphan.kill()


def test_kill_tree_ends_the_program_and_its_children(tmp_path):
    process = start(program(tmp_path, WAITING), tmp_path)
    wait_for(tmp_path / "waiting", process)
    kill_tree(process)
    assert finish(process, tmp_path, 60).status == -signal.SIGKILL
    assert leftovers(tmp_path) == []


def test_the_server_and_its_programs_end_with_a_killed_owner(tmp_path):
    (tmp_path / "waits.py").write_text(WAITING)
    source = "import harness, sys; harness.start([sys.executable, 'waits.py'], '.').wait()"
    env = clean_env(PYTHONPATH=str(Path(__file__).parents[1]), TMPDIR=str(tmp_path))
    owner = start(program(tmp_path, source), tmp_path, cold=True, env=env)
    wait_for(tmp_path / "waiting", owner)
    [home] = tmp_path.glob("forks-*")
    os.kill(owner.pid, signal.SIGKILL)
    finish(owner, tmp_path, 60)
    assert leftovers(tmp_path) == leftovers(home) == [] and not home.exists()
