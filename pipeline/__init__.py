"""A corpus to batches on the device."""

from patchmill.pipeline.batches import Batch, Batches

__all__ = ["Batch", "Batches"]
