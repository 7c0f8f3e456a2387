"""The steps of a network that have no weights."""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

is_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


def averaged_down(patches: Tensor, shape: tuple[int, int]) -> Tensor:
    """Each new pixel is the mean of those that it covers. A second channel is a mask, which weights the first."""
    if patches.shape[2:] == shape:
        return patches
    for axis, side in enumerate(shape, 2):
        given = patches.shape[axis]
        multiple = math.ceil(given / side) * side
        if multiple != given:  # repeat some rows or columns, evenly, so that the cells come out whole
            centres = 2 * torch.arange(multiple, device=patches.device) + 1
            patches = patches.index_select(axis, centres * given // (2 * multiple))
    cell = patches.shape[2] // shape[0], patches.shape[3] // shape[1]
    if patches.shape[1] == 1:
        return F.avg_pool2d(patches, cell)
    pixels, weight = patches[:, :1], _weights(patches[:, 1:])
    origin = pixels[:, :, :1, :1]  # measured from one of its own pixels, a flat patch stays exactly flat
    mask = F.avg_pool2d(weight, cell)
    return torch.cat([origin + F.avg_pool2d((pixels - origin) * weight, cell) / mask, mask], 1)


def standardise(patches: Tensor) -> Tensor:
    """Give each patch zero mean and unit variance. A second channel is a mask: it weights both, and is passed on."""
    if patches.shape[1] > 1:
        pixels, mask = patches[:, :1], patches[:, 1:]
        weight = _weights(mask)
        weight = weight / weight.sum((2, 3), keepdim=True)
        return torch.cat([_standardised(pixels, lambda x: (weight * x).sum((2, 3), keepdim=True)), mask], 1)
    # ONNX Runtime's LayerNormalization, in 1.23 and before, gives NaN for a flat patch.
    if torch.compiler.is_exporting() or is_tracing():
        return _standardised(patches, lambda x: x.mean((2, 3), keepdim=True))
    with torch.autocast("cuda", enabled=False):  # which would widen bf16 patches, for the convolution to narrow
        return F.layer_norm(patches, patches.shape[1:], eps=1e-7)


def _standardised(pixels: Tensor, mean: Callable[[Tensor], Tensor]) -> Tensor:
    centred = pixels - mean(pixels)
    centred = centred - mean(centred)  # or a flat patch would keep the mean's rounding
    return centred * torch.rsqrt(mean(centred * centred) + 1e-7)


def _weights(mask: Tensor) -> Tensor:
    """Never zero, so that where no pixel is valid, all count alike. The ONNX exporter would drop `+ 1e-12`."""
    return mask.clamp(min=1e-12)


def with_channels(patches: Tensor, channels: int) -> Tensor:
    """Patches without a mask are wholly valid to a network that wants one. A network that wants none sees none."""
    if patches.shape[1] < channels:
        return torch.cat([patches, torch.ones_like(patches)], 1)
    return patches[:, :channels]


def channels_last(x: Tensor) -> Tensor:
    """The layout that the maps then keep. One channel needs only other strides for it, where `to` would copy."""
    if x.shape[1] == 1 and torch.is_grad_enabled():  # an exported graph has no layout, and wants no transposition
        return x.squeeze(1).unsqueeze(3).permute(0, 3, 1, 2)
    return x.to(memory_format=torch.channels_last)


def unit_length(vectors: Tensor) -> Tensor:
    """L2-normalise rows. A zero vector stays zero and gets no gradient, where `F.normalize` would give it 1e12."""
    length: Tensor = torch.linalg.vector_norm(vectors, dim=1, keepdim=True)
    return vectors * ((length > 0) / length.clamp(min=1e-12))


def wrapped(x: Tensor, rows: int) -> Tensor:
    """Continue the angle past both of its ends. Slices and a concatenation, unlike a circular pad, export well."""
    return torch.cat([x[:, :, -rows:], x, x[:, :, :rows]], 2) if rows else x


def relu_wrapped(y: Tensor, rows: int) -> Tensor:
    """`wrapped(relu(y), rows)`, which may overwrite `y`. A compiler fuses the two by itself."""
    if 0 < rows <= y.shape[2] and y.requires_grad and not (torch.compiler.is_compiling() or is_tracing()):
        return cast(Tensor, _ReluWrapped.apply(y, rows))  # type: ignore[no-untyped-call]
    return wrapped(torch.relu_(y), rows)


class _ReluWrapped(torch.autograd.Function):
    """The ReLU writes straight into the middle of the taller map, so only the repeated rows are ever copied."""

    @staticmethod
    def forward(y: Tensor, rows: int) -> Tensor:
        count, channels, height, width = y.shape
        shape = count, channels, height + 2 * rows, width
        x = torch.empty(shape, dtype=y.dtype, device=y.device, memory_format=torch.channels_last)
        middle = torch.clamp(y, min=0, out=x[:, :, rows:-rows])
        x[:, :, :rows], x[:, :, -rows:] = middle[:, :, -rows:], middle[:, :, :rows]
        return x

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
        ctx.rows = inputs[1]
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (x,), rows = ctx.saved_tensors, ctx.rows

        def through_relu(part: slice) -> Tensor:
            return cast(Tensor, torch.ops.aten.threshold_backward(gradient[:, :, part], x[:, :, part], 0))

        middle = through_relu(slice(rows, -rows))
        middle[:, :, -rows:].add_(through_relu(slice(rows)))
        middle[:, :, :rows].add_(through_relu(slice(-rows, None)))
        return middle, None


def blur_pool(x: Tensor, stride: tuple[int, int], wrap: bool) -> Tensor:
    """Take strides after a binomial blur, which keeps them from aliasing (Zhang 2019).

    With `wrap`, `x` comes wrapped by one row less than its stride.
    """
    rows, columns = (step - 1 for step in stride)
    # ¼, ½, ¼ for a stride of two, with no upload to wait for
    taps = ((n - torch.arange(1 - n, n, dtype=x.dtype, device=x.device).abs()) / n**2 for n in stride)
    kernel = torch.outer(*taps).expand(x.shape[1], 1, -1, -1)
    padding = 0 if wrap else rows, columns
    return F.conv2d(x, kernel, None, stride, padding, groups=x.shape[1])
