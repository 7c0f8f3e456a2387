"""A step that is not finite must leave no trace, and the host must not wait for the GPU to learn whether one was."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector


@dataclass(frozen=True)
class Outcome:
    """What a step found, on its way to the host."""

    step: int
    """Counted from 1."""
    learning_rate: float
    _values: Tensor
    _arrived: torch.cuda.Event | None

    @classmethod
    def send(cls, step: int, learning_rate: float, loss: Tensor, gradient_norm: Tensor, skipped: Tensor) -> Self:
        values = torch.stack([loss.detach(), gradient_norm, skipped.to(loss.dtype)]).to("cpu", non_blocking=True)
        return cls(step, learning_rate, values, torch.cuda.current_stream().record_event() if loss.is_cuda else None)

    def read(self) -> tuple[float, float] | None:
        """The loss and the gradient's norm; None if the step was skipped. Waits for this step, but no later one."""
        if self._arrived is not None:
            self._arrived.synchronize()
        loss, gradient_norm, skipped = self._values.tolist()
        return None if skipped else (loss, gradient_norm)


class Guard:
    """Keeps a network's running statistics from a step that is not finite."""

    def __init__(self, net: nn.Module) -> None:
        # A buffer that is not saved, or holds infinities from the start, is a constant.
        saved = set(net.state_dict(keep_vars=True).values())
        buffers = [b for b in net.buffers() if b in saved and b.is_contiguous() and b.isfinite().all()]
        self._groups = [[b for b in buffers if b.dtype == dtype] for dtype in {buffer.dtype for buffer in buffers}]
        self._before: list[Tensor] = []

    def remember(self) -> None:
        self._before = list(map(parameters_to_vector, self._groups))

    @torch.no_grad()
    def undo_unless_finite(self, value: Tensor) -> Tensor:
        """Put the statistics back unless they and `value` are finite, in a few launches. Returns whether it did."""
        after = list(map(parameters_to_vector, self._groups))
        undo = ~sum((vector.sum() for vector in after), value).isfinite()
        for buffers, old, new in zip(self._groups, self._before, after, strict=True):
            pieces = torch.split(torch.where(undo, old, new), [buffer.numel() for buffer in buffers])
            torch._foreach_copy_(buffers, [piece.view_as(b) for piece, b in zip(pieces, buffers, strict=True)])
        return undo
