"""What tells one error from another, whatever the sizes and layouts of the case that raised it."""

import re

from autotest._core.findings import Finding

_NUMBER = re.compile(r"(?<![\w.])(?:0x[0-9a-f]+|-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)(?:(?=x\d)(?:x\d+)+|\b)")
_LAYOUT = re.compile(r"\b(?:Shard|_StridedShard|Replicate|Partial|_?[SP])\([^()]*\)")
_LIST = re.compile(r"[(\[][#,\s]*[)\]]")
_LONGEST = 300


def without_numbers(text: str) -> str:
    """The text with `#` for each number, shape and layout. Doing this twice changes nothing more."""
    text = _LAYOUT.sub("#", _NUMBER.sub("#", text))
    while (shorter := _LIST.sub("#", text)) != text:
        text = shorter
    return " ".join(text.split())[:_LONGEST].rstrip()


def error_signature(finding: Finding) -> str:
    """The type of the finding's exception and the first line of its message; empty if nothing was raised.

    An exception without a message, such as that of a bare `assert`, goes by its file and line.
    """
    if not finding.error_type:
        return ""
    lines = finding.message.partition(f"{finding.error_type}:")[2].split("\n")
    if lines[0].strip():
        return without_numbers(f"{finding.error_type}:{lines[0]}")
    places = re.findall(r'([\w.-]+\.py)(?::|", line )(\d+)', "\n".join(lines))
    return f"{finding.error_type}: at {places[-1][0]}.L{places[-1][1]}" if places else finding.error_type
