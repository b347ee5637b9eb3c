"""Dialects, in which tests that were written for another harness run unchanged."""
