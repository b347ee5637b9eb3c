"""`flow.unittest`: the base class, and the decorators that ask for a number of ranks."""

import inspect
import unittest
from collections.abc import Callable
from typing import Any

from autotest._core.marks import MARK
from autotest._core.world import world
from autotest.compat.oneflow._decorators import on_every_rank


class TestCase(unittest.TestCase):
    """Each test method runs on the ranks, with or without a decorator."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in unittest.TestLoader().getTestCaseNames(cls):
            method = inspect.getattr_static(cls, name)
            if inspect.isfunction(method) and not hasattr(method, MARK):
                setattr(cls, name, on_every_rank(method))

    def run(self, result: Any = None) -> Any:
        if isinstance(result, unittest.TestResult):  # pytest passes an object of its own
            raise SystemExit(
                "unittest cannot run these tests, since it starts no ranks. "
                f"Run them with pytest:\n  pytest {inspect.getfile(type(self))}"
            )
        return super().run(result)


def skip_unless(nodes: int, devices: int) -> Callable[[], Callable[[Any], Any]]:
    """Only the number of ranks counts. A test for one device runs on any number, and is sharded over them."""
    ranks = nodes * devices
    return lambda: unittest.skipUnless(
        ranks in (1, world.size), f"needs {ranks} ranks, and the run has {world.size}"
    )
