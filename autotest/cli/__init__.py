"""The `autotest` command."""
