"""What a run of a model has shown, as plain data, and the code that captures it."""
