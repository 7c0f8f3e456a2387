"""Batches to a model. The names load on first use, so that the command line starts without torch."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["DescriptorNet", "describe", "export_onnx", "load_model", "score", "supcon_loss", "train"]

if TYPE_CHECKING:
    from patchmill.features import describe
    from patchmill.train.api import export_onnx, score
    from patchmill.train.loss import supcon_loss
    from patchmill.train.network.descriptor_net import DescriptorNet
    from patchmill.train.run.checkpoint import load_model
    from patchmill.train.training import train
else:
    _HOMES = {
        "DescriptorNet": "train.network.descriptor_net",
        "describe": "features",
        "export_onnx": "train.api",
        "load_model": "train.run.checkpoint",
        "score": "train.api",
        "supcon_loss": "train.loss",
        "train": "train.training",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"patchmill.{_HOMES[name]}"), name)
