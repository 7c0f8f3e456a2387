"""The fast path: the default network as folded convolutions and fused Triton kernels.

Activations are (N, H, W, channels) and contiguous. No Triton kernel adds atomically, so each repeats bit for bit.
"""

import os

# Triton 3.9 warns at length unless it is told whether to fuse multiplications with additions, and 3.10 stops fusing.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
