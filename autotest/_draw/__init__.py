"""Choices, and what is drawn from them: numbers, tensors and layouts."""
