"""Run the target's side of a step, and note what came of it."""
