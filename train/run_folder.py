"""A run's folder, and the rule that a run resumes only as itself."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from patchmill.ingest.corpus import Corpus
from patchmill.ingest.durable import atomic_write, write_atomically
from patchmill.ingest.errors import DamagedCorpusError, PatchmillError
from patchmill.ingest.manifest import Manifest
from patchmill.ingest.progress import log
from patchmill.train.checkpoint import BEST, LAST, PREVIOUS, Checkpoint, DamagedCheckpointError, latest
from patchmill.train.settings import Settings, flag, from_values, read_config

FORMAT = "patchmill-run"
VERSION = 1

RUN, SETTINGS, MANIFEST = "run.json", "settings.toml", "corpus-manifest.json"


def describe_corpus(corpus: Corpus) -> dict[str, Any]:
    facts = {"fingerprint": corpus.fingerprint, "shape": corpus.shape, "channels": corpus.channels}
    return facts | {"log_polar": corpus.log_polar} | corpus.manifest.counts()


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._last_is_whole = True
        if (self.path / RUN).is_file():
            try:
                version = int(json.loads((self.path / RUN).read_bytes())["version"])
            except (ValueError, KeyError, TypeError) as error:
                raise PatchmillError(
                    f"{self.path / RUN} is damaged or not Patchmill's; restore or remove it"
                ) from error
            if version > VERSION:
                raise PatchmillError(
                    f"{self.path} has run format version {version}, which is newer than the {VERSION} that this "
                    "Patchmill reads; upgrade Patchmill"
                )

    def settings(self) -> Settings:
        if not (self.path / SETTINGS).is_file():
            raise PatchmillError(f"{self.path} is not a run; give the --out folder of a `patchmill train`")
        return from_values(read_config(self.path / SETTINGS))[0]

    def started_with(self) -> Manifest | None:
        return Manifest.read(self.path / MANIFEST) if (self.path / MANIFEST).is_file() else None

    def open_corpus(self, path: str | os.PathLike[str]) -> Corpus:
        """The corpus at `path`: as it was when this run started, if it has been appended to since."""
        current, kept = Manifest.of_corpus(Path(path)), self.started_with()
        if kept is None or kept.fingerprint not in current.ancestors:
            return Corpus(path, manifest=current)
        log.warning(f"{path} has been appended to since this run started; the run keeps to the corpus as it was")
        try:
            return Corpus(path, manifest=kept)
        except DamagedCorpusError as error:
            raise PatchmillError(
                f"shards that {self.path} started with have since been pruned from {path}; train into another folder"
            ) from error

    def resume(self, settings: Settings, corpus: Corpus) -> tuple[Checkpoint | None, Checkpoint | None]:
        """The latest and the best checkpoint, where there are any, once they are known to be of this very run."""
        last, best = latest(self.path), self._whole(BEST)
        self._last_is_whole = self._whole(LAST, quiet=True) is not None
        if (known := last or best) is not None and (differences := _differences(known, settings, corpus)):
            raise PatchmillError(
                f"{self.path} holds another run: {'; '.join(differences)}. "
                "Give the same corpus and settings to resume it, or another --out to start afresh"
            )
        return last, best

    def begin(self, settings: Settings, corpus: Corpus) -> None:
        if not (self.path / RUN).exists():
            for name in SETTINGS, "metrics.jsonl":
                if (self.path / name).exists() and not (self.path / LAST).exists():
                    raise PatchmillError(
                        f"{self.path / name} is not a run's, and would be overwritten; choose another --out"
                    )
        write_atomically(self.path / RUN, json.dumps({"format": FORMAT, "version": VERSION}).encode() + b"\n")
        write_atomically(self.path / SETTINGS, settings.to_toml().encode())
        write_atomically(self.path / MANIFEST, corpus.manifest.to_bytes())

    def save_last(self, checkpoint: bytes) -> None:
        # A damaged last checkpoint must not push out the good previous one.
        with atomic_write(self.path / LAST, keep_old_as=self.path / PREVIOUS if self._last_is_whole else None) as file:
            file.write(checkpoint)
        self._last_is_whole = True

    def save_best(self, checkpoint: bytes) -> None:
        write_atomically(self.path / BEST, checkpoint)

    def _whole(self, name: str, quiet: bool = False) -> Checkpoint | None:
        try:
            return Checkpoint.load(self.path / name)
        except FileNotFoundError:
            return None
        except DamagedCheckpointError as error:
            if not quiet:
                log.warning(f"{error}; the next validation will replace it")
            return None


def _differences(known: Checkpoint, settings: Settings, corpus: Corpus) -> list[str]:
    def summary(facts: dict[str, Any]) -> str:
        return f"{facts['patches']:,} patches of {facts['identities']:,} identities, fingerprint {facts['fingerprint']}"

    if known.corpus["fingerprint"] != corpus.fingerprint:
        return [f"its corpus had {summary(known.corpus)}, but {corpus.path} has {summary(describe_corpus(corpus))}"]
    old, new = asdict(known.settings), asdict(settings)
    return [f"{flag(name)} was {old[name]} and is now {new[name]}" for name in new if old[name] != new[name]]
