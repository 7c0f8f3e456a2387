"""`bench step`: a training step, beside PyTorch's own."""
