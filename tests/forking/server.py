"""Imports slow modules once, and runs each client's program in a fork of itself.

Usage: server.py SOCKET MODULE ...

It ends, with all that it has started, when its standard input closes. Each program has a *keeper*, which
hands it the client's signals, and the client its exit status.
"""

import atexit
import ctypes
import fcntl
import gc
import importlib.util
import io
import json
import os
import runpy
import select
import shutil
import socket
import sys
import tempfile
import threading
from contextlib import suppress
from unittest import mock

import psutil


def kill_descendants():
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def serve(path):
    """Returns only in a new keeper, with the connection to its client."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen()
        print("ready", flush=True)
        while 0 not in (readable := select.select([0, listener], [], [], 0.1)[0]):
            if readable:
                connection, _ = listener.accept()
                if os.fork() == 0:
                    return connection
                connection.close()
            with suppress(ChildProcessError):
                os.waitpid(-1, os.WNOHANG)
    kill_descendants()
    shutil.rmtree(os.path.dirname(path), ignore_errors=True)
    os._exit(0)


def keep(connection):
    """Returns only in the program's process, with its request and the client's files and network."""
    _, (network, *files), _, _ = socket.recv_fds(connection, 1, 5)
    join_network(network)
    with connection, connection.makefile() as messages:
        request = json.loads(messages.readline())
        if program := os.fork():
            for file in files:
                os.close(file)
            threading.Thread(target=forward_signals, args=(messages, program)).start()
            status = os.waitstatus_to_exitcode(os.waitpid(program, 0)[1])
            with suppress(ConnectionError):
                connection.sendall(b"%d\n" % status)
            os._exit(0)
    place_files(files, request["files"])
    return request


def join_network(network):
    """The client may be in another network namespace than the server."""
    is_own = os.path.samestat(os.fstat(network), os.stat("/proc/self/ns/net"))
    if not is_own and ctypes.CDLL(None, use_errno=True).setns(network, 0):
        raise OSError(ctypes.get_errno(), "cannot join the client's network namespace")
    os.close(network)


def place_files(files, numbers):
    """By way of higher numbers, since a file may have come in under the number that another one needs."""
    copies = [fcntl.fcntl(file, fcntl.F_DUPFD, max(numbers) + 1) for file in files]
    for file in files:
        os.close(file)
    for number, copy in zip(numbers, copies, strict=True):
        os.dup2(copy, number)
        os.close(copy)


def forward_signals(messages, program):
    with suppress(ConnectionError, ProcessLookupError):
        for number in messages:
            os.kill(program, int(number))
    kill_descendants()  # the client was killed


def become_new(folder, env):
    """Undo what this process has from the server, and a new interpreter would not."""
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:1] = [os.path.abspath(entry) for entry in env.get("PYTHONPATH", "").split(os.pathsep) if entry]
    importlib.invalidate_caches()
    tempfile.tempdir = None
    torch, numpy = sys.modules["torch"], sys.modules["numpy"]
    # Ranks with one random state would hide a missing seed.
    torch.default_generator.seed()
    numpy.random.seed()
    if "OMP_NUM_THREADS" in env:  # as torchrun sets it
        torch.set_num_threads(int(env["OMP_NUM_THREADS"]))


def customize():
    """As `site` does at the start of an interpreter. It is how `autotest watch` gets into a script."""
    sys.modules.pop("sitecustomize", None)
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")


# A program's globals last until the interpreter ends. Freeing DDP sooner can deadlock with gloo's threads.
_KEPT = []


def run(arguments):
    sys.orig_argv = [sys.executable, *arguments]
    if arguments[0] == "-u":  # as torchrun passes it
        arguments = arguments[1:]
        sys.stdout.reconfigure(line_buffering=True)
    is_module = arguments[0] == "-m"
    sys.argv = arguments[1:] if is_module else arguments
    customize()
    try:
        if is_module:
            sys.path.insert(0, os.getcwd())
            _KEPT.append(runpy.run_module(arguments[1], run_name="__main__", alter_sys=True))
        else:
            sys.path.insert(0, os.path.dirname(os.path.realpath(arguments[0])))
            _KEPT.append(runpy.run_path(arguments[0], run_name="__main__"))
    except Exception as error:
        frames = error.__traceback__.tb_next
        while frames and frames.tb_frame.f_globals is vars(runpy):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


def end(status):
    """As an interpreter ends, but without taking torch apart, which is a third of a short launch."""
    if "mpi4py.MPI" in sys.modules:  # it may have to sign off from mpiexec after the last of Python
        sys.exit(status)
    threading._shutdown()
    atexit._run_exitfuncs()
    kinds = io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom
    files = [found for found in gc.get_objects() if type(found) in kinds]
    for file in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__, *files):
        try:
            file.flush()
        except ValueError:  # it is closed
            continue
        except OSError:  # the interpreter has its own message and status for this
            sys.exit(status)
    ctypes.CDLL(None).fflush(None)
    os._exit(status)


def main(path, *modules):
    gc.disable()
    # As autotest does: importing op_db would forbid all later changes of `torch.backends` flags.
    with mock.patch("torch.backends.disable_global_flags"):
        for module in filter(importlib.util.find_spec, modules):
            importlib.import_module(module)
    gc.freeze()  # or each program's collector would walk, and so copy, all of torch
    gc.enable()
    request = keep(serve(path))
    become_new(request["folder"], request["env"])
    try:
        run(request["arguments"])
    except SystemExit as ending:
        if isinstance(ending.code, int | None):
            end(ending.code or 0)
        raise
    end(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
