"""In a supervisor: join those of the other ranks, for the pytest plugin and the commands."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotest._adapters import find_target
from autotest._core.world import world
from autotest._engine.settings import Settings
from autotest._engine.tokens import Token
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


def worker_plan(
    leading: Leading,
    settings: Settings,
    *,
    device: str,
    mesh: tuple[int, ...] | None,
    known: Path | None,
    replay: Token | None,
    scripts: Path,
    first_device: int = 0,
    process_group: bool = True,
    uncaptured: Iterable[int | None] = (),
    keyboard: int | None = None,
) -> dict[str, Any]:
    """What each worker of a team starts with, as JSON.

    The `uncaptured` ranks print to the terminal, and the rank `keyboard` reads from it.
    """
    return {
        "settings": vars(replace(settings, one_machine=leading.leader.address.one_machine)),
        "device": device,
        "imports": world.imports,
        "mesh": mesh,
        "known": known and str(known),
        "replay": replay and replay.encode(),
        "scripts": str(scripts),
        "first_device": first_device,
        "process_group": process_group,
        "uncaptured": list(uncaptured),
        "keyboard": keyboard,
    }
