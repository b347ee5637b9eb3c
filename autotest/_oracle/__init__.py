"""Decides whether the target's results are right."""
