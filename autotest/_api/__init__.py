"""The public names that need the running test or case."""
