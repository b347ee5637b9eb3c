"""What one run shows by itself."""
