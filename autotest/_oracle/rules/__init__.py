"""Ops that have no single right answer. A rule checks something else; it never skips.

Repro scripts copy a rule's functions, so those use only torch, `math` and each other.
"""

from autotest._oracle.rules.rule import Rule, Support, rule_arguments, without_out
from autotest._oracle.rules.table import RULES, is_open_factor, rule_for

__all__ = ["RULES", "Rule", "Support", "is_open_factor", "rule_arguments", "rule_for", "without_out"]
