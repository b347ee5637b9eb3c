"""Run all cases of a test, and shrink what they find."""
