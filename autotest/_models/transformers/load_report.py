"""The report that transformers logs when a checkpoint does not load. Its error only points to it."""

import logging
import re

import transformers

from autotest._core.findings import Finding

_HEADING = "The report that transformers logged:"
_POINTER = "above report"
_MOST_CHARACTERS = 3000


class LoadReport(logging.Handler):
    """Takes the place of the handler of transformers, and keeps the latest report."""

    def __init__(self) -> None:
        super().__init__()
        self._text = ""
        transformers.logging.disable_default_handler()
        transformers.logging.set_verbosity_warning()
        transformers.logging.add_handler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if "LOAD REPORT" in (text := record.getMessage()):
            self._text = text

    def add_to(self, finding: Finding) -> None:
        """Append the report, without its colours and padding, if the finding's error points to it."""
        if _POINTER not in finding.message or not self._text:
            return
        uncoloured = re.sub(r"\x1b\[[\d;]*m", "", self._text)
        lines = uncoloured.splitlines()[1:]  # the first names a temporary folder
        text = "\n".join(re.sub(r"  +", " ", line).rstrip(" |") for line in lines if line.strip("-+|^~ "))
        if len(text) > _MOST_CHARACTERS:
            text = f"{text[: _MOST_CHARACTERS // 2]}\n[...]\n{text[-_MOST_CHARACTERS // 2 :]}"
        finding.message += f"\n{_HEADING}\n{text}"


def failed_to_load(finding: Finding) -> bool:
    """Whether the checkpoint's weights could not be put into the parallel model."""
    return _POINTER in finding.message
