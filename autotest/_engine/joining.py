"""In a supervisor: join those of the other ranks, for the pytest plugin and the commands."""

import os
from collections.abc import Iterable
from typing import Any

from autotest._adapters import find_target
from autotest._ranks.launchers import OWNER, Launch, signature
from autotest._ranks.supervisor import Leading, follow
from autotest._ranks.zygote import Zygote


class CannotJoin(Exception):
    """The ranks have not found each other."""


def slow_imports(targets: Iterable[str]) -> list[str]:
    """What a zygote imports once, so that no worker has to."""
    return [*(find_target(name).module for name in dict.fromkeys(targets)), "torch._dynamo"]


def join_ranks(launch: Launch | None, size: int, zygote: Zygote, hello: Any = None) -> Leading:
    """Returns only on rank 0. The other supervisors serve it, and exit with its status."""
    if launch and launch.rank:
        follow(launch, zygote, hello)
    try:
        leading = Leading(launch, size, zygote, hello)
    except (RuntimeError, OSError, ImportError) as error:
        zygote.close()
        raise CannotJoin(f"the ranks cannot find each other: {error}") from error
    os.environ[OWNER] = signature()
    return leading
