"""The `layouts` argument: the sbps that the user states for local tensors, and the tensors left out."""

import fnmatch
import re
from collections.abc import Collection, Mapping
from typing import Any

from autotest._draw.layouts import as_sbp
from autotest._proxy.tensors.running import UsageError
from autotest._recording.format import Key
from autotest._recording.mesh import Mesh, Role
from autotest.sbp import Sbp

Stated = dict[str, Sbp]  # by axis; along any other the layout is worked out


def _names_output(pattern: str, key: Key) -> bool:
    """In "*.router[2]" the brackets pick an output, although to `fnmatch` they are a set of characters."""
    name, path = key
    path = re.sub(r"\['(\w+)'\]", r".\1", path) if "['" not in pattern else path
    stem = pattern.removesuffix(path)
    return stem != pattern and fnmatch.fnmatchcase(name, stem)


class Layouts:
    """The user's `layouts`, checked."""

    def __init__(self, given: Any, mesh: Mesh) -> None:
        if not isinstance(given, Mapping) or not all(isinstance(pattern, str) for pattern in given):
            raise UsageError(f"check_model: layouts must map name patterns to sbp, got {given!r}")
        self._stated = {pattern: _checked(pattern, sbp, mesh) for pattern, sbp in given.items()}

    def check_used(self, keys: Collection[Key]) -> None:
        for pattern, stated in self._stated.items():
            if stated is None and pattern.startswith(("[", ".")):
                continue  # a part of the model's output, which only the parallel model may have
            if not any(fnmatch.fnmatchcase(key[0], pattern) or _names_output(pattern, key) for key in keys):
                raise UsageError(
                    f"check_model: no submodule, output, attribute or weight matches layouts[{pattern!r}]"
                )

    def leaves_out(self, name: str, path: str = "") -> bool:
        return self._match((name, path)) is None

    def of(self, name: str, path: str = "") -> Stated:
        return self._match((name, path)) or {}

    def _match(self, key: Key) -> Stated | None:
        """A pattern for one output goes before one for the whole module."""
        patterns = [pattern for pattern in self._stated if _names_output(pattern, key)]
        patterns += [pattern for pattern in self._stated if fnmatch.fnmatchcase(key[0], pattern)]
        return self._stated[patterns[0]] if patterns else {}


def _checked(pattern: str, given: Any, mesh: Mesh) -> Stated | None:
    if given is None:
        return None
    own = list(mesh.sizes)
    if not isinstance(given, Mapping | list | tuple):
        names = [axis.name for axis in mesh.axes if axis.role == Role.MODEL]
        given = dict.fromkeys(own if len(own) == 1 else names, given)
    elif not isinstance(given, Mapping) and len(given) == len(own):
        given = dict(zip(own, given, strict=True))
    if not isinstance(given, Mapping) or not set(given) <= set(own):
        raise UsageError(
            f"check_model: layouts[{pattern!r}] must be one sbp, or one for each of the axes {own}, "
            f"got {given!r}"
        )
    return {axis: as_sbp(sbp)[0] for axis, sbp in given.items()}
