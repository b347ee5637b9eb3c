"""Recorded steps, and running them again."""
