"""The ranks and the device of this run. Known before tests are collected, so layouts can be parameters."""

from dataclasses import dataclass


@dataclass
class World:
    size: int = 2
    device: str = "cpu"


world = World()
