"""Judge backward passes."""
