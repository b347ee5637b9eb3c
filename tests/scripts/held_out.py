"""Faults that were written after the last change to the checker, without reading or running it.

Each has one precision. Once one of them has led to a change of the checker, the set is no longer held out.
"""

from scripts.rows import Row

ROWS: list[Row] = []
