"""What a run's folder holds."""

import json
import os
import zipfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from patchmill.ingest.base.errors import DamagedCorpusError, PatchmillError
from patchmill.ingest.base.outputs import unless_signed
from patchmill.ingest.base.progress import log
from patchmill.ingest.base.url import place_of
from patchmill.ingest.corpus.manifest import Manifest, is_corpus
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.corpus.runs import RUN as RUN
from patchmill.ingest.corpus.runs import is_noted
from patchmill.ingest.corpus.scenes import marks_in
from patchmill.ingest.patch_kind import declares_geometry
from patchmill.train.run.checkpoint import BEST, LAST, PREVIOUS, Checkpoint, DamagedCheckpointError, latest
from patchmill.train.run.checkpoint import FORMAT as CHECKPOINT_FORMAT
from patchmill.train.run.metrics import METRICS
from patchmill.train.run.migration import stored_settings
from patchmill.train.settings import Settings, read_config

FORMAT = "patchmill-run"
VERSION = 3

SETTINGS, MANIFEST, TIMING = "settings.toml", "corpus-manifest.json", "timing.json"


def describe_corpus(corpus: Corpus, earlier: Checkpoint | None = None) -> dict[str, Any]:
    """A model has also learnt from the photos of the `earlier` one that it carries on from."""
    facts = {"fingerprint": corpus.fingerprint, "shape": corpus.shape, "channels": corpus.channels}
    facts |= {"log_polar": corpus.log_polar, "declared": declares_geometry(corpus), "radii": corpus.radii}
    facts["detector"] = corpus.detector
    inherited = earlier.corpus.get("photos", "").split() if earlier else []
    if marks := dict.fromkeys([*inherited, *marks_in(corpus, "train")]):
        facts["photos"] = " ".join(marks)
    return facts | corpus.manifest.counts()


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        if (self.path / RUN).is_file():
            try:
                about = json.loads((self.path / RUN).read_bytes())
                version = int(about["version"])
                if about["format"] != FORMAT:
                    raise ValueError(about["format"])
            except (ValueError, KeyError, TypeError) as error:
                raise PatchmillError(
                    f"{self.path / RUN} is damaged or not Patchmill's; restore or remove it"
                ) from error
            if version > VERSION:
                raise PatchmillError(
                    f"{self.path} has run format version {version}, which is newer than the {VERSION} that this "
                    "Patchmill reads; upgrade Patchmill"
                )

    def has_begun(self) -> bool:
        return (self.path / RUN).is_file() and (self.path / SETTINGS).is_file()

    def refuse_foreign_files(self) -> None:
        """A run writes `run.json` first, so without one, a file under any of its names is somebody else's."""
        if is_corpus(self.path):
            raise PatchmillError(f"{self.path} is a corpus; give the run a folder of its own with --out")
        if not self._is_a_run():
            for name in SETTINGS, MANIFEST, TIMING, METRICS:
                if os.path.lexists(self.path / name):
                    raise self._foreign(name)
        self.refuse_foreign_checkpoints(BEST, LAST, PREVIOUS)

    def refuse_foreign_checkpoints(self, *names: str) -> None:
        for name in names:
            path = self.path / name
            if path.exists() and not _is_signed(path):
                # Damage may take the signature too. Only the best checkpoint cannot be made again.
                may_be_damaged = name != BEST and path.is_file() and self._is_a_run() and not zipfile.is_zipfile(path)
                if not may_be_damaged:
                    raise self._foreign(name)

    def _is_a_run(self) -> bool:
        return (self.path / RUN).is_file() or ((self.path / MANIFEST).is_file() and _is_signed(self.path / LAST))

    def _foreign(self, name: str) -> PatchmillError:
        return PatchmillError(
            f"{self.path / name} is damaged or not a run's, and would be overwritten; move it, or choose another --out"
        )

    def settings(self) -> Settings:
        if not (self.path / SETTINGS).is_file():
            raise PatchmillError(f"{self.path} is not a run; give the --out folder of a `patchmill train`")
        return stored_settings(read_config(self.path / SETTINGS))

    def corpus_location(self) -> str | None:
        """Where the corpus was when the run last trained on it."""
        with suppress(OSError, KeyError):
            return str(json.loads((self.path / RUN).read_bytes())["corpus"])
        return None

    def timing(self) -> dict[str, float]:
        """The seconds that the run has spent on each thing, up to its last checkpoint."""
        with suppress(OSError, ValueError, TypeError, AttributeError):
            return {name: float(seconds) for name, seconds in json.loads((self.path / TIMING).read_bytes()).items()}
        return {}

    def started_with(self) -> Manifest | None:
        return Manifest.read(self.path / MANIFEST) if self._is_a_run() and (self.path / MANIFEST).is_file() else None

    def open_corpus(self, path: str | os.PathLike[str]) -> Corpus:
        """The corpus at `path`: as it was when this run started, if it has been appended to or overwritten since."""
        if (Path(path) / RUN).is_file():
            raise PatchmillError(
                f"{path} is a run, where a corpus belongs; the corpus comes first, and the run is --out"
            )
        current, kept = Manifest.of_corpus(path), self.started_with()
        if kept is None or kept.fingerprint == current.fingerprint:
            return Corpus(path, manifest=current)
        if not ((appended := kept.fingerprint in current.ancestors) or is_noted(place_of(path), self.path)):
            return Corpus(path, manifest=current)
        change = "appended to" if appended else "overwritten"
        log.warning(f"{place_of(path)} has been {change} since this run started; the run keeps to the corpus as it was")
        try:
            return Corpus(path, manifest=kept)
        except DamagedCorpusError as error:
            raise PatchmillError(
                f"shards that {self.path} started with have since been pruned from {place_of(path)}; "
                "it can no longer resume, or be scored on the identities that it held out. Its model is unharmed: "
                "--init carries on from it, and `eval --split` scores it on any split"
            ) from error

    def checkpoints(self) -> tuple[Checkpoint | None, Checkpoint | None]:
        """The latest and the best, where there are any."""
        try:
            best = Checkpoint.load(self.path / BEST) if (self.path / BEST).exists() else None
        except DamagedCheckpointError as error:
            raise DamagedCheckpointError(
                f"{error}; restore a copy, or delete it to choose the best model among the steps that remain"
            ) from error
        return self._with_own_init(latest(self.path)), self._with_own_init(best)

    def _with_own_init(self, checkpoint: Checkpoint | None) -> Checkpoint | None:
        """A checkpoint has only the name of --init. At step 0 it is that model, whose design may not be the run's."""
        if checkpoint is None or checkpoint.settings.init is None or not self.has_begun():
            return checkpoint
        own = self.settings()
        return replace(checkpoint, settings=replace(checkpoint.settings, init=own.init) if checkpoint.step else own)


def _is_signed(checkpoint: Path) -> bool:
    return checkpoint.is_file() and unless_signed(CHECKPOINT_FORMAT.encode())(checkpoint) is None
