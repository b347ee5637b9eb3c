"""`autotest search`: which combination of a script's settings to compare next, and what the results mean."""
