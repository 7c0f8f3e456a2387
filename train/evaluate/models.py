"""Anything that `eval` and `report` can score, by the name that a user gives it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from patchmill.features.onnx_model import is_onnx
from patchmill.ingest.base.progress import log
from patchmill.ingest.corpus.reading import Corpus
from patchmill.train.engine import start_device
from patchmill.train.evaluate.describing import Describer
from patchmill.train.evaluate.evaluation import engine_of
from patchmill.train.evaluate.files import array_describer, onnx_describer
from patchmill.train.evaluate.holdout import EvalSet
from patchmill.train.evaluate.validation import warn_of_masks
from patchmill.train.run.checkpoint import Checkpoint, choose
from patchmill.train.run.folder import RUN
from patchmill.train.settings import Placement
from patchmill.train.user_code import same_name

BASELINE = "pixels"


@dataclass(frozen=True)
class Model:
    """A run, a checkpoint, an ONNX file, a .npy of descriptors, or the word for the raw pixels."""

    path: Path
    checkpoint: Checkpoint | None

    @classmethod
    def open(cls, path: Path, which: str) -> Self:
        """`which` chooses among a run's checkpoints."""
        is_array = path.suffix.lower() == ".npy" and not path.is_dir()
        is_baseline = str(path) == BASELINE and not (path / RUN).exists()
        return cls(path, None if is_array or is_baseline or is_onnx(path) else choose(path, which))

    def describers(
        self, corpus: Corpus, eval_set: EvalSet, placement: Placement, networks: list[str]
    ) -> tuple[Describer, Describer | None]:
        """As it was trained; and without masks, if it uses this corpus's. `networks` are the user's own."""
        if self.checkpoint is None:
            device = start_device(placement)
            if str(self.path) == BASELINE:
                return Describer.pixels(corpus, device), None
            if is_onnx(self.path):
                return onnx_describer(self.path, corpus, device), None
            return array_describer(self.path, corpus, eval_set.split, device), None
        theirs = self.checkpoint.corpus.get("radii")
        if theirs and corpus.radii and tuple(theirs) != corpus.radii:
            log.warning(f"{self.path} learnt on patches with the radii {tuple(theirs)}, but these have {corpus.radii}")
        engine = engine_of(self.checkpoint, placement, self.network_among(networks))
        if self.checkpoint.settings.masks == "use":
            warn_of_masks(engine, corpus.channels == 2)
        uses_masks = engine.net.channels == corpus.channels == 2
        return Describer.network(engine, corpus), Describer.network(engine, corpus, masks=False) if uses_masks else None

    def network_among(self, networks: list[str]) -> str | None:
        """Of several, the one that is named as in the run's training."""
        if self.checkpoint is None or (recorded := self.checkpoint.settings.network) is None:
            return None
        return next((code for code in networks if len(networks) == 1 or same_name(code, recorded)), None)
