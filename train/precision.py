"""How torch computes in float32. Its switches hold for the whole process, so they are only ever borrowed.

It has older ones, such as `allow_tf32`, and the newer `fp32_precision`. Reading an older one raises an error unless the
two agree, and torch's own compiler and exporter read them. So both are set here, and both are put back.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

backends: Any = torch.backends


@contextmanager
def products(*, tf32: bool) -> Iterator[None]:
    """Whether a GPU may multiply matrices in TF32. A CPU keeps to float32, in its convolutions too."""
    with _set_to("ieee", backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv):
        usual = torch.get_float32_matmul_precision()  # with "ieee", no older setting disagrees
        backends.cuda.matmul.allow_tf32 = tf32
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(usual)


@contextmanager
def convolutions(*, tf32: bool) -> Iterator[None]:
    """Whether cuDNN may convolve in TF32."""
    cudnn = backends.cudnn
    if _cudnn_allows_tf32() == tf32:  # their default cannot be set again, so they are best left alone
        yield
        return
    with _set_to("tf32", cudnn.conv, cudnn.rnn):
        usual = bool(_cudnn_allows_tf32())
        cudnn.allow_tf32 = tf32
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "tf32" if tf32 else "ieee"  # whatever their parents say
        try:
            yield
        finally:
            cudnn.allow_tf32 = usual


@contextmanager
def nothing_inherited() -> Iterator[None]:
    """torch's exporter reads switches and sets them again, which would fix them at what they only inherit."""
    with backends.flags(fp32_precision="none"):
        yield


def _cudnn_allows_tf32() -> bool | None:
    """None if the older switch and the newer ones disagree."""
    with suppress(RuntimeError):
        return bool(backends.cudnn.allow_tf32)
    return None


@contextmanager
def _set_to(precision: str, *switches: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for switch in switches:
            stack.callback(_put_back, switch, switch.fp32_precision)
            switch.fp32_precision = precision
        yield


def _put_back(switch: Any, precision: str) -> None:
    """A switch that followed its parent reads as the parent does, and must go on following it."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision
