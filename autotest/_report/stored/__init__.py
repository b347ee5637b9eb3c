"""The JSON report: write it, read it back, merge and compare."""
