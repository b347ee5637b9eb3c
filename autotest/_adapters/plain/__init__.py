"""Plain torch on the run's device."""
