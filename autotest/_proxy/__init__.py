"""The dual object: each call runs on the reference and on the target."""
