import pytest
from browser import browser, page
from hypothesis import settings
from machines import machines

from autotest._plugin.items import is_decorated

__all__ = ["browser", "machines", "page"]
settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

# Files are handed out in order, and a long one that came late would leave the other core idle at the end.
LONGEST = {
    "test_rounding",
    "test_rule_sweep",
    "test_script_catalog",
    "test_sweep",
    "test_time_limits",
    "test_training",
    "test_transformers_generation",
    "test_transformers_plans",
    "test_watch_command",
    "test_whole_calls",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The framework's undecorated tests need no ranks or start their own, so once is enough.

    `launch/test` runs those side by side, and the ones marked `decorated` under torchrun.
    """
    items.sort(key=lambda item: item.path.stem not in LONGEST)
    for item in items:
        if is_decorated(item):
            item.add_marker(pytest.mark.decorated)
        item.add_marker(pytest.mark.single_rank)
