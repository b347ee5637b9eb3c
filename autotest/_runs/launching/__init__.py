"""Start a script with the probe in it, read what its processes tell, and end them."""
