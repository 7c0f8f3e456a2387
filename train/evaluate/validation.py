"""The scores of a fixed sample during training. They are `eval`'s own, without the intervals."""

import math
from dataclasses import dataclass, replace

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
from patchmill.train.evaluate.holdout import EvalSet, leak, split_set, validation_set
from patchmill.train.evaluate.pairs import Pairs
from patchmill.train.evaluate.scores import RECALL, rates, retrieval
from patchmill.train.evaluate.tally import tally
from patchmill.train.job.ranks import ALONE, Ranks
from patchmill.train.network.base import Network
from patchmill.train.network.operations import with_channels
from patchmill.train.settings import Settings


@dataclass(frozen=True)
class Scores:
    fpr95: float
    top1: float
    threshold: float | None = None
    """None where the scores say nothing of unseen identities."""

    def __str__(self) -> str:
        return f"FPR95 {self.fpr95:.3%}, top-1 {self.top1:.1%}"

    def no_worse_than(self, other: "Scores") -> bool:
        return (self.fpr95, -self.top1) <= (other.fpr95, -other.top1)

    def matches_clearly_worse(self, other: "Scores", identities: int) -> bool:
        """Whether its top-1 is lower by over two standard errors, in a sample of so many."""
        share = (self.top1 + other.top1) / 2
        return other.top1 - self.top1 > 2 * math.sqrt(share * (1 - share) / identities)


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
    with engine.convolving():
        return engine(with_channels(patches, engine.net.channels))


class Validation:
    """A fixed sample of a corpus, kept on the device as stored, on which an engine is scored. Ranks share it out."""

    is_trained_on = False

    def __init__(
        self, corpus: Corpus, draw: Draw, engine: Engine, chunk: int, ranks: Ranks = ALONE, references: bool = False
    ) -> None:
        self._is_reference = corpus.is_reference(draw.samples, draw.views) if references else None
        self.engine, self.ranks, self.labels = engine, ranks, draw.labels
        self.identities = len(np.unique(draw.labels[draw.labels >= 0]))
        own = ranks.share(len(draw.labels))
        samples, views = draw.samples[own], draw.views[own]
        store = MappedStore(corpus.excerpt(samples), engine.device)
        self._parcels = [store.fetch(samples[n : n + chunk], views[n : n + chunk]) for n in range(0, len(views), chunk)]

    def scores(self, net: Network | None = None) -> Scores:
        """Of the engine's own network, or of another in its place."""
        engine = self.engine
        if net is not None:
            engine = replace(engine, net=net.to(engine.device, next(engine.net.parameters()).dtype), fast=False)
        descriptors = [torch.empty(0, engine.net.descriptor_length, device=engine.device)]
        descriptors += [describe(engine, parcel.decode()).float() for parcel in self._parcels]
        gathered = self.ranks.gather(torch.cat(descriptors), len(self.labels))
        scores = scores_from(gathered, self.labels, self._is_reference)
        return replace(scores, threshold=None) if self.is_trained_on else scores


def open_validation(corpus: Corpus, engine: Engine, settings: Settings, ranks: Ranks) -> Validation | None:
    if (eval_set := _eval_set(corpus, settings)) is None:
        return None
    references = settings.follows_references and eval_set.has_references(corpus)
    if settings.follows_references and not references:
        log.warning(f"{eval_set.description} has too few references, so validation scores all of its pairs")
    draw = eval_set.sample(corpus, settings.validation_patches, references)
    when = f"every {settings.validate_every} steps" if settings.validate_every else "the first and the last model"
    pairs = ", from references to images" if references else ""
    log.info(f"validating {when} on a sample of {len(draw.labels):,} patches of {eval_set.description}{pairs}")
    chunk = min(engine.chunk, settings.batch_size // ranks.size)
    validation = Validation(corpus, draw, engine.for_inference(), chunk, ranks, references)
    validation.is_trained_on = eval_set.split == "train" and not eval_set.held_out
    return validation


def _eval_set(corpus: Corpus, settings: Settings) -> EvalSet | None:
    if not (settings.validate_every or settings.init):
        return None
    eval_set = validation_set(corpus)
    if eval_set is None or (eval_set.held_out and not settings.validate_every):
        if settings.init:  # even these show whether it does harm
            return replace(split_set(corpus, "train"), description="the train split itself, since nothing is held out")
        log.warning("there is no validation split, and too few identities to hold any out: training without validation")
    elif eval_set.held_out:
        reason = "the val split has too few identities" if "val" in corpus.splits else "there is no validation split"
        log.warning(f"{reason}, so training holds out {eval_set.description}")
    elif flaw := leak(corpus, eval_set):  # a new run is refused for this, but an old one must resume
        log.warning(f"{eval_set.description}: {flaw}")
    return eval_set
