"""The fast path: the default network as folded convolutions and fused Triton kernels.

Activations are (N, H, W, channels) and contiguous. No Triton kernel adds atomically, so each repeats bit for bit.
"""
