"""Keep an earlier run's reports from being taken for this run's, however soon this one is killed."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


class EarlierReports:
    """Hides the files at once. They come back if the command line turns out to be wrong.

    A folder that cannot be written to is no error here, since writing this run's report says so.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        files = (Path(os.path.realpath(path)) for path in paths)  # a link stays a link
        self._hidden = {file: file.parent / f".{file.name}.earlier" for file in files}
        for file, hidden in self._hidden.items():
            with suppress(OSError):
                hidden.unlink(missing_ok=True)
                if file.is_file():
                    file.replace(hidden)

    def restore(self) -> None:
        for file, hidden in self._hidden.items():
            with suppress(OSError):
                hidden.replace(file)

    def discard(self) -> None:
        """The new files take over their permissions."""
        for file, hidden in self._hidden.items():
            with suppress(OSError):
                shutil.copymode(hidden, file)
            with suppress(OSError):
                hidden.unlink()
