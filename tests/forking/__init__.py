"""Start Python programs without the seconds that importing torch takes, by forking them from a server.

The process that a test holds is then a small client. It has the program's streams and exit status, and passes
signals on, but the program is not its child. torchrun and mpiexec run as they are, and their ranks are
clients too.
"""

import atexit
import functools
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

_HERE = Path(__file__).parent
_BIN = Path(sys.executable).parent
_SCRIPTS = {str(_BIN / name) for name in ("autotest", "pytest", "torchrun")}
# Programs that start the rest of the line, with the number of words that are their own.
_WRAPPERS = {str(_BIN / "mpiexec"): 3, "ip": 4}
# Nothing of autotest is among these, so each launch imports it as a user's would.
_MODULES = (
    "numpy.random",
    "torch",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "torch.distributed.tensor",
    "pytest",
    "tomlkit",
    "trio",  # for anyio's plugin, which each pytest loads
)
# Its import changes torch a little, so only the commands that need it anyway get it.
_OP_DB = ("torch.testing._internal.common_methods_invocations",)
_NEED_OP_DB = {"sweep", "fuzz"}
# What the scripts in `tests/scripts` import besides.
TRAINING = (
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.optim",
    "torch.distributed.pipelining",
)
TRANSFORMERS = (
    "accelerate",
    "transformers.trainer",
    "transformers.models.bert.modeling_bert",
    "transformers.models.llama.modeling_llama",
    "transformers.models.t5.modeling_t5",
)
# The interpreter or those modules read such variables once, so it is too late to set them in a fork.
_READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "TORCH", "PYTORCH", "CUDA", "OMP_", "MKL_", "HF_")
_READ_LATER = ("PYTHONPATH", "PYTHON_EXEC", "TORCHELASTIC_", "TORCHINDUCTOR_CACHE_DIR")


def _settings(env):
    return {
        name: value
        for name, value in env.items()
        if name.startswith(_READ_AT_START) and not name.startswith(_READ_LATER)
    }


def _for_python(line):
    """The arguments with which `python` would run the command, if the server can run it too."""
    program, *arguments = map(str, line)
    if program in _SCRIPTS:
        return [program, *arguments]
    if program == sys.executable and arguments and (arguments[0] == "-m" or arguments[0].endswith(".py")):
        return arguments
    return None


class Forks:
    """The launches of one process. `env` is the environment that most of them have."""

    def __init__(self, env):
        self._env = {name: value for name, value in env.items() if name != "PYTHONPATH"}
        self._python = functools.cache(self._start_server)

    def launch(self, line, env):
        """The command line and environment of a fork, or the given ones where a fork would differ."""
        wrapper = line[: _WRAPPERS.get(str(line[0]), 0)]
        arguments, path = _for_python(line[len(wrapper) :]), env.get("PYTHONPATH", "").split(os.pathsep)
        customized = any(Path(folder, "sitecustomize.py").exists() for folder in path)
        if sys.platform != "linux" or not arguments or customized or _settings(env) != _settings(self._env):
            return line, env
        needs_op_db = _NEED_OP_DB.intersection(arguments) and "pytest" not in arguments
        python = self.python(*_OP_DB) if needs_op_db else self.python()
        return [*wrapper, python, *arguments], {"PYTHON_EXEC": python, **env}

    def python(self, *modules):
        """The path of a stand-in for `python` that has imported torch and these modules."""
        python = self._python(sys.executable, _MODULES)
        return self._python(python, modules) if modules else python

    def _start_server(self, parent, modules):
        """Returns the path of a program that takes the place of `python`. `parent` may be such a one."""
        folder = Path(tempfile.mkdtemp(prefix="forks-"))
        server = subprocess.Popen(
            [parent, _HERE / "server.py", folder / "socket", *modules],
            env=self._env,
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        atexit.register(server.communicate, timeout=60)
        output = "".join(iter(lambda: server.stdout.readline().replace("ready\n", ""), ""))
        assert (folder / "socket").exists(), f"the fork server did not start:\n{output}"
        client = [sys.executable, "-I", "-S", str(_HERE / "client.py"), str(folder / "socket")]
        python = folder / "python"
        python.write_text(f'#!/bin/sh\nexec {shlex.join(client)} "$@"\n')
        python.chmod(0o700)
        return str(python)
