"""The plugin's options, each also an ini setting."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from autotest._core.device_types import CUDA
from autotest._engine import parsing
from autotest._engine.tokens import Token
from autotest._ranks.launchers import Launch

_OPTIONS = {
    "ranks": ("N", "how many ranks to start when no launcher has (default 2)"),
    "mesh": ("AxB", "every case uses this mesh, such as 2x2, which implies the number of ranks"),
    "seed": ("N|random", "the seed of all cases (default 0)"),
    "cases": ("N", "cases for each test, instead of its own n"),
    "target": ("NAME", "the framework under test (default dtensor)"),
    "device": ("TYPE", f"where the target's tensors live: cpu (default), {CUDA}, or another accelerator"),
    "graph": (
        "off|BACKEND",
        "compile a few cases of each test with this torch.compile backend, or none at all",
    ),
    "graph-cases": ("N", "how many cases of a test are compiled, distinct layouts first (default 3)"),
    "timeout": (
        "SECONDS",
        "how long one case may take (default 60); a test gets three times that for tracing and compiling",
    ),
    "known": ("FILE", "the TOML file of known findings"),
    "replay": ("TOKEN", "run only the case of this token"),
    "json": ("FILE", "write the report as JSON"),
    "html": ("FILE", "write the report as one web page"),
    "pdb": ("RANK", "give this rank the terminal, for breakpoint() and --pdb; turns timeouts off"),
}
_WRITE_KNOWN = "autotest_write_known"


def _key(name: str) -> str:
    """The ini setting's name, which is also where pytest keeps the option."""
    return f"autotest_{name.replace('-', '_')}"


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("autotest", "distributed tensor tests (write --option=value)")
    for name, (metavar, text) in _OPTIONS.items():
        group.addoption(f"--autotest-{name}", metavar=metavar, help=text)
        parser.addini(_key(name), text)
    text = "add this run's new findings to the file of --autotest-known"
    group.addoption("--autotest-write-known", action="store_true", help=text)
    parser.addini(_WRITE_KNOWN, text, type="bool")


def _text(config: pytest.Config, name: str) -> str | None:
    given = config.getoption(_key(name))
    try:
        return given if given is not None else config.getini(_key(name)) or None
    except TypeError as error:  # in pytest's own TOML tables, a string setting must be quoted
        raise pytest.UsageError(str(error)) from None


def any_given(config: pytest.Config) -> bool:
    return any(_text(config, name) is not None for name in _OPTIONS) or config.getoption(_WRITE_KNOWN)


@dataclass(frozen=True)
class RunOptions:
    """The plugin's options after they have been read and checked."""

    ranks: int
    mesh: tuple[int, ...] | None
    seed: int
    cases: int | None
    target: str
    device: str
    graph: str | None
    graph_cases: int
    timeout: float
    known: Path | None
    known_to_read: Path | None
    write_known: bool
    replay: Token | None
    json: Path | None
    html: Path | None
    pdb: int | None


def read_options(config: pytest.Config, launch: Launch | None) -> RunOptions:
    def read(name: str, convert: Callable[[str], Any], default: Any = None) -> Any:
        text = _text(config, name)
        try:
            return default if text is None else convert(text.strip())
        except ValueError as error:
            raise pytest.UsageError(f"--autotest-{name}={text and text[:60]}: {error}") from None

    def path(name: str) -> Path | None:
        """On the command line it is relative to the working folder, and in an ini file to that file's."""
        in_ini = config.getoption(_key(name)) is None and config.inipath
        base = config.inipath.parent if in_ini and config.inipath else config.invocation_params.dir
        return read(name, lambda text: base / Path(text).expanduser() if text else None)

    replay, given = read("replay", Token.decode), read("ranks", parsing.whole(1))
    mesh = read("mesh", parsing.mesh)
    if (launch or mesh) and not config.getoption("autotest_ranks"):
        given = None  # the ini setting is for runs without a launcher or a mesh
    write_known = config.getoption(_WRITE_KNOWN) or config.getini(_WRITE_KNOWN)
    try:
        mesh = parsing.pinned_mesh("--autotest-", mesh, replay)
        ranks = parsing.world_size("--autotest-", given, launch, replay, mesh)
        known_to_read = parsing.known_to_read("--autotest-", path("known"), write_known)
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None
    if (html := path("html")) and html in (path("json"), path("known")):
        raise pytest.UsageError(f"--autotest-html={html}: another option names that file too")
    seed = read("seed", parsing.seed, 0)
    target = read("target", parsing.target, replay.target if replay else "dtensor")
    read("device", lambda text: parsing.check_device(parsing.device(text), target))
    return RunOptions(
        ranks=ranks,
        mesh=mesh,
        seed=replay.seed if replay else seed,
        cases=read("cases", parsing.whole(1)),
        target=target,
        device=read("device", parsing.device, "cpu"),
        graph=read("graph", str, replay and replay.graph),
        graph_cases=read("graph-cases", parsing.whole(1), 3),
        timeout=read("timeout", parsing.seconds, 60.0),
        known=path("known"),
        known_to_read=known_to_read,
        write_known=write_known,
        replay=replay,
        json=path("json"),
        html=path("html"),
        pdb=read("pdb", parsing.whole(0, ranks - 1)),
    )
