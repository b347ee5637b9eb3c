"""The case loop, shrinking and known findings."""
