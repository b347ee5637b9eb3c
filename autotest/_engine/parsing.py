"""Options' values from their text, for the pytest plugin and the commands. Each raises `ValueError`."""

import math
import re
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path

from autotest._adapters import find_target
from autotest._core.device_types import USUAL, can_hold_mesh, is_device_type, no_mesh_text
from autotest._engine.tokens import Token
from autotest._ranks.launchers import Launch

_MOST_RANKS = 64  # that are started without a launcher
_MOST_AXES = 5


def whole(least: int, most: float = math.inf) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise ValueError(
                f"must be a whole number from {least} {'up' if most == math.inf else f'to {most}'}"
            )
        return int(text)

    return convert


def seed(text: str) -> int:
    return secrets.randbelow(10**9) if text == "random" else whole(0)(text)


def seconds(text: str) -> float:
    if not (text.replace(".", "", 1).isdecimal() and float(text) > 0):
        raise ValueError("must be a positive number of seconds")
    return float(text)


def device(text: str) -> str:
    if not is_device_type(text):
        raise ValueError(
            f"must be {', '.join(USUAL)} or another device type that this torch knows, such as xpu or mps"
        )
    return text


def check_device(device: str, target: str) -> None:
    if device not in USUAL and target not in ("dtensor", "torch"):
        raise ValueError(f"only the targets dtensor and torch run on {device}, and the run's is {target}")
    if target == "dtensor" and not can_hold_mesh(device):
        raise ValueError(f"{no_mesh_text(device)}, so only the target torch runs there")


def target(text: str) -> str:
    return find_target(text).name


def mesh(text: str) -> tuple[int, ...]:
    parts = [part.strip() for part in re.split("[xX\N{MULTIPLICATION SIGN}]", text)]
    if len(parts) > _MOST_AXES or not all(part.isdecimal() and len(part) < 8 and int(part) for part in parts):
        raise ValueError(f"must be 1 to {_MOST_AXES} sizes of axes, each from 1 up, as in 4, 2x2 or 2x2x2")
    return tuple(map(int, parts))


def mesh_text(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


def pinned_mesh(prefix: str, given: tuple[int, ...] | None, replay: Token | None) -> tuple[int, ...] | None:
    if replay and given not in (None, replay.mesh):
        was = f"on the mesh {mesh_text(replay.mesh)}" if replay.mesh else f"without {prefix}mesh"
        raise ValueError(f"{prefix}replay: the token is from a run {was}")
    return replay.mesh if replay else given


def world_size(
    prefix: str,
    given: int | None,
    launch: Launch | None,
    replay: Token | None,
    pinned: tuple[int, ...] | None,
) -> int:
    """`given` is the option `ranks`, and `prefix` is what the options' names start with."""
    if pinned:
        needs = f"{prefix}mesh={mesh_text(pinned)} needs {math.prod(pinned)} ranks"
        if launch and launch.size != math.prod(pinned):
            raise ValueError(f"{needs}, but {launch.launcher} has started {launch.size}")
        if given not in (None, math.prod(pinned)):
            raise ValueError(f"{needs}, but {prefix}ranks={given}")
        if not launch and math.prod(pinned) > _MOST_RANKS:
            raise ValueError(f"{needs}, past the limit of {_MOST_RANKS} without a launcher")
        given = math.prod(pinned)
    if launch and given not in (None, launch.size):
        raise ValueError(f"{prefix}ranks={given}, but {launch.launcher} has started {launch.size} ranks")
    size = launch.size if launch else given or (replay.world_size if replay else 2)
    if not launch and size > _MOST_RANKS:
        raise ValueError(f"{prefix}ranks={size}: past the limit of {_MOST_RANKS} without a launcher")
    if replay and replay.world_size != size:
        raise ValueError(
            f"{prefix}replay: the token is for {replay.world_size} ranks, and the run has {size}"
        )
    return size


def known_to_read(prefix: str, known: Path | None, write_known: bool) -> Path | None:
    """The known-findings file, unless the run is yet to make it."""
    if write_known and not known:
        raise ValueError(f"{prefix}write-known needs {prefix}known=FILE")
    return known if known and (known.exists() or not write_known) else None
