"""Options' values from their text, for the pytest plugin and the commands. Each raises `ValueError`."""

import math
import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autotest.engine.tokens import Token

MOST_RANKS = 64  # that are started without a launcher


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
    if text not in ("cpu", "cuda"):
        raise ValueError("must be cpu or cuda")
    return text


def target(text: str) -> str:
    from autotest.targets import find_target

    return find_target(text).name


def token(text: str) -> "Token":
    from autotest.engine.tokens import Token

    return Token.decode(text)
