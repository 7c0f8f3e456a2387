"""Another program's model, to be scored beside ours: an ONNX file, or the descriptors that it has made."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.corpus.reading import Corpus, Indices
from patchmill.ingest.corpus.source_order import source_order
from patchmill.train.evaluate.describer import Describer
from patchmill.train.export.extra import needing_the_extra

INPUT_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}


def onnx_describer(path: Path, corpus: Corpus, device: torch.device) -> Describer:
    """It gets the patches as the corpus holds them, with their masks if it takes two channels."""
    with needing_the_extra():
        from patchmill.train.export.runtime import open_session
    path.stat()
    try:
        session = open_session(path, device.type == "cuda")
    except Exception as error:  # ONNX Runtime's errors share no type
        raise PatchmillError(f"ONNX Runtime cannot load {path}: {str(error).strip()}") from error
    inputs, outputs = session.get_inputs(), [output.name for output in session.get_outputs()]
    if len(inputs) != 1 or inputs[0].type not in INPUT_TYPES:
        takes = ", ".join(f"{given.name} as {given.type}" for given in inputs)
        raise PatchmillError(f"{path} takes {takes}; a model of patches takes one array of floats")
    if len(outputs) > 1 and "descriptors" not in outputs:
        raise PatchmillError(f"{path} gives {', '.join(outputs)}; keep one output, or name one of them `descriptors`")
    (given,), output = inputs, outputs[0] if len(outputs) == 1 else "descriptors"
    batch, *sides = (side if isinstance(side, int) and side > 0 else None for side in given.shape or [None] * 4)
    layouts = (1, *corpus.shape), (2, *corpus.shape), (*corpus.shape, 1), corpus.shape
    if (shape := next((layout for layout in layouts if _fits(layout, sides)), None)) is None:
        raise PatchmillError(
            f"{path} takes an array of shape {tuple(given.shape)}, but the patches of {corpus.path} need one of "
            f"(batch, 1, {corpus.shape[0]}, {corpus.shape[1]}); `ingest --size` resizes them"
        )

    def run(patches: Tensor) -> Any:
        values = patches.cpu().numpy().astype(INPUT_TYPES[given.type]).reshape(-1, *shape)
        rows = batch or len(values)  # a model with a fixed batch gets whole ones, the last filled up with repeats
        whole = np.resize(values, (-(-len(values) // rows), rows, *shape))
        return np.concatenate([session.run([output], {given.name: some})[0] for some in whole])[: len(values)]

    return Describer.function(run, corpus, device, 2 if shape == layouts[1] else 1, str(path))


def _fits(shape: tuple[int, ...], declared: list[int | None]) -> bool:
    return len(shape) == len(declared) and all(side in (None, own) for own, side in zip(shape, declared, strict=True))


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
