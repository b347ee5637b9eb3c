"""The parallel side of `check_model`, which runs on every rank."""
