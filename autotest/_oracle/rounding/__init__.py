"""Tell rounding from a fault, without a tolerance from the user."""
