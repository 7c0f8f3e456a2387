"""A corpus to batches on the device."""

from patchmill.pipeline.batches import Batch, Batches
from patchmill.pipeline.dataset import web_dataset

__all__ = ["Batch", "Batches", "web_dataset"]
