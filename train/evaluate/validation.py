"""The scores of a fixed sample during training. They are `eval`'s own, without the intervals."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from patchmill.ingest.base.progress import log
from patchmill.ingest.corpus.reading import Corpus, Indices
from patchmill.pipeline.sampling.sampler import Draw
from patchmill.pipeline.stores.mapped import MappedStore
from patchmill.train.engine import Engine
from patchmill.train.evaluate.gallery import Gallery, keep
from patchmill.train.evaluate.holdout import leak, validation_set
from patchmill.train.evaluate.pairs import Pairs
from patchmill.train.evaluate.scores import RECALL, rates, retrieval
from patchmill.train.evaluate.tally import tally
from patchmill.train.job.ranks import ALONE, Ranks
from patchmill.train.network.operations import with_channels
from patchmill.train.settings import Settings


@dataclass(frozen=True)
class Scores:
    fpr95: float
    top1: float
    threshold: float | None = None

    def __str__(self) -> str:
        return f"FPR95 {self.fpr95:.3%}, top-1 {self.top1:.1%}"

    def no_worse_than(self, other: "Scores") -> bool:
        return (self.fpr95, -self.top1) <= (other.fpr95, -other.top1)


def scores_from(descriptors: Tensor, labels: Indices, is_reference: NDArray[np.bool_] | None = None) -> Scores:
    """An identity's views are adjacent, and confusers come last. With references, only their pairs count."""
    if not descriptors.isfinite().all():
        return Scores(1.0, 0.0)
    kept = keep([descriptors], len(descriptors), descriptors.shape[1], descriptors.device)
    pairs = Pairs(Gallery(kept, np.arange(len(labels)), labels, descriptors.device), is_reference)
    counts = tally(pairs, pairs.thresholds([RECALL]))
    found = rates(counts, resamples=0) | retrieval(pairs, counts, resamples=0)
    return Scores(*(found[name].item() for name in ("fpr95", "top1", "threshold")))


@torch.no_grad()
def describe(engine: Engine, patches: Tensor) -> Tensor:
    engine.net.eval()
    return engine(with_channels(patches, engine.net.channels))


class Validation:
    """A fixed sample of a corpus, kept on the device as stored, on which an engine is scored. Ranks share it out."""

    def __init__(
        self, corpus: Corpus, draw: Draw, engine: Engine, chunk: int, ranks: Ranks = ALONE, references: bool = False
    ) -> None:
        self._is_reference = corpus.is_reference(draw.samples, draw.views) if references else None
        self.engine, self.ranks, self.labels = engine, ranks, draw.labels
        own = ranks.share(len(draw.labels))
        samples, views = draw.samples[own], draw.views[own]
        store = MappedStore(corpus.excerpt(samples), engine.device)
        self._parcels = [store.fetch(samples[n : n + chunk], views[n : n + chunk]) for n in range(0, len(views), chunk)]

    def scores(self) -> Scores:
        descriptors = [torch.empty(0, self.engine.net.descriptor_length, device=self.engine.device)]
        for parcel in self._parcels:
            descriptors.append(describe(self.engine, parcel.decode()).float())
        return scores_from(self.ranks.gather(torch.cat(descriptors), len(self.labels)), self.labels, self._is_reference)


def open_validation(corpus: Corpus, engine: Engine, settings: Settings, ranks: Ranks) -> Validation | None:
    if not settings.validate_every:
        return None
    if (eval_set := validation_set(corpus)) is None:
        log.warning("there is no validation split, and too few identities to hold any out: training without validation")
        return None
    if eval_set.held_out:
        reason = "the val split has too few identities" if "val" in corpus.splits else "there is no validation split"
        log.warning(f"{reason}, so training holds out {eval_set.description}")
    if warning := leak(corpus, eval_set):
        log.warning(f"{eval_set.description}: {warning}")
    references = settings.follows_references and eval_set.has_references(corpus)
    if settings.follows_references and not references:
        log.warning(f"{eval_set.description} has too few references, so validation scores all of its pairs")
    draw = eval_set.sample(corpus, settings.validation_patches, references)
    pairs = ", from references to images" if references else ""
    log.info(f"validating every {settings.validate_every} steps on a sample of {len(draw.labels):,} patches{pairs}")
    chunk = min(engine.chunk, settings.batch_size // ranks.size)
    return Validation(corpus, draw, engine.for_inference(), chunk, ranks, references)
