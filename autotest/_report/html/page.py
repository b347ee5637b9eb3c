"""The report as one HTML file that works offline."""

import base64
import hashlib
import json
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from autotest._core.disk import write_whole
from autotest._report.html.data import page_data

_PARTS = (
    "base",
    "pictures",
    "plots",
    "layers",
    "matrix",
    "findings",
    "tests",
    "summary",
    "filters",
    "address",
)
_VIEWS = ("ops", "models", "search", "run")
_SCRIPTS = (*_PARTS, *_VIEWS, "report")


def write_html(report: dict[str, Any], path: Path) -> None:
    """`report` is the JSON report's content. The scripts that its findings name go into the page too."""
    style, script = _asset("report.css"), "".join(_asset(f"{name}.js") for name in _SCRIPTS)
    # A browser would refuse the whole JSON for one NaN.
    content = json.loads(json.dumps(page_data(report, path.parent)), parse_constant=lambda _: None)
    # Text from tests reaches the page only as this JSON, in which no "<" is left to end the element.
    data = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    page = Template(_asset("report.html")).substitute(
        style=style, style_hash=_hash(style), script=script, script_hash=_hash(script), data=data
    )
    write_whole(path, page)


def _asset(name: str) -> str:
    return (files("autotest._report.html") / "assets" / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    """The hash for the page's content security policy, which lets nothing else run or load."""
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
