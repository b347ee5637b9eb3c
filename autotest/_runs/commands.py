"""A user's command, as words that never pass through a shell."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

TMP = "{tmp}"
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


@dataclass(frozen=True)
class Command:
    """Without `ranks` it runs as typed, so it may be a launcher."""

    words: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    ranks: int | None = None

    @classmethod
    def of(cls, words: Sequence[str], ranks: int | None = None) -> "Command":
        """Leading `NAME=value` words go into the environment. Raises `ValueError` if no program follows."""
        first = next((at for at, word in enumerate(words) if not _ASSIGNMENT.match(word)), None)
        if first is None:
            raise ValueError(f"the command {shlex.join(words)!r} names no program to run")
        return cls(tuple(words[first:]), dict(word.split("=", 1) for word in words[:first]), ranks)

    @classmethod
    def parse(cls, text: str, ranks: int | None = None) -> "Command":
        try:
            words = shlex.split(text)
        except ValueError as error:
            raise ValueError(f"cannot split the command {text!r} into words: {error}") from None
        return cls.of(words, ranks)

    @property
    def typed(self) -> list[str]:
        return [*(f"{name}={value}" for name, value in self.env.items()), *self.words]

    def mentions(self, placeholder: str) -> bool:
        return any(placeholder in word for word in self.typed)

    def filled(self, placeholder: str, text: str) -> "Command":
        words = tuple(word.replace(placeholder, text) for word in self.words)
        env = {name: value.replace(placeholder, text) for name, value in self.env.items()}
        return replace(self, words=words, env=env)

    def __str__(self) -> str:
        settings = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        return " ".join([*settings, shlex.join(self.words)])
