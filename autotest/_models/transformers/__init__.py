"""`autotest models`: check the parallel plans of Hugging Face transformers on tiny models."""
