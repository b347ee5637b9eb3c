"""Write a run's files in such a way that a failure to do so loses nothing else."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from autotest._core.disk import cannot_write, is_full
from autotest._core.findings import Tally

_MOST_NAMED = 10


class Outputs:
    """Keeps the error of each file that could not be written, for the end of the run."""

    def __init__(self) -> None:
        self._failures: dict[Path | str, str] = {}
        self._written: set[Path] = set()

    @contextmanager
    def writing(self, path: Path, *, replaces_report: bool = False, is_first: bool = False) -> Iterator[None]:
        """A context for the writing of one file. A later success makes up for a failure.

        If this run's report cannot be written, an earlier run's must not stay to be taken for it. On the
        first try, an error other than a full disk is raised, since the path itself is wrong.
        """
        try:
            yield
        except OSError as error:
            if is_first and not is_full(error):
                raise
            self.fail(path, error)
            if replaces_report and path not in self._written and path.is_file():
                with suppress(OSError):  # the error above names this file already
                    path.resolve().unlink()
        else:
            self._written.add(path)
            self._failures.pop(path, None)

    def fail(self, what: Path | str, error: OSError) -> None:
        self._failures[what] = cannot_write(what, error)

    def has_failed(self, path: Path) -> bool:
        return path in self._failures

    def errors(self, tallies: Iterable[Tally]) -> list[str]:
        """The error of each file that could not be written, with those that the workers' tallies bring."""
        theirs = [error for tally in tallies for error in tally.unwritten]
        lines = list(dict.fromkeys([*self._failures.values(), *theirs]))
        if len(lines) > _MOST_NAMED:
            lines[_MOST_NAMED:] = [f"{len(lines) - _MOST_NAMED} more files could not be written"]
        return lines
