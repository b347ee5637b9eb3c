"""Options' values from their text, for the pytest plugin and the commands. Each raises `ValueError`."""

import math
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autotest._engine.tokens import Token

MOST_RANKS = 64  # that are started without a launcher
_SHARDED_DEVICES = ("cpu", "cuda")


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
    if text in _SHARDED_DEVICES:
        return text
    import torch

    if text.isidentifier() and hasattr(getattr(torch, text, None), "is_available"):
        with suppress(RuntimeError):  # torch has such modules for other things than devices too
            return torch.device(text).type
    raise ValueError("must be cpu, cuda or another device type that this torch knows, such as xpu or mps")


def check_device(device: str, target: str) -> None:
    if device not in _SHARDED_DEVICES and target != "torch":
        raise ValueError(f"only the target torch runs on {device}, and the run's is {target}")


def target(text: str) -> str:
    from autotest._adapters import find_target

    return find_target(text).name


def token(text: str) -> "Token":
    from autotest._engine.tokens import Token

    return Token.decode(text)
