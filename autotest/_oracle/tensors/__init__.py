"""Put the ranks' pieces together, and compare two whole tensors."""
