"""The examples in the README and under docs/ run, and what the pages name exists. See `pages.py`."""

import ast
import json
import os
import re
import shlex
import sys
from fnmatch import fnmatch
from importlib.metadata import metadata, version
from importlib.util import find_spec

import pytest
import tomlkit
from forking import TRAINING
from harness import BIN, finish, start, warm_python
from pages import (
    BLOCKS,
    FAILURES,
    PAGES,
    ROOT,
    SCRIPT_FAILURES,
    anchors,
    first_finding,
    prose,
    run_examples,
    with_gaps,
)

from autotest import __version__
from autotest._catalog.opinfo import select
from autotest._cli import script_options
from autotest._cli.main import _parsers
from autotest._engine.known.entries import read_known
from autotest._explore.rules.subjects import select_rules
from autotest._report.stored.reading import read_report


def written_in(language):
    return [block for block in BLOCKS if block.language == language]


def each_block(blocks):
    return pytest.mark.parametrize("block", blocks, ids=str)


def commands(text):
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines())
    return [words for words in lines if words]


each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# These blocks make one module, which test_conformance.py installs and runs.
ADAPTER = [each for each in BLOCKS if (each.page.name, each.section) == ("targets.md", "Writing an adapter")]
PYTHON = [block for block in written_in("python") if block not in ADAPTER]
TESTS = [block for block in PYTHON if block.file.startswith("test_")]
MODULES = [block for block in PYTHON if block not in TESTS and block not in SCRIPT_FAILURES]
SAVED = {block.file: block.text for block in BLOCKS if not block.file.startswith("test_page_")}
IN_THE_REPOSITORY = ("autotest/", "benchmarks/", "docs/", "launch/", "tests/", ".github/", ".ci/")


def why_it_cannot_run(block):
    if "import paddle" in block.text and not find_spec("paddle"):
        return "pip install '.[paddle]'"
    if block in FAILURES and not version("torch").startswith("2.13."):
        return "the failures shown are those of torch 2.13"
    return None


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One launch on two ranks serves all pages."""
    return run_examples(tmp_path_factory.mktemp("docs"), [b for b in TESTS if not why_it_cannot_run(b)])


@pytest.fixture(scope="module")
def pytest_flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("help")
    text = finish(start([sys.executable, "-m", "pytest", "--help"], folder), folder).output
    return set(re.findall(r"(?:^  |, ?)(--?\w[\w-]*)", text, re.MULTILINE))


@pytest.fixture
def folder(tmp_path):
    """With the files that the pages tell the reader to save."""
    for name, text in SAVED.items():
        (tmp_path / name).write_text(text)
    return tmp_path


@each_page
def test_no_block_escapes(page):
    assert "```" not in prose(page), "a fence is not closed"
    for block in (each for each in BLOCKS if each.page == page):
        assert block.language in ("python", "sh", "toml", "json", "text"), f"nothing checks {block}"
        if block.language == "text" and block not in FAILURES.values():
            code = r"^(from \S+ import|import|def|class|pip|pytest|python|torchrun|autotest) |^(@|launch/)\w"
            assert not re.search(code, block.text, re.MULTILINE), f"{block} is code; name its language"


def test_the_readme_shows_a_whole_failure():
    [(example, shown)] = [pair for pair in FAILURES.items() if pair[0].page.name == "README.md"]
    assert example in TESTS and shown.text.count("...") == 1 and "--autotest-replay=..." in shown.text


@each_block(TESTS)
def test_an_example_runs(run, block):
    if why := why_it_cannot_run(block):
        pytest.skip(why)
    tests = [each for each in run.report["tests"] if each["id"].startswith(f"{block.file}::")]
    assert len(tests) >= max(1, block.text.count("def test_")), f"{block} ran too few tests:\n{run.output}"
    assert {each["outcome"] for each in tests} == {"failed" if block in FAILURES else "passed"}, run.output
    if shown := FAILURES.get(block):
        printed = with_gaps(first_finding(run, block), shown.text)
        assert printed == shown.text, "if the change is meant, run: python tests/pages.py"


@each_block(MODULES)
def test_a_module_runs_by_the_command_on_its_page(block, folder):
    shell = "".join(each.text for each in written_in("sh") if each.page == block.page)
    [(program, *arguments)] = [words for words in commands(shell) if block.file in words]
    done = finish(start([BIN / program, *arguments], folder), folder, 300)
    assert done.status == 0, done.output
    assert {each["outcome"] for each in read_report(folder / "autotest-report")["tests"]} == {"passed"}


@each_block(SCRIPT_FAILURES)
def test_a_script_shows_its_finding(block, folder):
    command, shown = SCRIPT_FAILURES[block]
    [[_, *arguments]] = commands(command.text)
    arguments = [warm_python(*TRAINING) if word == "python" else word for word in arguments]
    done = finish(start([BIN / "autotest", *arguments], folder), folder, 300)
    assert done.status == 1 and re.search(re.escape(shown.text).replace(r"\.\.\.", ".*"), done.output), (
        done.output
    )


@each_block(written_in("toml"))
def test_toml_is_accepted(block, folder):
    document = tomlkit.parse(block.text).unwrap()
    if block in ADAPTER:
        assert list(document["project"]["entry-points"]) == ["autotest.targets"]
    elif block.file == "pyproject.toml":
        (folder / "pyproject.toml").write_text(block.text)
        line = [sys.executable, "-m", "pytest", "--strict-config", "--ignore-glob=*.py"]
        done = finish(start(line, folder), folder)
        assert done.status == pytest.ExitCode.NO_TESTS_COLLECTED, done.output
    else:
        (folder / "known.toml").write_text(block.text)
        assert read_known(folder / "known.toml")


@each_block(written_in("json"))
def test_json_is_accepted(block, tmp_path):
    """A block is a report, or a test's `calls`."""
    report = json.loads(block.text)
    if "format" not in report:
        test = {"id": "it", "outcome": "passed", "cases": {}, "findings": [], "calls": report}
        report = {"format": 1, "seed": 0, "world_size": 2, "target": "", "versions": {}, "tests": [test]}
    (tmp_path / "report.json").write_text(json.dumps(report))
    assert read_report(tmp_path)


def check_path(word):
    path = word.partition("::")[0]
    if path.startswith(IN_THE_REPOSITORY):
        assert list(ROOT.glob(path.rstrip("/"))), f"there is no {path}"
    elif path.endswith(".py") and " " not in path:
        assert path in SAVED, f"no page shows {path}"


def flags_in(words):
    return {word.partition("=")[0] for word in words if re.match(r"--?[a-z]", word)}


def check_command(words, pytest_flags):
    for word in words:
        check_path(word)
    match words:
        case [setting, *rest] if re.match(r"\w+=", setting):
            scripts = "".join(path.read_text() for path in (ROOT / "launch").iterdir())
            assert setting.partition("=")[0] in scripts, f"nothing reads {setting}"
            check_command(rest, pytest_flags)
        case ["mpiexec" | "srun", "-n", _, *rest] | ["python", "-m", *rest]:
            check_command(rest, pytest_flags)
        case ["unshare", "-rn", "sh", "-c", line]:
            check_command(shlex.split(line.removeprefix("ip link set lo up && ")), pytest_flags)
        case ["torchrun", *rest]:
            from torch.distributed.run import get_args_parser

            given = get_args_parser().parse_args(rest)
            line = ["python", *["-m"] * given.module, given.training_script, *given.training_script_args]
            check_command(line, pytest_flags)
        case [program, *rest] if program == "pytest" or program.startswith("launch/"):
            assert program == "pytest" or os.access(ROOT / program, os.X_OK)
            assert flags_in(rest) <= pytest_flags
        case ["autotest", command, *rest] if command in script_options.SCRIPT_COMMANDS:
            script_options.parse(_parsers()[command], rest)
        case ["autotest", command, *rest]:
            absent = {name for name in ("oneflow", "paddle") if not find_spec(name)}
            given = _parsers()[command].parse_intermixed_args(["torch" if w in absent else w for w in rest])
            if getattr(given, "rules", False):
                select_rules("dtensor", [each for each in given.ops if not given.ops_from], ())
            elif getattr(given, "ops", None):
                select(given.ops, getattr(given, "modules", False))
        case ["python", script, *rest]:
            source = ast.parse((ROOT / script).read_text())
            assert flags_in(rest) <= {n.value for n in ast.walk(source) if isinstance(n, ast.Constant)}
        case ["pip", "install" | "wheel", *rest]:
            assert flags_in(rest) <= {"--upgrade", "--no-deps", "-w"}
            for extra in re.findall(r"\[(\w+)\]", " ".join(rest)):
                assert extra in metadata("tensor-autotest").get_all("Provides-Extra")
            for pattern in (word for word in rest if word.endswith(".whl")):
                assert fnmatch(f"dist/tensor_autotest-{__version__}-py3-none-any.whl", pattern)
        case _:
            pytest.fail(f"check_command does not know: {shlex.join(words)}")


@each_block(written_in("sh"))
def test_commands_are_well_formed(block, pytest_flags):
    for words in commands(block.text):
        check_command(words, pytest_flags)


@each_page
def test_flags_and_paths_in_the_text_exist(page, pytest_flags):
    ours = {flag for parser in _parsers().values() for flag in re.findall(r"--[\w-]+", parser.format_help())}
    for span in re.findall(r"`([^`]+)`", prose(page)):
        if span.startswith(("--", "autotest ", "pytest ")):
            assert flags_in(span.split()) <= ours | pytest_flags, span
        for word in span.split():
            if word.startswith(IN_THE_REPOSITORY) and not re.search(r"/[A-Z]{2,}\b", word):  # as NAME is
                check_path(word)
            elif re.fullmatch(r"[a-z_]+(/[a-z_]+)+\.py", word):
                assert list((ROOT / "autotest").rglob(word)), f"the package has no {word}"


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", prose(PAGES[0]), re.MULTILINE)
    assert {ROOT / each for each in listed} >= set(PAGES[1:])
