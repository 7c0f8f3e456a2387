"""Another program's model, to be scored beside ours: an ONNX file, or the descriptors that it has made."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from patchmill.features.onnx_model import OnnxModel
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.corpus.reading import Corpus, Indices
from patchmill.ingest.corpus.source_order import source_order
from patchmill.train.evaluate.describing import Describer


def onnx_describer(path: Path, corpus: Corpus, device: torch.device) -> Describer:
    """It gets the patches as the corpus holds them, with their masks if it takes two channels."""
    model = OnnxModel(path, device)
    if (taken := model.function(corpus.shape)) is None:
        raise PatchmillError(
            f"{path} takes an array of shape {tuple(model.input.shape)}, but the patches of {corpus.path} need one of "
            f"(batch, 1, {corpus.shape[0]}, {corpus.shape[1]}); `ingest --size` resizes them"
        )
    return Describer.function(taken[0], corpus, device, taken[1], str(path))


def array_describer(path: Path, corpus: Corpus, split: str, device: torch.device) -> Describer:
    """Its rows are in `embed`'s order, and are those of the whole corpus or of `split`."""
    try:
        table = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError) as error:
        raise PatchmillError(f"{path} is not a whole .npy file of numbers: {error}") from error
    if table.ndim != 2 or table.dtype.kind not in "fiu" or not table.size:
        raise PatchmillError(f"{path} holds {table.dtype} of shape {table.shape}, not numbers of (patches, length)")
    orders = source_order(corpus), source_order(corpus, split)
    if (order := next((order for order in orders if len(order) == len(table)), None)) is None:
        raise PatchmillError(
            f"{path} has {len(table):,} rows, but {corpus.path} has {len(orders[0]):,} patches and confusers, "
            f"{len(orders[1]):,} of them in {split}; `patchmill embed --labels` lists the rows that are expected"
        )
    row_of = np.empty(len(orders[0]), np.int64)
    row_of[order] = np.arange(len(order))

    def look_up(samples: Indices, views: Indices) -> Tensor:
        return torch.from_numpy(table[row_of[corpus.first_patch[samples] + views]].astype(np.float64)).to(device)

    return Describer(corpus, look_up, table.shape[1], 4096, device)
