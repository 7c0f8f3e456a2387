"""A network as one ONNX file that says how it is to be used, and has been checked against PyTorch."""

import logging
import warnings
from importlib.metadata import version
from typing import TYPE_CHECKING

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnxscript.optimizer import optimize
from torch import Tensor, nn

from patchmill.features.onnx_model import open_session
from patchmill.features.onnx_seal import PRODUCER
from patchmill.ingest.base.errors import PatchmillError
from patchmill.train.export.facts import Facts
from patchmill.train.export.model_files import ModelFiles
from patchmill.train.export.wrapping import wrap_once
from patchmill.train.network.base import Network
from patchmill.train.network.descriptor_net import DescriptorNet
from patchmill.train.network.folding import fold
from patchmill.train.network.operations import with_channels
from patchmill.train.precision import convolutions, nothing_inherited, products

if TYPE_CHECKING:  # it needs OpenCV
    from patchmill.train.export.whole_image.exporting import WholeImage

INPUT, OUTPUT = "patches", "descriptors"

OPSET, IR_VERSION = 18, 8
"""The lowest opset that torch writes, and the lowest IR version that has it. ONNX Runtime reads both since 1.14."""

PRODUCTS = {"Conv", "MatMul", "Gemm"}
CANNOT_OVERFLOW = {
    *("Relu", "MaxPool", "AveragePool", "ReduceMax"),
    *("Slice", "Split", "Concat", "Transpose", "Reshape", "Unsqueeze"),
}

BATCHES = (1, 3, 64)

FLAT_VALUES = (0.0, 0.1, 1 / 3, 0.7, 1.0, 77.0, 200.3, 255.0)

TOLERANCES = {"fp32": 1e-4, "fp16": 5e-3}
"""For each element of a descriptor. Rounding costs about 1e-6 and 5e-4, and a misplaced tap 1e-2 or more."""


@nothing_inherited()
@products(tf32=False)
@convolutions(tf32=True)  # torch's exporter fails unless the caller's older and newer switches agree
def export(
    net: Network, files: ModelFiles, facts: Facts, precision: str = "fp32", whole: "WholeImage | None" = None
) -> float:
    """Write the file if it passes its check, and return its largest difference from `net`, which is on the CPU."""
    if precision not in TOLERANCES:
        raise PatchmillError(f"the precision cannot be {precision!r}; choose {' or '.join(TOLERANCES)}")
    channels, facts = facts["channels"], facts | {"precision": precision}
    model = to_onnx(net, channels)
    if precision == "fp16":
        model = _to_float16(model)
    data, beside = files.contents(whole.around(model), whole.facts(facts)) if whole else files.contents(model, facts)
    onnx.checker.check_model(data, full_check=True)
    difference = check(model.SerializeToString() if whole else data, net.eval(), channels, precision)
    if whole:
        whole.check(data)
    files.write(data, beside)
    return difference


class _Shipped(nn.Module):
    """A network with a mask that is given one channel takes every pixel as valid."""

    def __init__(self, net: Network) -> None:
        super().__init__()
        self.net = fold(net)
        if isinstance(self.net, DescriptorNet):
            wrap_once(self.net)

    def forward(self, patches: Tensor) -> Tensor:
        descriptors: Tensor = self.net(with_channels(patches, self.net.channels))
        return descriptors


@torch.no_grad()
def to_onnx(net: Network, channels: int) -> onnx.ModelProto:
    """The float32 graph of `net`, for any number of patches that have this many channels."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):  # they are about torch's own insides
            program = torch.onnx.export(
                _Shipped(net).eval(),
                (torch.zeros(3, channels, *net.size),),
                input_names=[INPUT],
                output_names=[OUTPUT],
                dynamic_shapes=({0: "batch"},),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise PatchmillError(f"torch cannot export this network to ONNX: {cause}") from error
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # each node has a stack trace, with this machine's paths
    model = program.model_proto
    model.ir_version, model.producer_name, model.producer_version = IR_VERSION, PRODUCER, version("patchmill")
    return model


def _to_float16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Halve the products, and what only passes their results on. Raw pixels, squares and sums stay float32."""
    # Importing these adds their folder to `sys.path`, where it would hide a `models` or `constants` beside --network.
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    halved, float32_nodes = {weight.name for weight in model.graph.initializer}, []
    for node in model.graph.node:
        if node.op_type in PRODUCTS or (node.op_type in CANNOT_OVERFLOW and halved.issuperset(node.input)):
            halved.update(node.output)
        else:
            float32_nodes.append(node.name)
    model.graph.ClearField("value_info")  # torch declares the weights' types there, and the converter trips on them
    converted = OnnxModel(convert_float_to_float16(model, keep_io_types=True, node_block_list=float32_nodes))
    converted.remove_cascaded_cast_nodes()  # or a value would be rounded to float16 between two float32 nodes
    converted.topological_sort()
    return optimize(converted.model)  # which drops the casts that now do nothing


@torch.no_grad()
def check(model: bytes, net: Network, channels: int, precision: str = "fp32") -> float:
    """Run every probe through ONNX Runtime at each batch size, and compare with the network as it was trained."""
    # Most networks magnify the rounding in a flat patch, which no two programs share. Ours does not.
    patches = _probes(net.size, channels, flat=isinstance(net, DescriptorNet))
    batches = torch.split(with_channels(torch.from_numpy(patches), net.channels), 8)
    wanted = torch.cat([net(batch) for batch in batches]).numpy()
    if not np.isfinite(wanted).all():
        raise PatchmillError("the model's descriptors are not finite: its training diverged. Export another checkpoint")

    session, worst, allowed = open_session(model), 0.0, TOLERANCES[precision]
    remedy = "Export in fp32" if precision == "fp16" else "Try another release of onnxruntime"
    for batch in BATCHES:
        # The flat patches come first, and are tried at every size.
        for start in range(0, len(FLAT_VALUES) + 2, batch):
            (found,) = session.run([OUTPUT], {INPUT: patches[start : start + batch]})
            difference = float(np.abs(found - wanted[start : start + batch]).max())
            if not difference <= allowed:
                raise PatchmillError(
                    f"the export failed its check, so nothing was written: at batch {batch}, ONNX Runtime "
                    f"{onnxruntime.__version__} differs from PyTorch by {difference:.2g}, where {allowed} is "
                    f"allowed. {remedy}; if that fails too, report it as Patchmill's fault"
                )
            worst = max(worst, difference)
    return worst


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
