"""A network as one ONNX file that says how it is to be used, and has been checked against PyTorch."""

import json
import warnings
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from patchmill.ingest.base.durable import write_atomically
from patchmill.ingest.base.errors import PatchmillError
from patchmill.train.export.onnx_graph import INPUT, OUTPUT, UnknownOperatorError, traced
from patchmill.train.export.threshold import Threshold
from patchmill.train.network.base import Network
from patchmill.train.network.descriptor_net import DescriptorNet
from patchmill.train.network.folding import fold
from patchmill.train.network.operations import with_channels
from patchmill.train.run.checkpoint import Checkpoint

BATCHES = (1, 3, 64)

FLAT_VALUES = (0.0, 0.1, 1 / 3, 0.7, 1.0, 77.0, 200.3, 255.0)

TOLERANCE = 1e-4
"""For each element of a descriptor. float32's rounding costs about 1e-6, and a misplaced tap 1e-2 or more."""


TORCHS_OPSET = 18
"""The lowest that its exporter writes."""


def export(net: Network, out: Path, channels: int, threshold: Threshold, checkpoint: Checkpoint | None = None) -> float:
    """Write the file, if it passes its check. Returns its largest difference from `net`, which is on the CPU."""
    if out.is_dir() or (out.exists() and out.suffix != ".onnx"):
        raise PatchmillError(f"{out} exists, and is no .onnx file; name a new one")
    model = to_onnx(net, channels)
    onnx.helper.set_model_props(model, metadata(net, channels, threshold, checkpoint))
    onnx.checker.check_model(model, full_check=True)
    data = model.SerializeToString()
    difference = check(data, net.eval(), channels)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, data)
    return difference


class _Shipped(nn.Module):
    """A network with a mask that is given one channel takes every pixel as valid."""

    def __init__(self, net: Network) -> None:
        super().__init__()
        self.net = fold(net)

    def forward(self, patches: Tensor) -> Tensor:
        descriptors: Tensor = self.net(with_channels(patches, self.net.channels))
        return descriptors


def to_onnx(net: Network, channels: int) -> onnx.ModelProto:
    """By our own writer where it knows every operator, and otherwise by torch's exporter."""
    shipped, shape = _Shipped(net).eval(), (channels, *net.size)
    if isinstance(net, DescriptorNet):
        with suppress(UnknownOperatorError):
            return traced(shipped, shape)
    try:
        with warnings.catch_warnings(action="ignore"):  # they are about torch's own insides
            program = torch.onnx.export(
                shipped,
                (torch.rand(3, *shape),),
                input_names=[INPUT],
                output_names=[OUTPUT],
                dynamic_shapes=({0: "batch"},),
                opset_version=TORCHS_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise PatchmillError(f"torch cannot export this network to ONNX: {cause}") from error
    assert program is not None
    return program.model_proto


def metadata(net: Network, channels: int, threshold: Threshold, checkpoint: Checkpoint | None) -> dict[str, str]:
    (height, width), run = net.size, {}
    geometry, rows, columns = None, "row", "column"
    if checkpoint is not None:
        corpus, settings = checkpoint.corpus, json.dumps(asdict(checkpoint.settings))
        log_polar = corpus["log_polar"] and checkpoint.settings.head != "grid"  # ingest may only have guessed
        geometry, rows, columns = ("log-polar", "angle", "log-radius") if log_polar else ("cartesian", "y", "x")
        run = {"step": checkpoint.step, "settings": settings, "corpus_fingerprint": corpus["fingerprint"]}
    masks = {
        (2, 1): "trained with masks; every pixel is taken as valid",
        (2, 2): "the second channel: 1 is valid and 0 is invalid",
    }
    facts = {
        "geometry": geometry,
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
        "mask": masks.get((net.channels, channels), "none"),
        "intensities": "raw gray values, such as 0 to 1 or 0 to 255; the graph standardises each patch"
        if isinstance(net, DescriptorNet)
        else "gray values on the scale that the network was trained on",
        "descriptor": f"{net.descriptor_length} float32 values of unit length",
        "similarity": "cosine, which is the dot product; a pair matches at or above the threshold",
        "threshold": threshold.value,
        "threshold_source": threshold.source,
    }
    return {name: str(value) for name, value in (facts | run).items() if value is not None}


def check(model: bytes, net: Network, channels: int) -> float:
    """Run every probe through ONNX Runtime at each batch size, and compare with the network as it was trained."""
    # Most networks magnify the rounding in a flat patch, which no two programs share. Ours does not.
    patches = _probes(net.size, channels, flat=isinstance(net, DescriptorNet))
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
def _reference(net: Network, patches: Tensor) -> Tensor:
    return torch.cat([net(with_channels(some, net.channels)) for some in torch.split(patches, 8)])


def _probes(size: tuple[int, int], channels: int, flat: bool) -> NDArray[np.float32]:
    """Flat patches, then rough and smooth ones on both scales, some dim. Masks are whole, partial and empty."""
    patches = np.random.default_rng(0).random((max(BATCHES), channels, *size), np.float32)
    pixels, masks = patches[:, 0], patches[:, 1:]
    smooth = (pixels[::3] - 0.5).cumsum(1).cumsum(2)
    pixels[::3] = 0.5 + 0.5 * smooth / np.abs(smooth).max()
    pixels[::5] *= 0.002  # so dim that the 1e-7 added to the variance counts
    pixels[::2] *= 255
    if flat:
        pixels[: len(FLAT_VALUES)] = np.array(FLAT_VALUES)[:, None, None]
    masks[::3], masks[1::3, :, :, size[1] // 2 :], masks[5::16] = 1, 0, 0
    return patches
