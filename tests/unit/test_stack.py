import sys
import traceback

import pytest

from autotest._core.stack import ShortStackTraces


def fail_below(depth, noted):
    if depth:
        fail_below(depth - 1, noted)
    noted += traceback.extract_stack()
    raise ValueError


@pytest.mark.parametrize("users_limit", [None, 500])
def test_a_noted_stack_is_short_and_an_error_keeps_all_its_frames(monkeypatch, users_limit):
    if users_limit:
        monkeypatch.setattr(sys, "tracebacklimit", users_limit, raising=False)
    noted = []
    with pytest.raises(ValueError) as caught, ShortStackTraces():
        fail_below(30, noted)
    assert len(noted) == 10 and len(traceback.extract_tb(caught.tb)) == 32
    assert getattr(sys, "tracebacklimit", None) == users_limit
