"""Muon (Jordan et al. 2024): momentum, made orthogonal, so that every direction of a kernel learns at one pace.

torch's own takes only matrices, and cannot skip a step without asking the GPU whether to.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM = 0.95
QUINTIC = 3.4445, -4.7750, 2.0315
"""Five rounds of this polynomial bring singular values from a thousandth and more to about 1."""


def orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with its singular values near 1, by Newton–Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    a, b, c = QUINTIC
    x: Tensor = matrix / (torch.linalg.matrix_norm(matrix) + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    found_inf: Tensor
    """As for torch's fused optimisers: where it is not zero, the step changes nothing."""

    def __init__(self, kernels: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(kernels, {"lr": lr, "weight_decay": weight_decay})
        for kernel in self.param_groups[0]["params"]:
            self.state[kernel]["momentum_buffer"] = torch.zeros_like(kernel)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,), skip = self.param_groups, self.found_inf > 0
        for kernel in group["params"]:
            momentum = self.state[kernel]["momentum_buffer"]
            torch.where(skip, momentum, momentum.lerp(kernel.grad, 1 - MOMENTUM), out=momentum)
            update = orthogonalised(kernel.grad.lerp(momentum, MOMENTUM).flatten(1))
            rate = group["lr"] * max(1, len(update) / update.shape[1]) ** 0.5
            moved = kernel.mul(1 - group["lr"] * group["weight_decay"]).sub_(update.reshape(kernel.shape), alpha=rate)
            torch.where(skip, kernel, moved, out=kernel)
