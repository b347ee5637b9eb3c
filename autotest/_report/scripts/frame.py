"""What goes around a script's program: its header, its imports, and the functions that it calls."""

import ast
import inspect
import re
from types import ModuleType

import torch

from autotest._core.device_types import FULL_PRECISION
from autotest._core.disk import package_path
from autotest._core.findings import Finding
from autotest._core.world import world
from autotest._ranks import devices, guard, staging
from autotest._report.scripts import checks as script_checks
from autotest._report.scripts.files import path_line
from autotest._report.scripts.source import Source
from autotest.targets.protocol import Target

_STANDARD_MODULES = """base64 collections.abc enum faulthandler functools importlib itertools math operator os
re sys types zlib"""


def framed(main: str, finding: Finding, target: Target, source: Source) -> str:
    own = _users_imports(source)
    functions = _functions(main, source.definitions, (target.script, script_checks, staging))
    body = "\n\n".join([*functions, main])
    short = getattr(target.script, "SHORT", None)
    imports = _standard_imports([*own, body], source)
    imports += [
        "import torch",
        "import torch.distributed as dist",
        *_needed("from typing import Any", body),
        *(_needed(f"{target.script.IMPORTS}\n{short.IMPORTS}", body) if short else [target.script.IMPORTS]),
    ]
    return "\n".join([*_header(finding, target), *imports, *own, "", body, ""])


def _users_imports(source: Source) -> list[str]:
    """The lines that import the user's modules, among them the back end of the run's device."""
    backend = getattr(torch.get_device_module(world.device), "__name__", "").partition(".")[0]
    for name in (*world.imports, backend):
        source.import_unless_torchs(name)
    paths = [path_line(source.roots)] if source.roots else []
    return [*paths, *source.modules.values()]


def _standard_imports(lines: list[str], source: Source) -> list[str]:
    named = set(re.findall(r"(?<![\w.])(\w+)\.\w", "\n".join(lines)))
    if source.roots:
        named.add("os")
    standard = [name for name in _STANDARD_MODULES.split() if name.partition(".")[0] in named]
    return [f"import {', '.join(standard)}"] if standard else []


def rank_setup() -> str:
    """For a script whose library starts the process group: what the run did otherwise, with its imports."""
    source = Source(None)
    own, main = _users_imports(source), "\n".join(process_group_lines())
    if not own and world.device == "cpu" and not devices.accelerator():
        return ""
    lines = [*own, *_functions(main, {}, (staging,)), main]
    return "\n".join([*_standard_imports(lines, source), *lines, "", ""])


def process_group_lines() -> list[str]:
    """The lines that set up a rank as the run did."""
    backend = devices.backend_string(world.devices) if world.devices else "gloo"
    lines = [f'dist.init_process_group("{backend}")']
    if world.device == devices.accelerator():
        lines[:0] = [
            'index = int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count()',
            "torch.accelerator.set_device_index(index)",
            'os.environ["LOCAL_RANK"] = str(index)',
            FULL_PRECISION,
        ]
    elif devices.accelerator():
        lines.insert(0, f"torch._C._get_accelerator = lambda: torch.device({world.device!r})")
    if world.devices.get("through_cpu"):
        lines.append(f"staged = stage_collectives({guard.collectives()})")
    return lines


def _header(finding: Finding, target: Target) -> list[str]:
    message = re.sub(r"(?<![\w.])/[^\s:\"']+\.py\b", lambda path: _without_home(path[0]), finding.message)
    lines = [line.strip() for line in message.splitlines()[:3]]
    about = [
        f"{finding.kind} finding in {finding.op}, on {target.name} {target.version()}. "
        f"Run: torchrun --nproc_per_node {finding.script_ranks} <this file>",
        "; ".join(filter(None, lines)).replace(":;", ":"),
    ]
    # In a comment, and in ASCII with no "coding", so that no text can turn into code.
    return [f"# {ascii(line)[1:-1][:300].replace('coding', 'Coding')}".rstrip() for line in about]


def _without_home(file: str) -> str:
    short = package_path(file)
    return short.rpartition("/")[2] if short.startswith("/") else short


def _functions(main: str, definitions: dict[str, str], modules: tuple[ModuleType, ...]) -> list[str]:
    helpers = {
        name: value for home in modules for name, value in vars(home).items() if inspect.isfunction(value)
    }
    used = {name: _bare(text) for name, text in definitions.items()}
    while missing := [
        name
        for name in helpers
        if name not in used and re.search(rf"(?<![\w.]){name}\(", "\n".join([main, *used.values()]))
    ]:
        used |= {name: _bare(inspect.getsource(helpers[name])) for name in missing}
    return list(used.values())


def _bare(function: str) -> str:
    """The function without docstrings, annotations and empty lines."""
    tree = ast.parse(function)
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.AnnAssign):
            node.annotation = ast.Name("object")
        elif isinstance(node, ast.FunctionDef):
            node.returns, node.body = None, node.body[bool(ast.get_docstring(node)) :] or node.body
    return "\n".join(filter(str.strip, ast.unparse(tree).splitlines()))


def _needed(imports: str, body: str) -> list[str]:
    """Lines of the form `from a import b, c`, without the names that the script does not use."""
    names: dict[str, list[str]] = {}
    for start, _, given in (line.rpartition(" import ") for line in imports.splitlines()):
        for name in (name for name in given.split(", ") if re.search(rf"(?<![\w.]){name}\b", body)):
            names.setdefault(start, []).append(name)
    return [f"{start} import {', '.join(used)}" for start, used in names.items()]
