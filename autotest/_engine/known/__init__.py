"""Findings that are expected, and the file that lists them."""
