import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The framework's undecorated tests need no ranks or start their own, so once is enough."""
    for item in items:
        item.add_marker(pytest.mark.single_rank)
