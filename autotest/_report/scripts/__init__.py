"""A standalone script for each finding."""
