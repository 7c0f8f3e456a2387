"""FPR95 and top-1, by cosine similarity."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.remote.excerpt import excerpt
from patchmill.pipeline.sampling.sampler import Draw
from patchmill.pipeline.stores.mapped import MappedStore
from patchmill.train.engine import Engine
from patchmill.train.job.ranks import ALONE, Ranks
from patchmill.train.network.descriptor_net import DESCRIPTOR_LENGTH

SIMILARITIES = 2**25
"""How many are held at once."""


@dataclass(frozen=True)
class Scores:
    fpr95: float
    """The share of non-matching pairs that are as similar as the least similar of the best 95% of matching ones."""
    top1: float
    """The share of labelled patches whose nearest other patch, confusers included, has their identity."""
    threshold: float | None = None
    """The similarity that 95% of matching pairs reach."""

    def __str__(self) -> str:
        return f"FPR95 {self.fpr95:.2%}, top-1 {self.top1:.1%}"

    def no_worse_than(self, other: "Scores") -> bool:
        return (self.fpr95, -self.top1) <= (other.fpr95, -other.top1)


def score(descriptors: Tensor, labels: Tensor) -> Scores:
    """Unit descriptors, labelled ones first; each label occurs twice or more. Pairs are of labelled patches only."""
    if not descriptors.isfinite().all():
        return Scores(1.0, 0.0)
    count = int((labels >= 0).sum())

    def strips() -> Iterator[tuple[Tensor, Tensor]]:
        """Some labelled patches' similarities to all, their own put out of reach, and which labels are the same."""
        rows = max(1, SIMILARITIES // len(labels))
        for start in range(0, count, rows):
            some = slice(start, min(start + rows, count))
            similarity = descriptors[some] @ descriptors.T
            similarity.diagonal(start).fill_(-math.inf)
            yield similarity, labels[some, None] == labels

    matching, hits = [], 0
    for similarity, same in strips():
        matching.append(similarity[same])
        # A tie is a miss, or a network that maps everything to one point would score by the rows' order.
        hits += int(
            (similarity.where(same, -math.inf).amax(1) > similarity.masked_fill_(same, -math.inf).amax(1)).sum()
        )
    ranked = torch.cat(matching).sort(descending=True).values[:-count]
    threshold = ranked[math.ceil(0.95 * len(ranked)) - 1]
    false = sum(int(((similarity >= threshold) & ~same)[:, :count].count_nonzero()) for similarity, same in strips())
    return Scores(false / (count * (count - 1) - len(ranked)), hits / count, float(threshold))


@torch.no_grad()
def describe(engine: Engine, patches: Tensor) -> Tensor:
    """A network with a mask takes patches without one as wholly valid; a network without a mask ignores theirs."""
    engine.net.eval()
    if patches.shape[1] < engine.net.channels:
        patches = torch.cat([patches, torch.ones_like(patches)], 1)
    return engine(patches[:, : engine.net.channels])


def notice_masks(engine: Engine, masked: bool) -> None:
    if masked and engine.net.channels == 1:
        log.warning("the model was trained without masks, so these patches' masks are ignored")


def chunk_size(engine: Engine) -> int:
    """How many patches to describe at once: enough to fill a GPU, or few enough to stay in a CPU's cache."""
    return max(1, (2048 if engine.device.type == "cuda" else 32) * 4096 // math.prod(engine.net.size))


class Examination:
    """A fixed sample of a corpus, kept on the device as stored, on which an engine is scored. Ranks share it out."""

    def __init__(self, corpus: Corpus, draw: Draw, engine: Engine, chunk: int, ranks: Ranks = ALONE) -> None:
        self.engine, self.ranks, self.labels = engine, ranks, torch.from_numpy(draw.labels).to(engine.device)
        own = ranks.share(len(draw.labels))
        samples, views = draw.samples[own], draw.views[own]
        store = MappedStore(excerpt(corpus, samples), engine.device)
        self._parcels = [store.fetch(samples[n : n + chunk], views[n : n + chunk]) for n in range(0, len(views), chunk)]

    def scores(self, progress: Progress | None = None) -> Scores:
        descriptors = [self.engine.net.norm.weight.new_empty(0, DESCRIPTOR_LENGTH)]
        for parcel in self._parcels:
            descriptors.append(describe(self.engine, parcel.decode()))
            if progress is not None:
                progress.advance(len(descriptors[-1]))
        return score(self.ranks.gather(torch.cat(descriptors), len(self.labels)), self.labels)
