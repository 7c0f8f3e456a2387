"""The similarity at which a checkpoint's descriptors are to be matched."""

from pathlib import Path
from typing import NamedTuple

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.train.evaluate.evaluation import engine_of, eval_set_for, threshold_of
from patchmill.train.run.checkpoint import Checkpoint
from patchmill.train.run.folder import RunFolder
from patchmill.train.settings import Placement

PATCHES = 16384


class Threshold(NamedTuple):
    """The similarity that 95% of matching pairs reach, and where that was found."""

    value: float | None
    source: str


def find_threshold(run: Path, checkpoint: Checkpoint, placement: Placement, network: str | None) -> Threshold:
    """The validation's at the checkpoint's own step; failing that, one computed now, if the run's corpus is there."""
    if (validated := (checkpoint.scores or {}).get("threshold")) is not None:
        return Threshold(validated, f"95% recall in the validation of step {checkpoint.step}")
    try:
        folder = RunFolder(run.parent if run.is_file() else run)
        if (location := folder.corpus_location()) is None:
            raise PatchmillError("the run does not say where its corpus is")
        corpus = folder.open_corpus(location)
        if corpus.fingerprint != checkpoint.corpus["fingerprint"]:
            raise PatchmillError("the corpus has been replaced since the run")
        if "val" not in corpus.splits and not checkpoint.settings.validate_every:
            raise PatchmillError("the run trained on every identity of its corpus")
        eval_set = eval_set_for(checkpoint, corpus, "val")
    except (PatchmillError, OSError) as error:
        log.warning(
            f"no threshold is recorded: the checkpoint has none, and none can be computed ({error}). "
            "Get one from `patchmill eval`, and give it with --threshold"
        )
        return Threshold(None, "unknown: `patchmill eval` gives it")
    value = threshold_of(engine_of(checkpoint, placement, network), corpus, eval_set, PATCHES)
    return Threshold(
        value, f"95% recall, computed on export from at most {PATCHES:,} patches of {eval_set.description}"
    )
