"""What a model was trained on, as far as it records that. A score there says little of what it does elsewhere."""

import re
from contextlib import suppress

from patchmill.features.model import Model
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.corpus.scenes import marks_in, was_learnt


def marks_learnt_by(model: Model) -> list[str]:
    if model.checkpoint is None:
        return re.findall(r"[0-9a-f]{32}", model.metadata.get("photo_marks", ""))
    if marks := model.checkpoint.corpus.get("photos"):
        return str(marks).split()

    from patchmill.train.run.folder import RunFolder  # which needs torch, as a checkpoint does

    # Checkpoints have not always had the marks, but a run knows where its corpus was.
    run = RunFolder(model.name)
    with suppress(PatchmillError, OSError):
        manifest, location = run.started_with(), run.corpus_location()
        if manifest and location and any(source.format == "photos" for source in manifest.sources):
            return marks_in(Corpus(location, manifest=manifest), "train")
    return []


def has_learnt(model: Model, corpus: Corpus, split: str) -> bool:
    fingerprint = (
        model.checkpoint.corpus["fingerprint"] if model.checkpoint else model.metadata.get("corpus_fingerprint")
    )
    return was_learnt(corpus, split, fingerprint, marks_learnt_by(model))
