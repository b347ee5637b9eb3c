"""Judge the results of forward calls."""
