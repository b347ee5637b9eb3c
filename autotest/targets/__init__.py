"""What an adapter for another framework is written with."""
