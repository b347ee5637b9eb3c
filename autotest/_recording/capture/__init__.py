"""Watch a running model without changing it. Nothing here talks to other ranks."""
