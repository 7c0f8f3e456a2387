"""The descriptors of a corpus's patches, from a model or from a file that holds them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchmill.features.baselines import RootSift
from patchmill.features.model import Array, Model
from patchmill.features.opening import open_model
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import Progress
from patchmill.ingest.corpus.reading import Corpus, Indices
from patchmill.ingest.corpus.source_order import source_order
from patchmill.pipeline.sampling.sampler import Draw
from patchmill.pipeline.stores.mapped import MappedStore
from patchmill.train.evaluate.gallery import Gallery, keep, pieces

Describe = Callable[[Draw], Gallery]


@dataclass(frozen=True)
class DescriptorFile:
    """A .npy with a row for each patch, in `embed`'s order. It is scored in place of the model that made it."""

    name: str
    checkpoint: None = None


Scored = Model | DescriptorFile


def open_scored(path: Path, **options: Any) -> Scored:
    """`options` are those of `open_model`."""
    if path.suffix.lower() == ".npy" and not path.is_dir():
        return DescriptorFile(str(path))
    return open_model(path, **options)


def check_corpus(model: Scored, corpus: Corpus) -> None:
    if isinstance(model, RootSift):
        model.kind.check_corpus(model.name, corpus, "score it on photos, or take `pixels` as the baseline")
    elif isinstance(model, Model):
        model.kind.check_corpus(model.name, corpus)


def describers(model: Scored, corpus: Corpus, split: str, device: torch.device) -> tuple[Describe, Describe | None]:
    """A run that uses this corpus's masks also gets a second way, without them, as its exported file will run."""
    if isinstance(model, DescriptorFile):
        return _from_file(Path(model.name), corpus, split, device), None
    describe = by_model(model, corpus, device)
    if model.checkpoint and model.takes_masks and corpus.channels == 2:
        return describe, by_model(replace(model, takes_masks=False), corpus, device)
    return describe, None


def by_model(model: Model, corpus: Corpus, device: torch.device) -> Describe:
    """The galleries are on `device`."""
    check_corpus(model, corpus)
    store = MappedStore(corpus, torch.device(model.device or device))
    length, batch = model.descriptor_length(corpus.shape, corpus.channels), model.batch_size(corpus.shape)
    return partial(_gallery, lambda samples, views: model(store.fetch(samples, views).decode()), length, batch, device)


def _from_file(path: Path, corpus: Corpus, split: str, device: torch.device) -> Describe:
    """Its rows are those of the whole corpus, or of `split`."""
    try:
        table = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError) as error:
        raise PatchmillError(f"{path} is not a whole .npy file of numbers: {error}") from error
    if table.ndim != 2 or table.dtype.kind not in "fiu" or not table.size:
        raise PatchmillError(f"{path} holds {table.dtype} of shape {table.shape}, not numbers of (patches, length)")
    whole, of_split = source_order(corpus), source_order(corpus, split)
    if len(table) not in (len(whole), len(of_split)):
        raise PatchmillError(
            f"{path} has {len(table):,} rows, but {corpus.path} has {len(whole):,} patches and confusers, "
            f"{len(of_split):,} of them in {split}; `patchmill embed --labels` lists the rows that are expected"
        )
    row_of = np.empty(len(whole), np.int64)
    row_of[whole if len(table) == len(whole) else of_split] = np.arange(len(table))

    def descriptors(samples: Indices, views: Indices) -> Array:
        return table[row_of[corpus.first_patch[samples] + views]].astype(np.float64)

    return partial(_gallery, descriptors, table.shape[1], 4096, device)


def _gallery(
    descriptors: Callable[[Indices, Indices], Array], length: int, batch: int, device: torch.device, draw: Draw
) -> Gallery:
    count = len(draw.labels)

    def batches() -> Iterator[Tensor]:
        broken = torch.zeros((), dtype=torch.int64, device=device)
        with Progress("describing", count) as progress:
            for some in pieces(0, count, batch):
                found = torch.as_tensor(descriptors(draw.samples[some], draw.views[some]), device=device)
                broken += (~found.isfinite().all(1)).sum()  # read only at the end, so that a GPU never waits
                yield found
                progress.advance(len(found))
        if broken:
            raise PatchmillError(f"{int(broken):,} descriptors are not finite; a run may need a lower --learning-rate")

    return Gallery(keep(batches(), count, length, device), np.arange(count), draw.labels, device)
