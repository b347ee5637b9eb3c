"""`watch`, `compare` and `search`, which check a user's own script from outside."""
