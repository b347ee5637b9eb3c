import pytest
from browser import browser, page
from hypothesis import settings
from machines import machines

from autotest._plugin.items import is_decorated

__all__ = ["browser", "machines", "page"]
settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The framework's undecorated tests need no ranks or start their own, so once is enough.

    `launch/test` runs those side by side, and the ones marked `decorated` under torchrun.
    """
    for item in items:
        if is_decorated(item):
            item.add_marker(pytest.mark.decorated)
        item.add_marker(pytest.mark.single_rank)
