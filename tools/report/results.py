"""Each model, tried on a sample of a corpus."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import count, islice

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

from patchmill.features.opening import open_model
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.base.wording import Report, holdings
from patchmill.ingest.corpus.reading import Corpus
from patchmill.tools.inspect.unwarp import octaves_between
from patchmill.tools.report.entries import Entry
from patchmill.tools.report.mistakes import Mistakes
from patchmill.train.engine import start_device
from patchmill.train.evaluate.assessment import Assessment
from patchmill.train.evaluate.describing import Describe, Scored, check_corpus, describers, open_scored
from patchmill.train.evaluate.evaluation import draw_of, eval_set_for, size_of
from patchmill.train.evaluate.gallery import ONE
from patchmill.train.evaluate.holdout import EvalSet, leak
from patchmill.train.evaluate.tally import tally
from patchmill.train.inference import network_among
from patchmill.train.run.checkpoint import BEST, LAST, PREVIOUS, choose
from patchmill.train.run.folder import RunFolder
from patchmill.train.settings import Placement

EDGES = np.linspace(-1, 1, 81)
"""Of the histograms' bins."""
RECALLS = np.r_[np.linspace(0, 0.8, 41), np.linspace(0.8, 1, 101)]
"""The ROC curve's points."""


class FlagError(PatchmillError):
    """A mistake on the command line, which ends the report."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """How every model of a report is tried."""

    corpus: str | None
    split: str | None
    checkpoint: str
    patches: int
    mistakes: int
    octaves: float | None
    threshold: float | None
    networks: list[str]
    placement: Placement


@dataclass(frozen=True, kw_only=True)
class Results:
    name: str
    colour: int
    step: int | None
    masks: bool | None = None
    """Whether it got the corpus's masks, if it has learnt to use them."""
    sample: str
    sample_key: tuple[str, str, bool]
    """Equal for models that were scored on the very same patches."""
    assessment: Assessment
    histograms: dict[str, NDArray[np.float64]]
    """The share of each kind of pair in each bin."""
    false_rates: NDArray[np.float64]
    recalls: NDArray[np.float64]
    false_matches: list[Markup]
    misses: list[Markup]

    @property
    def scores(self) -> Report:
        return self.assessment.scores


def results_of(entries: Sequence[Entry], options: Options) -> list[Results]:
    """A model that uses masks has two. A run that cannot be tried has none, and the reason among its notes."""
    first_run = next((entry.history.run for entry in entries if entry.history), None)
    device = start_device(options.placement)
    options = replace(options, placement=replace(options.placement, device=str(device)))
    opened = []
    for entry in entries:
        with _noting_failure(entry):
            model = _open(entry, options)
            corpus = _corpus(entry.history.run if entry.history else first_run, options)
            check_corpus(model, corpus)
            eval_set = eval_set_for(model.checkpoint, corpus, options.split or "val")
            if model.checkpoint and (warning := leak(corpus, eval_set)):
                entry.notes.append(f"It is scored on {eval_set.description}: {warning}.")
            step = model.checkpoint.step if model.checkpoint else None
            opened.append((entry, step, corpus, eval_set, describers(model, corpus, eval_set.split, device)))

    results, spare_colours = [], count(len(entries))
    for entry, step, corpus, eval_set, (describe, without_masks) in opened:
        with _noting_failure(entry):
            found = _results(entry, step, describe, corpus, eval_set, options)
            if without_masks is None:
                results.append(found)
                continue
            twin = replace(entry, name=f"{entry.name} without masks", colour=next(spare_colours))
            exported = _results(twin, step, without_masks, corpus, eval_set, replace(options, mistakes=0))
            results += [replace(found, masks=True), replace(exported, masks=False)]
    return results


@contextmanager
def _noting_failure(entry: Entry) -> Iterator[None]:
    """A run still has its curves to show, so only its failure is a note."""
    try:
        yield
    except FlagError:
        raise
    except (PatchmillError, OSError) as error:
        if entry.history is None:
            raise PatchmillError(f"{entry.name} cannot be scored: {error}") from error
        entry.notes.append(f"It has no scores or pictures: {error}.")
        log.warning(f"{entry.name} has no scores or pictures: {error}")


def _open(entry: Entry, options: Options) -> Scored:
    flags = {"network": options.networks, **asdict(options.placement)}
    if entry.history is None:
        return open_scored(entry.path, **flags)
    if not any((entry.path / name).exists() for name in (BEST, LAST, PREVIOUS)):
        raise PatchmillError("it has written no checkpoint yet")
    checkpoint = choose(entry.path, options.checkpoint)
    if checkpoint.settings.network and not network_among(options.networks, checkpoint):
        checkpoint.network()  # which refuses, and says what to give
    try:
        return replace(open_model(checkpoint, **flags), name=entry.name)
    except PatchmillError as error:  # the checkpoint is whole, so the fault lies in --network or --kernels
        raise FlagError(str(error)) from error


def _corpus(run: RunFolder | None, options: Options) -> Corpus:
    if (location := options.corpus or (run.corpus_location() if run else None)) is None:
        raise PatchmillError("no run's folder says which corpus to score it on; give --corpus")
    try:
        corpus = Corpus(location)
    except (PatchmillError, OSError) as error:
        raise PatchmillError(f"the corpus cannot be opened ({error}); if that has moved, give --corpus") from error
    if options.split not in (None, "val", *corpus.splits):
        raise FlagError(
            f"{corpus.path} has no split {options.split!r}; choose with --split from {', '.join(corpus.splits)}"
        )
    # Held-out identities are those of the corpus as the run knew it.
    return corpus if run is None or (options.split or "val") in corpus.splits else run.open_corpus(location)


def _results(
    entry: Entry, step: int | None, describe: Describe, corpus: Corpus, eval_set: EvalSet, options: Options
) -> Results:
    draw = draw_of(corpus, eval_set, options.patches)
    gallery = describe(draw)
    assessment = Assessment.of(corpus, draw, gallery, options.threshold)

    inner_edges = np.ceil(EDGES[1:-1] * ONE).astype(np.int64)
    with Progress("drawing curves", gallery.labelled * len(gallery), "pairs") as progress:
        counts = tally(gallery, np.r_[inner_edges, gallery.thresholds(RECALLS)], progress)
    kinds = {"matching": counts.matching, "non-matching": counts.non_matching, "with a confuser": counts.confusing}
    reaching = {kind: pools.sum(0) / pools[:, 0].sum() for kind, pools in kinds.items() if pools.any()}
    at_edges = np.searchsorted(counts.levels, inner_edges)
    octaves = options.octaves or octaves_between(corpus.radii)
    mistakes = Mistakes(corpus, draw, gallery, counts, assessment.scores["threshold"], octaves)
    extent = "a sample" if len(gallery) < size_of(corpus, eval_set) else "all"
    return Results(
        name=entry.name,
        colour=entry.colour,
        step=step,
        sample=f"{holdings(assessment.scores)} from {corpus.path}: {extent} of {eval_set.description}",
        sample_key=(corpus.fingerprint, eval_set.split, eval_set.held_out),
        assessment=assessment,
        histograms={kind: -np.diff(np.r_[1, shares[at_edges], 0]) for kind, shares in reaching.items()},
        false_rates=reaching["non-matching"],
        recalls=reaching["matching"],
        false_matches=list(islice(mistakes.false_matches(), options.mistakes)),
        misses=list(islice(mistakes.misses(), options.mistakes)),
    )
