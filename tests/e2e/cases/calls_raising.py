"""What a target may raise, and bodies that would never run."""

import asyncio
import unittest

import pytest
from call_tools import doubled, once, rows

from autotest import dual, globaltest


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text")


class Abort(BaseException):
    pass


ERRORS = [
    KeyboardInterrupt,
    SystemExit,
    GeneratorExit,
    asyncio.CancelledError,
    Abort,
    Unprintable,
    unittest.SkipTest,
]
ERRORS += [pytest.skip.Exception, pytest.fail.Exception, pytest.xfail.Exception]


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: error.__name__)
@globaltest
def test_raising(error):
    def fail(*_):
        raise error

    def in_backward(x):
        y = x * 2
        y.register_hook(fail)
        return y

    dual(doubled, fail)(rows())
    dual(lambda x: x * 2, in_backward)(rows()).sum().backward()


def exit_wrong(x):
    raise SystemExit(0)


@once
def test_exit():
    dual(doubled, exit_wrong)(rows())


async def coroutine():
    rows()


def generator():
    yield rows()


@globaltest
async def test_never_runs_async_generator():
    yield rows()


@pytest.mark.parametrize("inner", [coroutine, generator], ids=lambda inner: inner.__name__)
@once
def test_never_runs(inner):
    return inner()


@once
def test_generator_of_results():
    return (dual(doubled)(rows()) for _ in range(2))
