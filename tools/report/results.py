"""A run's model, tried on a sample of a corpus."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.corpus.reading import Corpus
from patchmill.tools.report.history import History
from patchmill.tools.report.mistakes import Mistakes
from patchmill.tools.wording import Report, holdings
from patchmill.train.evaluate.assessment import Assessment
from patchmill.train.evaluate.describer import Describer
from patchmill.train.evaluate.evaluation import draw_of, engine_of, eval_set_for, forewarn, size_of
from patchmill.train.evaluate.gallery import ONE
from patchmill.train.evaluate.holdout import EvalSet, leak
from patchmill.train.evaluate.tally import tally
from patchmill.train.run.checkpoint import BEST, LAST, PREVIOUS, Checkpoint, choose
from patchmill.train.settings import Placement
from patchmill.train.user_code import same_name

EDGES = np.linspace(-1, 1, 81)
"""Of the histograms' bins."""
RECALLS = np.r_[np.linspace(0, 0.8, 41), np.linspace(0.8, 1, 101)]
"""The ROC curve's points."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """How every run of a report is tried."""

    corpus: str | None
    split: str | None
    checkpoint: str
    patches: int
    mistakes: int
    octaves: float
    networks: Sequence[str] = ()
    placement: Placement


@dataclass(frozen=True, kw_only=True)
class Results:
    step: int
    sample: str
    scores: Report
    histograms: dict[str, NDArray[np.float64]]
    """The share of each kind of pair in each bin."""
    false_rates: NDArray[np.float64]
    recalls: NDArray[np.float64]
    false_matches: list[Markup]
    misses: list[Markup]


def results_of(history: History, options: Options) -> Results | None:
    """None where the run cannot be tried, with the reason among its notes. A mistake in a flag is still an error."""
    splits = None
    with _noting_failure(history):
        if not any((history.run.path / name).exists() for name in (BEST, LAST, PREVIOUS)):
            raise PatchmillError("it has written no checkpoint yet")
        checkpoint, corpus = choose(history.run.path, options.checkpoint), _corpus(history, options)
        splits = corpus.splits
    if splits is None:
        return None
    if options.split not in (None, "val", *splits):
        raise PatchmillError(
            f"{corpus.path} has no split {options.split!r}; choose with --split from {', '.join(splits)}"
        )
    network = _network_for(checkpoint, options.networks)
    if checkpoint.settings.network and network is None:
        with _noting_failure(history):
            checkpoint.network()
        return None
    describer = Describer.network(engine_of(checkpoint, options.placement, network), corpus)
    with _noting_failure(history):
        eval_set = eval_set_for(checkpoint, corpus, options.split or "val")
        if warning := leak(corpus, eval_set):
            history.notes.append(f"It is scored on {eval_set.description}: {warning}.")
        return _results(checkpoint, describer, eval_set, options)
    return None


def _network_for(checkpoint: Checkpoint, given: Sequence[str]) -> str | None:
    """Of several, the one that is named as in the run's training."""
    if (recorded := checkpoint.settings.network) is None:
        return None
    return next((code for code in given if len(given) == 1 or same_name(code, recorded)), None)


@contextmanager
def _noting_failure(history: History) -> Iterator[None]:
    try:
        yield
    except (PatchmillError, OSError) as error:
        history.notes.append(f"It has no scores or pictures: {error}.")
        log.warning(f"{history.name} has no scores or pictures: {error}")


def _corpus(history: History, options: Options) -> Corpus:
    if (location := options.corpus or history.run.corpus_location()) is None:
        raise PatchmillError("it does not record where its corpus is; give --corpus")
    try:
        corpus = Corpus(location)
    except (PatchmillError, OSError) as error:
        raise PatchmillError(f"its corpus cannot be opened ({error}); if that has moved, give --corpus") from error
    # Held-out identities are those of the corpus as the run knew it.
    return corpus if (options.split or "val") in corpus.splits else history.run.open_corpus(location)


def _results(checkpoint: Checkpoint, describer: Describer, eval_set: EvalSet, options: Options) -> Results:
    corpus = describer.corpus
    draw = draw_of(corpus, eval_set, options.patches)
    forewarn(describer, draw)
    gallery = describer.gallery(draw)
    scores = Assessment.of(corpus, draw, gallery).scores

    inner_edges = np.ceil(EDGES[1:-1] * ONE).astype(np.int64)
    with Progress("drawing curves", gallery.labelled * len(gallery), "pairs") as progress:
        counts = tally(gallery, np.r_[inner_edges, gallery.thresholds(RECALLS)], progress)
    kinds = {"matching": counts.matching, "non-matching": counts.non_matching, "with a confuser": counts.confusing}
    reaching = {kind: pools.sum(0) / pools[:, 0].sum() for kind, pools in kinds.items() if pools.any()}
    at_edges = np.searchsorted(counts.levels, inner_edges)
    mistakes = Mistakes(corpus, draw, gallery, counts, scores["threshold"], options.octaves)
    extent = "a sample" if len(gallery) < size_of(corpus, eval_set) else "all"
    return Results(
        step=checkpoint.step,
        sample=f"{holdings(scores)} from {corpus.path}: {extent} of {eval_set.description}",
        scores=scores,
        histograms={kind: -np.diff(np.r_[1, shares[at_edges], 0]) for kind, shares in reaching.items()},
        false_rates=reaching["non-matching"],
        recalls=reaching["matching"],
        false_matches=list(islice(mistakes.false_matches(), options.mistakes)),
        misses=list(islice(mistakes.misses(), options.mistakes)),
    )
