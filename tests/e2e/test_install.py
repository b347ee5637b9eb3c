"""The wheel is whole, and works in an environment that has only its declared dependencies."""

import ast
import json
import shutil
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from harness import clean_env, finish, start
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PIP = (sys.executable, "-m", "pip", "--quiet")
LEFT_BEHIND = (
    "build/lib/autotest/removed.py",
    "autotest/__pycache__/sbp.cpython-311.pyc",
    "autotest/sbp.py.orig",
    "autotest/conformance/.autotest/repro_add.py",
    "autotest/_report/html/assets/report.js~",
    "scratch.py",
)
OPTIONAL_MODULES = {"mpi4py", "paddle", "oneflow", "transformers", "huggingface_hub"}
FOR_TORCHS_OP_DB = {"expecttest"}

USERS_TEST = """
import importlib.util
import sys

import autotest as package
from autotest import autotest, dual, globaltest, random_tensor, torch


@globaltest
def test_the_workers_see_only_the_new_environment():
    assert package.__file__.startswith(sys.prefix) and sys.prefix == PREFIX
    assert not importlib.util.find_spec("hypothesis")


@autotest(n=5)
def test_right():
    return torch.ceil(random_tensor(2))


@autotest(n=1)
def test_wrong():
    return dual(torch.sin, torch.cos)(random_tensor(1))
"""


def run(folder, *line):
    env = {name: value for name, value in clean_env().items() if name != "PYTHONPATH"}
    return finish(start(line, folder, env=env, cold=True), folder, 300)


def succeed(folder, *line):
    done = run(folder, *line)
    assert done.status == 0, done.output
    return done


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def requirements(distribution, extra=""):
    every = map(Requirement, distribution.requires or ())
    return [each for each in every if not each.marker or each.marker.evaluate({"extra": extra})]


def declared(wheel):
    [info] = [each for each in zipfile.Path(wheel).iterdir() if each.name.endswith(".dist-info")]
    return requirements(metadata.PathDistribution(info))


def with_their_dependencies(wanted):
    found, wanted = set(), list(wanted)
    while wanted:
        requirement = wanted.pop()
        for extra in ("", *requirement.extras):
            if (key := (canonicalize_name(requirement.name), extra)) not in found:
                found.add(key)
                wanted += requirements(metadata.distribution(requirement.name), extra)
    return [metadata.distribution(name) for name in {name for name, _ in found}]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """From a copy of the checkout, with what builds and runs leave behind. The sdist lies beside it."""
    source = tmp_path_factory.mktemp("source")
    for name in ("autotest", "tests", "docs"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    for name in LEFT_BEHIND:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).touch()
    succeed(source, sys.executable, "-m", "hatchling", "build")
    [built] = source.glob("dist/*.whl")
    return built


@pytest.fixture(scope="module")
def environment(wheel, tmp_path_factory):
    """The declared dependencies are links to those of this run, which saves installing torch again."""
    prefix = tmp_path_factory.mktemp("environment")
    venv.create(prefix, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    links = {
        top: distribution.locate_file(top)
        for distribution in with_their_dependencies(declared(wheel))
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
    }
    for top, original in links.items():
        (site / top).symlink_to(original)
    succeed(prefix, *PIP, f"--python={prefix}/bin/python", "install", "--no-index", wheel)
    return prefix


def test_the_wheel_holds_the_package_and_nothing_else(wheel):
    files = [each.relative_to(ROOT) for each in (ROOT / "autotest").rglob("*") if each.is_file()]
    due = {str(each) for each in files if not any(part.startswith((".", "__pyc")) for part in each.parts)}
    held = contents(wheel)
    assert {name for name in held if ".dist-info/" not in name} == due
    assert {"autotest/py.typed", "autotest/conformance/test_tensors.py"} <= due
    about = {name.partition(".dist-info/")[2]: data for name, data in held.items()}
    assert about["licenses/LICENSE"] == (ROOT / "LICENSE").read_bytes()
    assert b"\nLicense-Expression: Apache-2.0\n" in about["METADATA"]


def test_the_sdist_builds_the_same_wheel(wheel, tmp_path):
    [sdist] = wheel.parent.glob("*.tar.gz")
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")
    succeed(tmp_path, *PIP, "wheel", *offline, sdist)
    assert contents(tmp_path / wheel.name) == contents(wheel)


def test_the_dependencies_are_what_the_package_imports(wheel):
    """Also on the paths that the runs below do not take, such as that of `--record`."""
    modules = set()
    for name, source in contents(wheel).items():
        for node in ast.walk(ast.parse(source)) if name.endswith(".py") else ():
            if isinstance(node, ast.Import):
                modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module.partition(".")[0])
    modules -= {"autotest", "_pytest", *sys.stdlib_module_names, *OPTIONAL_MODULES}
    needed = set(map(canonicalize_name, modules | FOR_TORCHS_OP_DB))
    assert {canonicalize_name(each.name) for each in declared(wheel)} == needed


def test_a_users_own_tests_run(environment, tmp_path):
    (tmp_path / "test_own.py").write_text(USERS_TEST.replace("PREFIX", repr(str(environment))))
    done = run(tmp_path, environment / "bin/python", "-m", "pytest", "--autotest-json=report.json")
    assert [test["outcome"] for test in done.report["tests"]] == ["passed", "passed", "failed"], done.output
    assert (tmp_path / done.findings("test_wrong")[0]["repro"]).is_file()


def test_a_sweep_runs(environment, tmp_path):
    succeed(tmp_path, environment / "bin/autotest", "sweep", "ceil", "--cases=5")
    [test] = json.loads((tmp_path / "autotest-report/report.json").read_text())["tests"]
    assert (test["id"], test["outcome"]) == ("ceil", "passed")
    assert "ceil" in (tmp_path / "autotest-report/report.html").read_text()
