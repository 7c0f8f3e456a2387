"""How an exported model is to be used. It goes into the ONNX file and, since Julia cannot read that, beside it."""

from typing import Any

from patchmill.train.export.threshold import Threshold
from patchmill.train.inference import geometry_of
from patchmill.train.network.base import Network
from patchmill.train.network.descriptor_net import DescriptorNet
from patchmill.train.run.checkpoint import Checkpoint
from patchmill.train.settings import DESIGN

Facts = dict[str, Any]

GEOMETRIES = {True: ("log-polar", "angle", "log-radius"), False: ("cartesian", "y", "x"), None: (None, "row", "column")}
"""The geometry's name and its axes, by whether the patches are log-polar."""


def facts_of(net: Network, channels: int, threshold: Threshold, checkpoint: Checkpoint | None) -> Facts:
    (height, width), (log_polar, radii) = net.size, geometry_of(net)
    geometry, rows, columns = GEOMETRIES[log_polar]
    run: Facts = {}
    if radii is not None:
        run["inner_radius_sigmas"], run["outer_radius_sigmas"] = radii
    if net.trained_on is not None:
        run["detector"] = net.trained_on.get("detector")
        run["corpus_fingerprint"] = net.trained_on["fingerprint"]
        run["photo_marks"] = net.trained_on.get("photos")
    if checkpoint is not None:
        idle = (*DESIGN, "dropout") if checkpoint.settings.network else ()
        settings = {name: value for name, value in checkpoint.settings.handed_on().items() if name not in idle}
        run |= {"step": checkpoint.step, "settings": settings}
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
        "threshold_interval": threshold.interval,
        "threshold_source": threshold.source,
    }
    return {name: value for name, value in (facts | run).items() if value is not None}
