"""One planted fault for each kind of layout that takes four ranks. No test names a layout."""

import pytest
from layout_faults import FAULTS, doubled, faulty

from autotest import autotest, dual, random_tensor


@pytest.mark.parametrize("kind", FAULTS)
@autotest(auto_backward=False)
def test_fault(kind):
    return dual(doubled, faulty)(random_tensor(2), kind)


@autotest
def test_sound():
    return random_tensor(2).sin()
