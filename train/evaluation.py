"""Scoring a trained model on a corpus."""

from patchmill.ingest.corpus import Corpus
from patchmill.ingest.errors import PatchmillError
from patchmill.ingest.progress import Progress
from patchmill.ingest.source import CONFUSER
from patchmill.train.checkpoint import Checkpoint
from patchmill.train.division import Judges, judges_of_split, validation_judges
from patchmill.train.engine import Engine, choose_engine, start_device
from patchmill.train.scoring import Examination, Scores, chunk_size, notice_masks
from patchmill.train.settings import Placement
from patchmill.train.watchdog import Watchdog


def engine_of(checkpoint: Checkpoint, placement: Placement, watchdog: Watchdog) -> Engine:
    return choose_engine(checkpoint.network(), start_device(placement), placement, watchdog)


def judges_for(checkpoint: Checkpoint, corpus: Corpus, split: str) -> Judges:
    """A split; for "val" on the corpus that the run trained on, whatever it validated on."""
    if corpus.shape != tuple(checkpoint.corpus["shape"]):
        sides = "x".join(map(str, checkpoint.corpus["shape"]))
        raise PatchmillError(f"the model takes {sides} patches, unlike {corpus.path}'s; ingest with --size {sides}")
    own = checkpoint.settings.validate_every and corpus.fingerprint == checkpoint.corpus["fingerprint"]
    if split == "val" and own and (judges := validation_judges(corpus)) is not None:
        return judges
    if split not in corpus.splits:
        raise PatchmillError(
            f"{corpus.path} has no split {split!r}; choose with --split from {', '.join(corpus.splits)}"
        )
    return judges_of_split(corpus, split)


def evaluate(engine: Engine, corpus: Corpus, judges: Judges, patches: int) -> tuple[Scores, dict[str, int]]:
    """The scores on a fixed sample of at most `patches`, and that sample's counts."""
    notice_masks(engine, corpus.channels == 2)
    draw = judges.sample(corpus, patches)
    with Progress("describing", len(draw.labels)) as progress:
        scores = Examination(corpus, draw, engine, chunk_size(engine)).scores(progress)
    known = draw.labels[draw.labels != CONFUSER]
    return scores, {"patches": len(known), "identities": len(set(known)), "confusers": len(draw.labels) - len(known)}
