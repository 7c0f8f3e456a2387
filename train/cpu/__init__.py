"""The CPU path: the network's mathematics, rearranged in plain PyTorch."""
