"""Scoring a model on a corpus: which patches, and all of their scores."""

import numpy as np

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.labels import CONFUSER
from patchmill.ingest.base.progress import log
from patchmill.ingest.corpus.reading import Corpus, Indices
from patchmill.pipeline.sampling.sampler import Draw, join, patches_of
from patchmill.train.evaluate.assessment import Assessment
from patchmill.train.evaluate.benchmarks import benchmark_scores
from patchmill.train.evaluate.describing import Describe
from patchmill.train.evaluate.holdout import EvalSet, split_set, validation_set
from patchmill.train.precision import products
from patchmill.train.run.checkpoint import Checkpoint

MANY_PAIRS = 2**32
"""Comparing more than this takes a CPU minutes."""


def eval_set_for(checkpoint: Checkpoint | None, corpus: Corpus, split: str) -> EvalSet:
    """A split's identities. "val" is whatever the run validated on or, with no checkpoint, whatever a run would."""
    validated_here = checkpoint is None or (
        checkpoint.settings.validate_every and checkpoint.corpus["fingerprint"] == corpus.fingerprint
    )
    if split == "val" and validated_here and "train" in corpus.splits and (eval_set := validation_set(corpus)):
        return eval_set
    if split not in corpus.splits:
        raise PatchmillError(
            f"{corpus.path} has no split {split!r}; choose with --split from {', '.join(corpus.splits)}"
        )
    return split_set(corpus, split)


@products(tf32=False)
def assess(
    describe: Describe,
    corpus: Corpus,
    eval_set: EvalSet,
    patches: int | None,
    benchmarks: bool = True,
    threshold: float | None = None,
) -> Assessment:
    """Everything that `eval` prints. Benchmarks are scored whole, even when the rest is a sample of `patches`."""
    draw = draw_of(corpus, eval_set, patches)
    found = Assessment.of(corpus, draw, describe(draw), threshold)
    found.scores["sampled"] = len(draw.labels) < size_of(corpus, eval_set)
    found.scores.update(
        benchmark_scores(describe, corpus, _identities(corpus, eval_set) if benchmarks else draw.samples[:0])
    )
    return found


def draw_of(corpus: Corpus, eval_set: EvalSet, patches: int | None) -> Draw:
    """All of the set's patches, or a fixed sample if they are more than `patches`. They are in the shards' order."""
    if patches is None or size_of(corpus, eval_set) <= patches:
        draw = every_patch(corpus, _identities(corpus, eval_set), eval_set.blocks)
    else:
        sample = eval_set.sample(corpus, patches, eval_set.has_references(corpus))
        order = np.lexsort((sample.views, sample.samples, sample.labels == CONFUSER))
        draw = Draw(*(column[order] for column in sample))
    if (pairs := np.count_nonzero(draw.labels != CONFUSER) * len(draw.labels)) > MANY_PAIRS:
        log.warning(f"{len(draw.labels):,} patches make {pairs:,} pairs; --patches N scores a sample in less time")
    return draw


def every_patch(corpus: Corpus, identities: Indices, blocks: Indices) -> Draw:
    labelled, confusers = (np.arange(corpus.views[samples].sum()) for samples in (identities, blocks))
    return join(patches_of(corpus, identities, labelled), patches_of(corpus, blocks, confusers))


def size_of(corpus: Corpus, eval_set: EvalSet) -> int:
    return int(corpus.views[_identities(corpus, eval_set)].sum() + corpus.views[eval_set.blocks].sum())


def _identities(corpus: Corpus, eval_set: EvalSet) -> Indices:
    """A split's identities with one view cannot be looked for, but they can be found by mistake."""
    if eval_set.held_out:
        return eval_set.identities
    return np.setdiff1d(corpus.identities(eval_set.split), eval_set.left_out)
