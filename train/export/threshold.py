"""The similarity at which an exported model's descriptors are to be matched."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from patchmill.features.opening import open_model
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.model_names import PRETRAINED, name_of_model
from patchmill.ingest.base.progress import log
from patchmill.ingest.corpus.reading import Corpus
from patchmill.pipeline.sampling.sampler import References
from patchmill.train.evaluate.describing import by_model
from patchmill.train.evaluate.evaluation import eval_set_for, every_patch
from patchmill.train.evaluate.pairs import Pairs
from patchmill.train.evaluate.scores import interval, levels_of, rates
from patchmill.train.evaluate.tally import tally
from patchmill.train.run.checkpoint import Checkpoint
from patchmill.train.run.folder import RunFolder

PATCHES = 2**16
"""Of a larger validation set, whole identities are sampled, so that each keeps its share of the pairs."""


class Threshold(NamedTuple):
    """The similarity that 95% of matching pairs reach, where that was found, and its 95% interval."""

    value: float | None
    source: str
    interval: list[float] | None = None


def find_threshold(run: Path, checkpoint: Checkpoint, channels: int, options: dict[str, Any]) -> Threshold:
    """From the run's validation set, as a file with so many `channels` will see it. `options` are `open_model`'s."""
    if name_of_model(run) == PRETRAINED:  # its corpus is not here, but its own export measured this
        facts = open_model(run, device="cpu").metadata
        return Threshold(float(facts["threshold"]), facts["threshold_source"], json.loads(facts["threshold_interval"]))
    try:
        corpus = _corpus_of(run, checkpoint)
        eval_set = eval_set_for(checkpoint, corpus, "val")
    except (PatchmillError, OSError) as error:
        validated = (checkpoint.scores or {}).get("threshold")
        remedy = "get one from `patchmill eval`, and give --threshold"
        if validated is None or channels != checkpoint.channels:  # the validation did not see what the file will
            log.warning(f"no threshold can be computed ({error}), so the file records none; {remedy}")
            return Threshold(None, "unknown: `patchmill eval` gives it")
        log.warning(f"the threshold is the validation's, from a small sample ({error}); for a closer one, {remedy}")
        return Threshold(validated, f"95% recall in the small sample of the validation of step {checkpoint.step}")
    references = checkpoint.settings.follows_references and eval_set.has_references(corpus)
    identities = References(corpus).paired(eval_set.shuffled()) if references else eval_set.shuffled()
    fitting = max(2, int(np.searchsorted(np.cumsum(corpus.views[identities]), PATCHES, "right")))
    draw = every_patch(corpus, np.sort(identities[:fitting]), identities[:0])

    model = replace(open_model(checkpoint, **options), takes_masks=channels == 2)
    gallery = by_model(model, corpus, torch.device(model.device or "cpu"))(draw)
    pairs = Pairs(gallery, corpus.is_reference(draw.samples, draw.views) if references else None)
    found = rates(tally(pairs, levels_of(pairs), wrong_pairs=False))["threshold"]
    kind = "reference-to-image" if references else "matching"
    extent = "all" if fitting >= len(identities) else "a sample"
    source = f"95% recall of {pairs.matching_pairs:,} {kind} pairs, in {extent} of {eval_set.description}"
    if channels < corpus.channels:
        source += ", without masks"
    return Threshold(float(found[0]), source, interval(found))


def _corpus_of(run: Path, checkpoint: Checkpoint) -> Corpus:
    folder = RunFolder(run.parent if run.is_file() else run)
    location = folder.corpus_location()
    corpus = folder.open_corpus(location) if location else None
    if corpus is None or corpus.fingerprint != checkpoint.corpus["fingerprint"]:
        raise PatchmillError("the run's corpus is unknown, or has been replaced")
    if "val" not in corpus.splits and not checkpoint.settings.validate_every:
        raise PatchmillError("the run trained on every identity of its corpus")
    return corpus
