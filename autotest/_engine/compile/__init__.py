"""Run a case's program again through `torch.compile`."""
