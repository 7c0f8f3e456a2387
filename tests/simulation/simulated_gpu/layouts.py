"""Copies of a whole batch's maps that only change their layout. The results stay right, so no other test sees them."""

import torch
from torch._prims_common import suggest_memory_format

from simulated_gpu.faults import HIDDEN_COPY, fault

LAST = torch.channels_last

batch_rows = None
"""Set by `steps` during a step. It tells maps from weights, so rehearse with a count that is no layer's width."""


def check(name, arguments, result):
    if batch_rows is None:
        return
    if name == "convolution":
        _check_cudnn(name, arguments[1], arguments[0])
    elif name == "convolution_backward":
        gradient, x, weight = arguments[:3]
        # ATen first lays the gradient out like the input, even where only the input's shape is needed.
        if _is_maps(gradient) and not gradient.is_contiguous(memory_format=suggest_memory_format(x)):
            fault(HIDDEN_COPY, f"{name} lays out the gradient {_shown(gradient)} like the input {_shown(x)}")
        _check_cudnn(name, weight, x, gradient)
    elif name in ("clone", "copy_"):  # but not `to(memory_format=...)`, which hides nothing
        source = arguments[name == "copy_"]
        if _is_maps(source) and source.shape == result.shape and _order(source) != _order(result):
            fault(HIDDEN_COPY, f"{name} turns {_shown(source)} into {_shown(result)}")


def _check_cudnn(name, weight, *maps):
    layout = LAST if LAST in (suggest_memory_format(maps[0]), suggest_memory_format(weight)) else None
    for x in filter(_is_maps, maps):
        if not x.is_contiguous(memory_format=layout or torch.contiguous_format):
            fault(HIDDEN_COPY, f"{name} needs {_shown(x)} laid out anew")
        if x.dtype == torch.bfloat16 and not x.is_contiguous(memory_format=LAST):
            fault(HIDDEN_COPY, f"tensor cores take channels last, so cuDNN transposes {_shown(x)} in {name}")


def _is_maps(tensor):
    """Not the head's, which are one row or a few cells."""
    return tensor.ndim >= 4 and batch_rows in tensor.shape and tensor.numel() > batch_rows * 2048


def _order(tensor):
    return sorted((axis for axis in range(tensor.ndim) if tensor.shape[axis] > 1), key=tensor.stride)


def _shown(tensor):
    return f"{tuple(tensor.shape)} of strides {tensor.stride()}"
