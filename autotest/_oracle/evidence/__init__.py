"""What the ranks saw, what is wrong with it, and what shows that to be real."""
