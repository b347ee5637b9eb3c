"""A progress bar on a terminal, and plain lines anywhere else."""

import sys

from tqdm import tqdm


class Progress:
    """How far a command has come, as the user sees it."""

    def __init__(self, total: int, done: int, unit: str) -> None:
        self._total, self._unit = total, unit
        self._bar = tqdm(
            total=total, initial=done, unit=f" {unit}", disable=None, file=sys.stdout, leave=False
        )
        self.is_bar = not self._bar.disable

    def starting(self, what: str) -> None:
        self._bar.set_postfix_str(what)

    def reached(self, done: int, line: str, notable: bool) -> None:
        """A `notable` line stays on a terminal too."""
        if not self.is_bar:
            print(f"[{done}/{self._total} {self._unit}] {line}", flush=True)
            return
        self._bar.update(done - self._bar.n)
        if notable:
            self._bar.write(line)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
