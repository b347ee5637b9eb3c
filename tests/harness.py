"""Run pytest as a user would, in a folder of its own, under any launcher."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from forking import Forks

BIN = Path(sys.executable).parent
CASES = Path(__file__).parent / "e2e" / "cases"
LAUNCHERS = ("plain", "torchrun", "mpiexec")
_INHERITED = (
    "RANK",
    "WORLD_SIZE",
    "LOCAL_",
    "MASTER_",
    "GROUP_",
    "ROLE_",
    "TORCHELASTIC_",
    "PMI_",
    "MPI_",
    "SLURM_",
    "PYTEST_",
    "AUTOTEST_",
    "OMP_NUM_THREADS",
)

# A shell's background job ignores Ctrl-C, and so would every run that it starts. A handler is not inherited.
signal.signal(signal.SIGINT, signal.default_int_handler)


def clean_env(**extra):
    """Without what the launcher of this test run has set."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_INHERITED)} | extra


def stand_in_env(**extra):
    """For a launch that imports `stand_in`, whose variables go into `extra`."""
    path = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return clean_env(PYTHONPATH=os.pathsep.join(path), **extra)


def command(launcher, ranks, *arguments):
    start = {
        "plain": [sys.executable, "-m", "pytest", f"--autotest-ranks={ranks}"],
        "torchrun": [BIN / "torchrun", "--standalone", f"--nproc_per_node={ranks}", "-m", "pytest"],
        "mpiexec": [BIN / "mpiexec", "-n", str(ranks), sys.executable, "-m", "pytest"],
        "bare": [sys.executable, "-m", "pytest"],
    }[launcher]
    return [*start, *arguments]


_FORKS = Forks(clean_env())
warm_python = _FORKS.python


def run_warm(line, **options):
    """`subprocess.run` in a fork, for a test that chooses the streams itself."""
    line, env = _FORKS.launch(line, clean_env())
    return subprocess.run(line, env=env, **options)


def start(arguments, folder, cold=False, **options):
    """Forked from a server that has imported torch, where that makes no difference; see `forking`.

    `cold` starts a new interpreter. Tests of launchers, signals, imports and the tree of processes need that.
    """
    options = {"env": clean_env(), "stdin": subprocess.DEVNULL, **options}
    if not cold and options.keys() == {"env", "stdin"}:
        arguments, options["env"] = _FORKS.launch(arguments, options["env"])
    return subprocess.Popen(
        arguments, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def kill_tree(process):
    for each in [*psutil.Process(process.pid).children(recursive=True), process]:
        try:
            each.kill()
        except psutil.NoSuchProcess:
            continue


def finish(process, folder, timeout=900, typed=None):
    try:
        output, _ = process.communicate(typed, timeout=timeout)
    except subprocess.TimeoutExpired:
        kill_tree(process)
        raise AssertionError(f"no end after {timeout} s:\n{process.communicate()[0]}") from None
    return Run(process.returncode, output, Path(folder))


@dataclass
class Run:
    status: int
    output: str
    folder: Path

    @property
    def report(self):
        path = self.folder / "report.json"
        assert path.exists(), self.output
        return json.loads(path.read_text())

    def test(self, name):
        found = [test for test in self.report["tests"] if f"::{test['id']}".endswith(f"::{name}")]
        assert len(found) == 1, f"{name} is not in the report:\n{self.output}"
        return found[0]

    def findings(self, name):
        return self.test(name)["findings"]

    def finding(self, name):
        [finding] = self.findings(name)
        return finding


def write_test(folder, source, name="test_it.py"):
    """`source` is a test file's text, or the name of a file in `cases`."""
    if "\n" in source:
        (folder / name).write_text(source)
    else:
        shutil.copy(CASES / f"{source}.py", folder / f"test_{source}.py")


def run_pytest(folder, source, *arguments, launcher="plain", ranks=2, timeout=900, **options):
    if source:
        write_test(folder, source)
    line = command(launcher, ranks, *["--autotest-json=report.json"] * (launcher != "bare"), *arguments)
    return finish(start(line, folder, **options), folder, timeout)


def run_command(folder, *arguments, launcher="plain", **options):
    """`autotest sweep` or `autotest fuzz`, with its reports in the folder."""
    torchrun = [BIN / "torchrun", "--standalone", "--nproc_per_node=2", "-m", "--", "autotest"]
    line = [*(torchrun if launcher == "torchrun" else [BIN / "autotest"]), *arguments, "--out=."]
    return finish(start(line, folder, **options), folder)


def run_script(path, ranks=2, **variables):
    """In new interpreters, where a script that lacks an import fails."""
    line = [BIN / "torchrun", "--standalone", f"--nproc_per_node={ranks}", path]
    process = start(line, Path(path).parent, env=clean_env(PYTHON_EXEC=sys.executable, **variables))
    return finish(process, Path(path).parent, 120)


def run_scripts(paths, ranks=2):
    """The error of each script, or None. One launch serves them all, which saves most of the time."""
    paths = list(paths)
    line = [BIN / "torchrun", "--standalone", f"--nproc_per_node={ranks}", CASES / "script_runner.py", *paths]
    run = finish(start(line, Path(paths[0]).parent), Path(paths[0]).parent)
    assert "ENDINGS" in run.output, run.output
    return json.loads(run.output.partition("ENDINGS")[2].splitlines()[0])


def processes_in(folder):
    """Those that work in the folder, which tells a run's processes from all others."""
    everyone = psutil.process_iter(["cwd", "status"])
    return [each for each in everyone if each.info["cwd"] == str(folder) and each.info["status"] != "zombie"]


def leftovers(folder):
    return psutil.wait_procs(processes_in(folder), timeout=10)[1] and processes_in(folder)


def wait_for(path, process, timeout=120):
    deadline = time.monotonic() + timeout
    while not path.exists():
        if process.poll() is not None or time.monotonic() > deadline:
            raise AssertionError(f"{path.name} never came:\n{finish(process, path.parent, 1).output}")
        time.sleep(0.05)
