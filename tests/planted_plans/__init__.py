"""Sound plans of each kind of parallelism, and faults to plant in them, to measure `check_model`."""
