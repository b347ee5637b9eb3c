"""Run one case on all ranks: draw, record, check fast, judge, and count."""
