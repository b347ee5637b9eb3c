"""Canonical op names, and ops that torch lacks."""
