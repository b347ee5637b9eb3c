"""Every kind of evidence can end a script."""

import pytest

from autotest._oracle.evidence import kinds as evidence
from autotest._report.scripts.endings import _ENDINGS

KINDS = [
    each
    for each in vars(evidence).values()
    if isinstance(each, type) and issubclass(each, evidence.Evidence) and each is not evidence.WrongDraw
]


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_has_an_ending(kind):
    assert kind in _ENDINGS, f"add {kind.__name__} to the table in _report/scripts/endings.py"
