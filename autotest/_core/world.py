"""The ranks and the device of this run. Known before tests are collected, so layouts can be parameters."""

from dataclasses import dataclass, field
from typing import Any

LOOPBACK = "127.0.0.1"


@dataclass
class World:
    """The number of ranks, the device type and the leader's host, which are the same for a whole run."""

    size: int = 2
    device: str = "cpu"
    mesh: tuple[int, ...] | None = None  # the sizes of the axes, if the run pins one
    imports: tuple[str, ...] = ()  # the modules that `--import` has named
    host: str = LOOPBACK  # in a worker: where the others reach rank 0
    devices: dict[str, Any] = field(default_factory=dict)  # in a worker: as in the report


world = World()
