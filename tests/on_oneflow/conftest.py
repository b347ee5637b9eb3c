"""These tests run only where `launch/oneflow` puts them: with OneFlow, in a network of their own."""

from importlib.util import find_spec

import psutil
import pytest

collect_ignore_glob = [] if find_spec("oneflow") else ["*"]


@pytest.fixture(scope="module", autouse=True)
def loopback_only():
    if others := [name for name, state in psutil.net_if_stats().items() if state.isup and name != "lo"]:
        pytest.fail(
            f"OneFlow would listen on {others[0]}; run these tests with launch/oneflow", pytrace=False
        )
