"""Each model, tried on a sample of a corpus."""

import json
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from patchmill.features.model import Model
from patchmill.features.opening import open_model
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.handing_on import bare_name, without_folders
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.base.wording import Report, holdings
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.patch_kind import OtherPatchesError
from patchmill.tools.inspect.unwarp import octaves_between
from patchmill.tools.report.entries import Entry
from patchmill.tools.report.mistakes import Mistakes
from patchmill.tools.scoring_device import scoring_device
from patchmill.train.evaluate.assessment import Assessment
from patchmill.train.evaluate.describing import Scored, check_corpus, describers, open_scored
from patchmill.train.evaluate.evaluation import draw_of, eval_set_for, size_of
from patchmill.train.evaluate.gallery import ONE, Gallery
from patchmill.train.evaluate.holdout import leak
from patchmill.train.evaluate.pairs import Pairs
from patchmill.train.evaluate.tally import Tally, tally
from patchmill.train.inference import network_among
from patchmill.train.run.checkpoint import choose
from patchmill.train.run.folder import RunFolder
from patchmill.train.settings import Placement

EDGES = np.linspace(-1, 1, 81)
"""Of the histograms' bins."""
INNER_EDGES = np.ceil(EDGES[1:-1] * ONE).astype(np.int64)
RECALLS = np.r_[np.linspace(0, 0.8, 41), np.linspace(0.8, 1, 101)]
"""The ROC curve's points."""


class FlagError(PatchmillError):
    """A mistake on the command line, which ends the report."""


@dataclass(frozen=True, kw_only=True)
class Results:
    name: str
    style: str
    step: int | None
    sample: str
    sample_key: tuple[str, str, bool]
    """Equal for models that were scored on the very same patches."""
    assessment: Assessment
    by_references: bool
    """Whether its threshold and its histograms are of the pairs with one reference end, as under that loss."""
    histograms: dict[str, NDArray[np.float64]]
    """The share of each kind of pair in each bin."""
    false_rates: NDArray[np.float64]
    recalls: NDArray[np.float64]
    false_matches: list[list[Report]]
    misses: list[list[Report]]

    @property
    def scores(self) -> Report:
        return self.assessment.scores

    @property
    def operating(self) -> Report:
        return _operating(self.assessment, self.by_references)


def results_of(entries: Sequence[Entry], arguments: Namespace) -> Iterator[Results]:
    """A run that cannot be scored still has its curves to show, so its failure is only a note."""
    first_run = next((entry.run for entry in entries if entry.run), None)
    placement = Placement.among(vars(arguments))
    device, models_device = scoring_device(placement, [entry.path for entry in entries])
    flags = asdict(placement) | {"device": models_device, "network": arguments.network}
    for entry in entries:
        run = entry.run or first_run
        location = arguments.corpus or (run.corpus_location() if run else None)
        try:
            model = _open(entry, arguments.checkpoint, flags)
            yield from _results(entry, model, _corpus(location, run, arguments), device, arguments)
        except (PatchmillError, OSError) as error:
            if entry.run is None or isinstance(error, FlagError | OtherPatchesError):
                raise PatchmillError(f"{entry.name} cannot be scored: {error}") from error
            networks = (code.rpartition(":")[0] for code in (*arguments.network, entry.settings["network"] or ""))
            cause = without_folders(str(error), *filter(None, [entry.path, location, *networks]))
            entry.notes.append(f"It has no scores or pictures: {cause}.")
            log.warning(f"{entry.name} has no scores or pictures: {error}")


def _open(entry: Entry, which: str, flags: dict[str, Any]) -> Scored:
    if entry.run is None:
        return open_scored(entry.path, **flags)
    checkpoint = choose(entry.path, which)
    if checkpoint.settings.network and not network_among(flags["network"], checkpoint):
        checkpoint.network()  # which refuses, and says what to give
    try:
        return replace(open_model(checkpoint, **flags), name=entry.name)
    except PatchmillError as error:  # the checkpoint is whole, so the fault lies in --network or --kernels
        raise FlagError(str(error)) from error


def _corpus(location: str | None, run: RunFolder | None, arguments: Namespace) -> Corpus:
    if location is None:
        raise PatchmillError("no run's folder says which corpus to score it on; give --corpus")
    try:
        corpus, split = Corpus(location), arguments.split or "val"
    except (PatchmillError, OSError) as error:
        raise PatchmillError(f"the corpus cannot be opened ({error}); if that has moved, give --corpus") from error
    if split not in ("val", *corpus.splits):
        raise FlagError(f"{corpus.path} has no split {split!r}; choose with --split from {', '.join(corpus.splits)}")
    # Held-out identities are those of the corpus as the run knew it.
    return corpus if run is None or split in corpus.splits else run.open_corpus(location)


def _results(
    entry: Entry, model: Scored, corpus: Corpus, device: torch.device, arguments: Namespace
) -> Iterator[Results]:
    """A model that uses masks is also scored without them."""
    check_corpus(model, corpus)
    eval_set = eval_set_for(model.checkpoint, corpus, arguments.split or "val")
    if model.checkpoint and (warning := leak(corpus, eval_set)):
        entry.notes.append(f"It is scored on {eval_set.description}: {warning}.")
    draw, octaves = draw_of(corpus, eval_set, arguments.patches), arguments.octaves or octaves_between(corpus.radii)
    extent = "a sample" if len(draw.labels) < size_of(corpus, eval_set) else "all"
    describe, without_masks = describers(model, corpus, eval_set.split, device)

    def results(gallery: Gallery, name: str, style: str) -> Results:
        assessment = Assessment.of(corpus, draw, gallery, arguments.threshold)
        by_references = "reference" in assessment.scores and _follows_references(model)
        counts = marked = _tally(Pairs(gallery))
        if by_references:
            marked = _tally(Pairs(gallery, corpus.is_reference(draw.samples, draw.views)))
        reaching, at_edges = _reaching(counts), np.searchsorted(marked.levels, INNER_EDGES)
        histograms = {kind: -np.diff(np.r_[1, shares[at_edges], 0]) for kind, shares in _reaching(marked).items()}
        mistakes = Mistakes(corpus, draw, gallery, counts, _operating(assessment, by_references)["threshold"], octaves)
        return Results(
            name=name,
            style=style,
            step=model.checkpoint.step if model.checkpoint else None,
            sample=f"{holdings(assessment.scores)} from {bare_name(corpus.path)}: {extent} of {eval_set.description}",
            sample_key=(corpus.fingerprint, eval_set.split, eval_set.held_out),
            assessment=assessment,
            by_references=by_references,
            histograms=histograms,
            false_rates=reaching["non-matching"],
            recalls=reaching["matching"],
            false_matches=list(islice(mistakes.false_matches(), arguments.mistakes)),
            misses=list(islice(mistakes.misses(), arguments.mistakes)),
        )

    yield results(describe(draw), entry.name, entry.style)
    if without_masks:
        yield results(without_masks(draw), f"{entry.name} without masks, as it is exported", f"{entry.style} dotted")


def _follows_references(model: Scored) -> bool:
    if model.checkpoint:
        return bool(model.checkpoint.settings.follows_references)
    if isinstance(model, Model):
        with suppress(KeyError, ValueError, TypeError):  # another program's file has no settings
            return bool(json.loads(model.metadata["settings"])["loss"] == "reference")
    return False


def _operating(assessment: Assessment, by_references: bool) -> Report:
    """The scores whose threshold is the one to match at."""
    return assessment.scores["reference"] if by_references else assessment.scores


def _tally(pairs: Pairs) -> Tally:
    with Progress("drawing curves", len(pairs), "pairs") as progress:
        return tally(pairs, np.r_[INNER_EDGES, pairs.thresholds(RECALLS)], progress)


def _reaching(counts: Tally) -> dict[str, NDArray[np.float64]]:
    """The share of each kind of pair that reaches each level."""
    kinds = {"matching": counts.matching, "non-matching": counts.non_matching, "with a confuser": counts.confusing}
    return {kind: pools.sum(0) / pools[:, 0].sum() for kind, pools in kinds.items() if pools.any()}
