"""Muon (Jordan et al. 2024): momentum, made orthogonal, so that every direction of a kernel learns at one pace.

torch's own takes only matrices, and cannot skip a step without asking the GPU whether to.
"""

from collections.abc import Iterable, Sequence
from itertools import groupby

import torch
from torch import Tensor

MOMENTUM = 0.95
QUINTIC = 3.4445, -4.7750, 2.0315
"""Five rounds of this polynomial bring singular values from a thousandth and more to about 1."""


def orthogonalised(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Each matrix with its singular values near 1, by Newton–Schulz iteration.

    They go through it as one batch, padded with zeros, which stay zeros and change nothing.
    """
    wide = [matrix.T if len(matrix) > matrix.shape[1] else matrix for matrix in matrices]
    x = wide[0].new_zeros(len(wide), max(map(len, wide)), max(matrix.shape[1] for matrix in wide))
    for padded, matrix in zip(x, wide, strict=True):
        padded[: len(matrix), : matrix.shape[1]] = matrix
    a, b, c = QUINTIC
    x /= torch.linalg.matrix_norm(x, keepdim=True) + 1e-7
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    upright = (padded if own is matrix else padded.T for padded, own, matrix in zip(x, wide, matrices, strict=True))
    return [padded[: len(matrix), : matrix.shape[1]] for padded, matrix in zip(upright, matrices, strict=True)]


def _shape_by_shape(matrices: Sequence[Tensor]) -> list[Tensor]:
    runs = (list(run) for _, run in groupby(matrices, lambda matrix: matrix.shape))
    return [update for run in runs for update in orthogonalised(run)]


class Muon(torch.optim.Optimizer):
    found_inf: Tensor
    """As for torch's fused optimisers: where it is not zero, the step changes nothing."""

    def __init__(self, kernels: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        """`dtype` is that of the iteration on a CPU, where it is a tenth of a small network's step."""
        self.dtype = dtype
        super().__init__(kernels, {"lr": lr, "weight_decay": weight_decay})
        for kernel in self.param_groups[0]["params"]:
            self.state[kernel]["momentum_buffer"] = torch.zeros_like(kernel)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,), skip = self.param_groups, self.found_inf > 0
        kernels = [kernel for kernel in group["params"] if kernel.grad is not None]
        if not kernels:
            return
        gradients, momenta = [k.grad for k in kernels], [self.state[k]["momentum_buffer"] for k in kernels]
        for momentum, new in zip(momenta, torch._foreach_lerp(momenta, gradients, 1 - MOMENTUM), strict=True):
            torch.where(skip, momentum, new, out=momentum)
        ahead = [matrix.flatten(1) for matrix in torch._foreach_lerp(gradients, momenta, MOMENTUM)]
        # So small a product costs a GPU its launch, and a CPU its arithmetic, which padding would treble.
        updates = orthogonalised(ahead) if skip.is_cuda else _shape_by_shape([m.to(self.dtype) for m in ahead])
        decayed = torch._foreach_mul(kernels, 1 - group["lr"] * group["weight_decay"])
        for kernel, moved, update in zip(kernels, decayed, updates, strict=True):
            rate = group["lr"] * max(1, len(update) / update.shape[1]) ** 0.5
            torch.where(skip, kernel, moved.sub_(update.reshape(kernel.shape), alpha=rate), out=kernel)
