"""A checkpoint as one ONNX file that says how it is to be used, and has been checked against PyTorch."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from torch import Tensor

from patchmill.ingest.base.durable import write_atomically
from patchmill.ingest.base.errors import PatchmillError
from patchmill.train.export.onnx_graph import INPUT, OUTPUT, to_onnx
from patchmill.train.export.threshold import Threshold
from patchmill.train.network.descriptor_net import DESCRIPTOR_LENGTH, DescriptorNet
from patchmill.train.run.checkpoint import Checkpoint

BATCHES = (1, 3, 64)

FLAT_VALUES = (0.0, 0.1, 1 / 3, 0.7, 1.0, 77.0, 200.3, 255.0)

TOLERANCE = 1e-4
"""For each element of a descriptor. float32's rounding costs about 1e-6, and a misplaced tap 1e-2 or more."""


def export(checkpoint: Checkpoint, out: Path, channels: int, threshold: Threshold) -> float:
    """Write the file, if it passes its check. Returns its largest difference from PyTorch."""
    net = checkpoint.network().eval()
    model = to_onnx(net, channels)
    onnx.helper.set_model_props(model, metadata(checkpoint, channels, threshold))
    onnx.checker.check_model(model, full_check=True)
    data = model.SerializeToString()
    difference = check(data, net, channels)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, data)
    return difference


def metadata(checkpoint: Checkpoint, channels: int, threshold: Threshold) -> dict[str, str]:
    corpus = checkpoint.corpus
    height, width = corpus["shape"]
    log_polar = corpus["log_polar"] and checkpoint.settings.head != "grid"  # ingest may only have guessed
    rows, columns = ("angle", "log-radius") if log_polar else ("y", "x")
    masks = {
        (1, 1): "none",
        (2, 1): "trained with masks; every pixel is taken as valid",
        (2, 2): "the second channel: 1 is valid and 0 is invalid",
    }
    facts = {
        "geometry": "log-polar" if log_polar else "cartesian",
        "axes": f"batch, channel, {rows}, {columns}",
        "axes_column_major": f"{columns}, {rows}, channel, batch",
        "julia": (
            f"ONNXRunTime.jl takes an array of size (batch, {channels}, {height}, {width}), indexed as `axes`. The "
            f"same bytes, passed without reordering, are an array of size ({width}, {height}, {channels}, batch), "
            "indexed as `axes_column_major`"
        ),
        "height": height,
        "width": width,
        "channels": channels,
        "mask": masks[corpus["channels"], channels],
        "intensities": "raw gray values, such as 0 to 1 or 0 to 255; the graph standardises each patch",
        "descriptor": f"{DESCRIPTOR_LENGTH} float32 values of unit length",
        "similarity": "cosine, which is the dot product; a pair matches at or above the threshold",
        "threshold": threshold.value,
        "threshold_source": threshold.source,
        "step": checkpoint.step,
        "settings": json.dumps(asdict(checkpoint.settings)),
        "corpus_fingerprint": corpus["fingerprint"],
    }
    return {name: str(value) for name, value in facts.items() if value is not None}


def check(model: bytes, net: DescriptorNet, channels: int) -> float:
    """Run every probe through ONNX Runtime at each batch size, and compare with the network as it was trained."""
    patches = _probes(net.size, channels)
    wanted = _reference(net, torch.from_numpy(patches)).numpy()
    if not np.isfinite(wanted).all():
        raise PatchmillError("the model's descriptors are not finite: its training diverged. Export another checkpoint")

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()  # left to itself, it takes cores that SLURM did not grant
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    worst = 0.0
    for batch in BATCHES:
        # The flat patches come first, and are tried at every size.
        for start in range(0, len(FLAT_VALUES) + 2, batch):
            (found,) = session.run([OUTPUT], {INPUT: patches[start : start + batch]})
            difference = float(np.abs(found - wanted[start : start + batch]).max())
            if not difference <= TOLERANCE:
                raise PatchmillError(
                    f"the export failed its check, so nothing was written: at batch {batch}, ONNX Runtime "
                    f"{onnxruntime.__version__} differs from PyTorch by {difference:.2g}, where {TOLERANCE} is "
                    "allowed. Try another release of onnxruntime; if that fails too, report it as Patchmill's fault"
                )
            worst = max(worst, difference)
    return worst


@torch.no_grad()
def _reference(net: DescriptorNet, patches: Tensor) -> Tensor:
    if patches.shape[1] < net.channels:
        patches = torch.cat([patches, torch.ones_like(patches)], 1)
    return torch.cat([net(some) for some in torch.split(patches, 8)])


def _probes(size: tuple[int, int], channels: int) -> NDArray[np.float32]:
    """Flat patches, then rough and smooth ones on both scales, some dim. Masks are whole, partial and empty."""
    patches = np.random.default_rng(0).random((max(BATCHES), channels, *size), np.float32)
    pixels, masks = patches[:, 0], patches[:, 1:]
    smooth = (pixels[::3] - 0.5).cumsum(1).cumsum(2)
    pixels[::3] = 0.5 + 0.5 * smooth / np.abs(smooth).max()
    pixels[::5] *= 0.002  # so dim that the 1e-7 added to the variance counts
    pixels[::2] *= 255
    pixels[: len(FLAT_VALUES)] = np.array(FLAT_VALUES)[:, None, None]
    masks[::3], masks[1::3, :, :, size[1] // 2 :], masks[5::16] = 1, 0, 0
    return patches
