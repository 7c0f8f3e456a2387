"""Scoring a trained model on a corpus."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from tqdm import tqdm

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.corpus.reading import Corpus, Indices, groups
from patchmill.ingest.sources.source import CONFUSER
from patchmill.pipeline.sampling.sampler import Draw, join, patches_of
from patchmill.train.engine import Engine, choose_engine, start_device
from patchmill.train.evaluate.benchmarks import Benchmarks
from patchmill.train.evaluate.describer import Describer
from patchmill.train.evaluate.gallery import ONE, Gallery
from patchmill.train.evaluate.holdout import Judges, judges_of_split, validation_judges
from patchmill.train.evaluate.scores import RECALL, Verdict, judge
from patchmill.train.evaluate.tally import tally
from patchmill.train.evaluate.validation import Examination, Scores, chunk_size, notice_masks
from patchmill.train.job.watchdog import Watchdog
from patchmill.train.run.checkpoint import Checkpoint
from patchmill.train.settings import Placement

SCORES = ("fpr95", "top1", "map", "threshold", "confusers_accepted", "confuser_fpr95")
BOARD_SCORES = SCORES[:4]

LONG_SECONDS = 60.0
FEW_PATCHES = 4096
"""No forecast is made for so few: it would take about as long as the work."""


def engine_of(checkpoint: Checkpoint, placement: Placement, watchdog: Watchdog) -> Engine:
    return choose_engine(checkpoint.network(), start_device(placement), placement, watchdog)


def judges_for(checkpoint: Checkpoint | None, corpus: Corpus, split: str) -> Judges:
    """A split; for "val", whatever the run validated on, or with no checkpoint whatever a run would."""
    own = True
    if checkpoint is not None:
        if corpus.shape != tuple(checkpoint.corpus["shape"]):
            sides = "x".join(map(str, checkpoint.corpus["shape"]))
            raise PatchmillError(f"the model takes {sides} patches, unlike {corpus.path}'s; ingest with --size {sides}")
        own = bool(checkpoint.settings.validate_every) and corpus.fingerprint == checkpoint.corpus["fingerprint"]
    if split == "val" and own and "train" in corpus.splits and (judges := validation_judges(corpus)) is not None:
        return judges
    if split not in corpus.splits:
        raise PatchmillError(
            f"{corpus.path} has no split {split!r}; choose with --split from {', '.join(corpus.splits)}"
        )
    return judges_of_split(corpus, split)


def evaluate(engine: Engine, corpus: Corpus, judges: Judges, patches: int) -> tuple[Scores, dict[str, int]]:
    """The trainer's quick scores on a fixed sample of at most `patches`, and that sample's counts."""
    notice_masks(engine, corpus.channels == 2)
    draw = judges.sample(corpus, patches)
    with Progress("describing", len(draw.labels)) as progress:
        scores = Examination(corpus, draw, engine, chunk_size(engine)).scores(progress)
    return scores, _counts(draw.labels)


def threshold_of(engine: Engine, corpus: Corpus, judges: Judges, patches: int | None = None) -> float:
    """The threshold of 95% recall that `eval` gives. Only matching pairs are compared, so it is quick."""
    draw = draw_of(corpus, judges, patches)
    gallery = Describer.network(engine, corpus).gallery(_rows(draw, draw.labels != CONFUSER))
    return min(1.0, int(gallery.thresholds([RECALL])[0]) / ONE)


def draw_of(corpus: Corpus, judges: Judges, patches: int | None) -> Draw:
    """All the judges' patches, or a fixed sample if they are more than `patches`; in the shards' order."""
    identities = _identities(corpus, judges)
    if patches is None or size_of(corpus, judges) <= patches:
        labelled, confusers = (np.arange(corpus.views[samples].sum()) for samples in (identities, judges.blocks))
        return join(patches_of(corpus, identities, labelled), patches_of(corpus, judges.blocks, confusers))
    draw = judges.sample(corpus, patches)
    return _rows(draw, np.lexsort((draw.views, draw.samples, draw.labels == CONFUSER)))


def assess(describer: Describer, judges: Judges, patches: int | None, benchmarks: bool = True) -> dict[str, Any]:
    """Everything that `eval` prints. Benchmarks are scored whole even when the rest is a sample."""
    corpus = describer.corpus
    draw = draw_of(corpus, judges, patches)
    sampled = len(draw.labels) < size_of(corpus, judges)
    tasks = Benchmarks.within(corpus, _identities(corpus, judges)) if benchmarks else Benchmarks({}, [])
    extra = tasks.patches if sampled else np.empty(0, np.int64)
    forewarn(describer, draw, len(extra))

    gallery = describer.gallery(draw)
    result = scores_of(corpus, gallery) | {"sampled": sampled}
    if len(extra):
        draw = join(corpus.locate(extra), (extra[:0], extra[:0]))
        gallery = describer.gallery(draw)
    return result | tasks.scores(gallery, (corpus.first_patch[draw.samples] + draw.views)[: gallery.labelled])


def scores_of(corpus: Corpus, gallery: Gallery) -> dict[str, Any]:
    boards = _boards(corpus, gallery)
    whole, by_board = judge(gallery, boards)
    each = {name: _flat(by_board[name], BOARD_SCORES) | _counts(gallery.labels[rows]) for name, rows in boards.items()}
    return _flat(whole, SCORES) | _counts(gallery.labels) | {"boards": each}


def forewarn(describer: Describer, draw: Draw, benchmark_patches: int = 0) -> None:
    """Time a little of each kind of work, and say so if all of it will take long."""
    patches, pairs = len(draw.labels) + benchmark_patches, np.count_nonzero(draw.labels >= 0) * len(draw.labels)
    if patches <= FEW_PATCHES:
        return
    few = _rows(draw, slice(describer.chunk))
    side = 4096 if describer.device.type == "cuda" else 1024
    descriptors = describer.gallery(few).descriptors
    trial = Gallery(descriptors, np.arange(side) % len(descriptors), np.arange(side) // 2, describer.device)
    seconds = patches / len(few.labels) * _seconds(lambda: describer.gallery(few))
    seconds += pairs / side**2 * _seconds(lambda: tally(trial, np.arange(1)))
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


def _identities(corpus: Corpus, judges: Judges) -> Indices:
    """A split's identities with one view cannot be looked for, but they can be found by mistake."""
    if judges.held_out:
        return judges.identities
    return corpus.identities(corpus.index["split"][int(judges.identities[0])].as_py())


def size_of(corpus: Corpus, judges: Judges) -> int:
    return int(corpus.views[_identities(corpus, judges)].sum() + corpus.views[judges.blocks].sum())


def _rows(draw: Draw, which: Any) -> Draw:
    return Draw(*(column[which] for column in draw))


def _boards(corpus: Corpus, gallery: Gallery) -> dict[str, Indices]:
    names = corpus.index["board"].take(gallery.labels[gallery.starts]).combine_chunks().dictionary_encode()
    members = groups(names.indices.fill_null(-1).to_numpy()[gallery.identity])
    return dict(sorted((names.dictionary[code].as_py(), patches) for code, patches in members if code >= 0))


def _counts(labels: Indices) -> dict[str, int]:
    known = labels[labels != CONFUSER]
    return {"patches": len(known), "identities": len(np.unique(known)), "confusers": len(labels) - len(known)}


def _flat(verdict: Verdict, names: tuple[str, ...]) -> dict[str, Any]:
    values = {name: verdict[name].value if name in verdict else None for name in names}
    return values | {"intervals": {name: [verdict[name].low, verdict[name].high] for name in names if name in verdict}}
