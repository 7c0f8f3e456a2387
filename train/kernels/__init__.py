"""The fast path: the default network as folded convolutions and fused Triton kernels.

Activations are (N, H, W, channels) and contiguous. Nothing here adds atomically, so results repeat bit for bit.
"""
