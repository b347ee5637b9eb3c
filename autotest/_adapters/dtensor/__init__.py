"""PyTorch's DTensor."""
