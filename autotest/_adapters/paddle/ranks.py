"""Start Paddle's gloo groups in a worker, beside torch's."""

import os
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path

import paddle
import torch.distributed as dist

from autotest._adapters.paddle.script import name_ranks
from autotest._core.world import LOOPBACK, world


@cache
def start_groups() -> "subprocess.Popen[bytes] | None":
    """All ranks call this together. Each team of workers gets a new store, on a port that is free.

    Paddle's threads start only here, never in the process that workers are forked from.
    """
    rank, server, port = dist.get_rank(), None, [0]
    if rank == 0:
        with socket.create_server((LOOPBACK if world.host == LOOPBACK else "", 0)) as listener:
            port = [listener.getsockname()[1]]
            program = [sys.executable, "-I", "-S", str(Path(__file__).with_name("store.py"))]
            server = subprocess.Popen(
                [*program, str(listener.fileno())], pass_fds=[listener.fileno()], stdin=subprocess.PIPE
            )
    dist.broadcast_object_list(port)
    # Whichever rank is called 0 when it connects would open a server of its own.
    name_ranks(1, world.size, f"{world.host}:{port[0]}")
    paddle.base.core.create_or_get_global_tcp_store()
    os.environ["PADDLE_TRAINER_ID"] = str(rank)
    paddle.distributed.init_parallel_env()
    return server  # the cache holds its stdin open for as long as this process lives
