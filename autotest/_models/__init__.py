"""`check_model`: a parallelised model against the plain one, layer by layer."""
