"""The dual tensor, and the state behind it."""
