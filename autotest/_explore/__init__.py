"""Find bugs without a test: the sweep over single ops, and the fuzzer of short programs."""
