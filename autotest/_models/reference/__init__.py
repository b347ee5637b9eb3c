"""The plain side of `check_model`, which runs on rank 0."""
