"""Scoring a trained model on a corpus."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm import tqdm

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.labels import CONFUSER
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.corpus.reading import Corpus, Indices
from patchmill.pipeline.sampling.sampler import Draw, join, patches_of
from patchmill.train.engine import Engine, choose_engine, start_device
from patchmill.train.evaluate.assessment import Assessment
from patchmill.train.evaluate.benchmarks import Benchmarks
from patchmill.train.evaluate.describing import Describer
from patchmill.train.evaluate.gallery import Gallery
from patchmill.train.evaluate.holdout import EvalSet, split_set, validation_set
from patchmill.train.evaluate.scores import RECALL
from patchmill.train.evaluate.tally import tally
from patchmill.train.evaluate.validation import Scores, Validation
from patchmill.train.job.watchdog import Watchdog
from patchmill.train.run.checkpoint import Checkpoint
from patchmill.train.settings import Placement

LONG_SECONDS = 60.0
FEW_PATCHES = 4096
"""No forecast is made for so few: it would take about as long as the work."""


def engine_of(checkpoint: Checkpoint, placement: Placement, network: str | None = None) -> Engine:
    """For inference. `network` is the user's own, if the run trained one."""
    with Watchdog(placement.stall_seconds):
        engine = choose_engine(checkpoint.network(network), start_device(placement), placement, training=False)
    log.info(f"running {engine.description}")
    return engine


def eval_set_for(checkpoint: Checkpoint | None, corpus: Corpus, split: str) -> EvalSet:
    """A split; for "val", whatever the run validated on, or with no checkpoint whatever a run would."""
    own = True
    if checkpoint is not None:
        if corpus.shape != tuple(checkpoint.corpus["shape"]):
            sides = "x".join(map(str, checkpoint.corpus["shape"]))
            raise PatchmillError(f"the model takes {sides} patches, unlike {corpus.path}'s; ingest with --size {sides}")
        own = bool(checkpoint.settings.validate_every) and corpus.fingerprint == checkpoint.corpus["fingerprint"]
    if split == "val" and own and "train" in corpus.splits and (eval_set := validation_set(corpus)) is not None:
        return eval_set
    if split not in corpus.splits:
        raise PatchmillError(
            f"{corpus.path} has no split {split!r}; choose with --split from {', '.join(corpus.splits)}"
        )
    return split_set(corpus, split)


def evaluate(engine: Engine, corpus: Corpus, eval_set: EvalSet, patches: int) -> Scores:
    """The trainer's quick scores on a fixed sample of at most `patches`."""
    draw = eval_set.sample(corpus, patches)
    with Progress("describing", len(draw.labels)) as progress:
        return Validation(corpus, draw, engine, engine.chunk).scores(progress)


def draw_of(corpus: Corpus, eval_set: EvalSet, patches: int | None) -> Draw:
    """All the set's patches, or a fixed sample if they are more than `patches`; in the shards' order."""
    if patches is None or size_of(corpus, eval_set) <= patches:
        return every_patch(corpus, _identities(corpus, eval_set), eval_set.blocks)
    draw = eval_set.sample(corpus, patches, eval_set.has_references(corpus))
    return _rows(draw, np.lexsort((draw.views, draw.samples, draw.labels == CONFUSER)))


def every_patch(corpus: Corpus, identities: Indices, blocks: Indices) -> Draw:
    labelled, confusers = (np.arange(corpus.views[samples].sum()) for samples in (identities, blocks))
    return join(patches_of(corpus, identities, labelled), patches_of(corpus, blocks, confusers))


def assess(
    describer: Describer,
    eval_set: EvalSet,
    patches: int | None,
    benchmarks: bool = True,
    threshold: float | None = None,
) -> Assessment:
    """Everything that `eval` prints. Benchmarks are scored whole even when the rest is a sample."""
    corpus = describer.corpus
    draw = draw_of(corpus, eval_set, patches)
    sampled = len(draw.labels) < size_of(corpus, eval_set)
    tasks = Benchmarks.within(corpus, _identities(corpus, eval_set)) if benchmarks else Benchmarks({}, [])
    extra = tasks.patches if sampled else np.empty(0, np.int64)
    forewarn(describer, draw, len(extra))

    gallery = describer.gallery(draw)
    found = Assessment.of(corpus, draw, gallery, threshold)
    if len(extra):
        draw = join(corpus.locate(extra), (extra[:0], extra[:0]))
        gallery = describer.gallery(draw)
    tasks_scores = tasks.scores(gallery, (corpus.first_patch[draw.samples] + draw.views)[: gallery.labelled])
    return replace(found, scores=found.scores | {"sampled": sampled} | tasks_scores)


def forewarn(describer: Describer, draw: Draw, benchmark_patches: int = 0) -> None:
    """Time a little of each kind of work, and say so if all of it will take long."""
    patches, pairs = len(draw.labels) + benchmark_patches, np.count_nonzero(draw.labels >= 0) * len(draw.labels)
    if patches <= FEW_PATCHES:
        return
    few = _rows(draw, slice(describer.chunk))
    side = 4096 if describer.device.type == "cuda" else 1024
    descriptors = describer.gallery(few).descriptors
    rows = np.arange(side) % len(descriptors)
    wrong, matching = (Gallery(descriptors, rows, np.arange(side) // views, describer.device) for views in (2, side))
    seconds = patches / len(few.labels) * _seconds(lambda: describer.gallery(few))
    # A matching pair costs more: the threshold takes two passes over it, and its rank is wanted.
    own = int((np.bincount(draw.labels[draw.labels >= 0]) ** 2).sum())
    seconds += (pairs - own) / side**2 * _seconds(lambda: tally(wrong, np.arange(1)))
    seconds += own / side**2 * _seconds(lambda: tally(matching, matching.thresholds([RECALL])))
    if seconds >= LONG_SECONDS:
        skip = f", and --no-benchmarks leaves out {benchmark_patches:,} of these patches" * (benchmark_patches > 0)
        log.warning(
            f"{patches:,} patches and {pairs:,} pairs will take roughly {tqdm.format_interval(seconds)} on "
            f"{describer.device}; --patches N scores a sample of N{skip}"
        )


def _seconds(work: Callable[[], object]) -> float:
    work()  # the first time pays for warming up
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _identities(corpus: Corpus, eval_set: EvalSet) -> Indices:
    """A split's identities with one view cannot be looked for, but they can be found by mistake."""
    if eval_set.held_out:
        return eval_set.identities
    return corpus.identities(eval_set.split)


def size_of(corpus: Corpus, eval_set: EvalSet) -> int:
    return int(corpus.views[_identities(corpus, eval_set)].sum() + corpus.views[eval_set.blocks].sum())


def _rows(draw: Draw, which: Any) -> Draw:
    return Draw(*(column[which] for column in draw))
