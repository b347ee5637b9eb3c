"""The README and the pages under docs/, as blocks of code and links.

`python tests/pages.py` runs the examples that are shown with a failure, and writes what they now print.

Each Python block is a whole test file, unless its fence names a module, as in `python title="my_ops.py"`.
A text block that starts with a finding's headline is the first finding of the Python block before it. In it,
`...` stands for any text within a line.
"""

import re
import tempfile
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from harness import clean_env, run_pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
_FENCE = re.compile(r"^( *)(`{3,}|~{3,})(\w*)(.*)\n((?s:.*?))^ *\2$", re.MULTILINE)
_HEADLINE = r"\w+ finding in \S+ on rank"


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    section: str
    language: str
    file: str  # the name that it is saved under
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    for number, match in enumerate(_FENCE.finditer(text)):
        indent, _, language, rest, body = match.groups()
        before, title = text[: match.start()], re.search(r'title="(.+)"', rest)
        file = title[1] if title else f"test_page_{page.stem.lower().replace('-', '_')}_{number}.py"
        section = ["", *re.findall(r"^## (.*)", before, re.MULTILINE)][-1]
        body = re.sub(f"^{indent}", "", body, flags=re.MULTILINE)
        yield Block(page, before.count("\n") + 1, section, language or "text", file, body)


BLOCKS = [block for page in PAGES for block in blocks_of(page)]
FAILURES = {
    example: shown
    for example, shown in pairwise(BLOCKS)
    if shown.language == "text" and re.match(_HEADLINE, shown.text)
}
# A training script, the command that checks it, and the beginning of the finding that this prints.
SCRIPT_FAILURES = {
    script: (command, shown)
    for script, command, shown in zip(BLOCKS, BLOCKS[1:], BLOCKS[2:], strict=False)
    if (script.language, command.language) == ("python", "sh") and re.match(r"\w+ finding in", shown.text)
}


def prose(page):
    return _FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def run_examples(folder, blocks):
    for block in blocks:
        (folder / block.file).write_text(block.text)
    return run_pytest(folder, None, env=clean_env(PYTHONHASHSEED="0"), timeout=400)


def first_finding(run, example):
    """As the terminal shows it, with the token and the script's path cut short."""
    [test] = [each for each in run.report["tests"] if each["id"].startswith(f"{example.file}::")]
    name = test["id"].partition("::")[2]
    found = re.search(rf"^_+ {name} _+\n({_HEADLINE}.*\n(?:  .*\n)+)", run.output, re.MULTILINE)
    assert found, f"{example} has no finding:\n{run.output}"
    text = re.sub(r"(--autotest-replay=)\S+", r"\1...", found[1])
    return re.sub(r"\S*(\.autotest/repro_\w+_)[0-9a-f]+\.py", r"\1HASH.py", text)


def with_gaps(printed, shown):
    """The printed text, in which each line that fits a shown line with gaps is replaced by that."""
    patterns = {line: ".*".join(map(re.escape, line.split("..."))) for line in shown.splitlines()}
    return "".join(
        next((line for line, pattern in patterns.items() if re.fullmatch(pattern, each)), each) + "\n"
        for each in printed.splitlines()
    )


def refresh():
    with tempfile.TemporaryDirectory() as folder:
        run = run_examples(Path(folder), FAILURES)
        printed = {shown: first_finding(run, example) for example, shown in FAILURES.items()}
    for shown, text in printed.items():
        new = with_gaps(text, shown.text)
        old = shown.page.read_text(encoding="utf-8")
        shown.page.write_text(old.replace(shown.text, new), encoding="utf-8")
        print(f"{shown}: {'as it was' if new == shown.text else 'rewritten'}")


if __name__ == "__main__":
    refresh()
