"""Marks for ops that the older versions of DTensor have no sharding rule for."""

import pytest
import torch


def has_a_rule_since(version):
    """Before that version nothing is compared, so the test fails."""
    reason = f"DTensor has no rule for this op before torch {version}"
    return pytest.mark.xfail(torch.__version__ < version, reason=reason, strict=True)
