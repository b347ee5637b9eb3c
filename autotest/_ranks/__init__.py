"""Processes: launchers, supervisors, workers and the messages between them."""
