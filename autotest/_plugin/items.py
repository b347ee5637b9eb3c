"""Names for pytest items that mean the same in every process."""

from collections import Counter
from collections.abc import Sequence

import pytest

from autotest._core.marks import MARK


def is_decorated(item: pytest.Item) -> bool:
    return hasattr(getattr(item, "function", None), MARK)


def needs_cases(item: pytest.Item) -> bool:
    """The body of a `@globaltest` need not make any dual call."""
    return getattr(item.function, MARK) == "@autotest"  # type: ignore[attr-defined]


def addresses(items: Sequence[pytest.Item]) -> list[str]:
    """The node ids, numbered where one comes twice. Ranks may have the items in different orders."""
    seen: Counter[str] = Counter()
    found = []
    for item in items:
        seen[item.nodeid] += 1
        found.append(item.nodeid if seen[item.nodeid] == 1 else f"{item.nodeid} ({seen[item.nodeid]})")
    return found


def test_name(item: pytest.Item) -> str:
    """What a test's seed comes from. It does not depend on the folder that pytest runs in."""
    return f"{item.path.name}::{item.nodeid.partition('::')[2]}"


def difference(collected: dict[int, list[str]]) -> str | None:
    """How the ranks' sets of tests differ, if they do."""
    lines = []
    for rank, own in collected.items():
        for having, lacking, tests in (
            (0, rank, set(collected[0]) - set(own)),
            (rank, 0, set(own) - set(collected[0])),
        ):
            if tests:
                more = f", and {len(tests) - 5} more" if len(tests) > 5 else ""
                lines.append(
                    f"  on rank {having} but not on rank {lacking}: {', '.join(sorted(tests)[:5])}{more}"
                )
    return "\n".join(["the ranks collected different tests:", *lines]) if lines else None
