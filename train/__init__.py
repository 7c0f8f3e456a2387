"""Batches to a model. The names load on first use, so that the command line starts without torch."""

from typing import TYPE_CHECKING

from patchmill.ingest.base import loader

__all__ = ["DescriptorNet", "describe", "export_onnx", "load_model", "score", "supcon_loss", "train"]

if TYPE_CHECKING:
    from patchmill.features import describe
    from patchmill.train.api import export_onnx, score
    from patchmill.train.loss import supcon_loss
    from patchmill.train.network.descriptor_net import DescriptorNet
    from patchmill.train.run.checkpoint import load_model
    from patchmill.train.training import train
else:
    __getattr__ = loader(
        __name__,
        DescriptorNet="train.network.descriptor_net",
        describe="features",
        export_onnx="train.api",
        load_model="train.run.checkpoint",
        score="train.api",
        supcon_loss="train.loss",
        train="train.training",
    )
