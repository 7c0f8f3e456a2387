"""The steps of a network that have no weights."""

import torch
import torch.nn.functional as F
from torch import Tensor


def standardise(patches: Tensor) -> Tensor:
    """Give each patch zero mean and unit variance. A second channel is a mask: it weights both, and is passed on."""
    # ONNX Runtime's LayerNormalization, in 1.23 and before, gives NaN for a flat patch.
    if patches.shape[1] == 1 and not (torch.compiler.is_exporting() or torch._C._is_tracing()):
        return F.layer_norm(patches, patches.shape[1:], eps=1e-7)
    pixels, mask = patches[:, :1], patches[:, 1:]
    weight = with_channels(patches, 2)[:, 1:] + 1e-12  # a patch with no valid pixel gets plain statistics
    weight = weight / weight.sum((2, 3), keepdim=True)
    centred = pixels - (weight * pixels).sum((2, 3), keepdim=True)
    centred = centred - (weight * centred).sum((2, 3), keepdim=True)  # or a flat patch would keep the mean's rounding
    variance = (weight * centred.square()).sum((2, 3), keepdim=True)
    pixels = centred * torch.rsqrt(variance + 1e-7)
    return torch.cat([pixels, mask], 1) if mask.shape[1] else pixels


def with_channels(patches: Tensor, channels: int) -> Tensor:
    """Patches without a mask are wholly valid to a network that wants one. A network that wants none sees none."""
    if patches.shape[1] < channels:
        return torch.cat([patches, torch.ones_like(patches)], 1)
    return patches[:, :channels]


def unit_length(vectors: Tensor) -> Tensor:
    """L2-normalise rows. A zero vector stays zero and gets no gradient, where `F.normalize` would give it 1e12."""
    length: Tensor = torch.linalg.vector_norm(vectors, dim=1, keepdim=True)
    return vectors * ((length > 0) / length.clamp(min=1e-12))


def wrapped(x: Tensor, rows: int) -> Tensor:
    """Continue the angle past both of its ends. Slices and a concatenation, unlike a circular pad, export well."""
    if rows and x.requires_grad and x.shape[2] > 2 * rows:  # each slice's gradient would be a whole map of zeros
        first, middle, last = torch.split(x.movedim(1, 3), [rows, x.shape[2] - 2 * rows, rows], 1)
        return torch.cat([last, first, middle, last, first], 1).movedim(3, 1)
    return torch.cat([x[:, :, -rows:], x, x[:, :, :rows]], 2) if rows else x


def blur_pool(x: Tensor, stride: tuple[int, int], wrap: bool) -> Tensor:
    """Take strides after a binomial blur, which keeps them from aliasing (Zhang 2019)."""
    rows, columns = (step - 1 for step in stride)
    # ¼, ½, ¼ for a stride of two, with no upload to wait for
    taps = ((n - torch.arange(1 - n, n, dtype=x.dtype, device=x.device).abs()) / n**2 for n in stride)
    kernel = torch.outer(*taps).expand(x.shape[1], 1, -1, -1)
    padding = 0 if wrap else rows, columns
    return F.conv2d(wrapped(x, rows) if wrap else x, kernel, None, stride, padding, groups=x.shape[1])
