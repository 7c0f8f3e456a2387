"""A run's folder, and the rule that a run resumes only as itself."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from operator import eq
from pathlib import Path
from typing import Any

from patchmill.ingest.base.durable import atomic_write, write_atomically
from patchmill.ingest.base.errors import DamagedCorpusError, PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.ingest.base.url import place_of
from patchmill.ingest.corpus.manifest import Manifest, is_corpus
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.corpus.runs import is_noted, note_run
from patchmill.train.job.lease import Lease, leased
from patchmill.train.run.checkpoint import BEST, LAST, PREVIOUS, Checkpoint, DamagedCheckpointError, latest
from patchmill.train.settings import VALIDATION_PATCHES, Settings, flag, from_values, read_config
from patchmill.train.user_code import same_name

FORMAT = "patchmill-run"
VERSION = 2
"""Version 1 has fewer settings, and the defaults of the others behave as it did."""

RUN, SETTINGS, MANIFEST, TIMING = "run.json", "settings.toml", "corpus-manifest.json", "timing.json"


def describe_corpus(corpus: Corpus) -> dict[str, Any]:
    facts = {"fingerprint": corpus.fingerprint, "shape": corpus.shape, "channels": corpus.channels}
    return facts | {"log_polar": corpus.log_polar, "radii": corpus.radii} | corpus.manifest.counts()


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._last_is_whole = True
        self._lease: Lease | None = None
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
        return Manifest.read(self.path / MANIFEST) if (self.path / MANIFEST).is_file() else None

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

    @contextmanager
    def held(self) -> Iterator[tuple[Checkpoint | None, Checkpoint | None]]:
        """Be the folder's one writer. Yields the latest and the best checkpoint, where there are any."""
        with leased(self.path) as self._lease:
            self._last_is_whole = self._whole(LAST, quiet=True) is not None
            yield latest(self.path), self._whole(BEST)

    def begin(self, settings: Settings, corpus: Corpus) -> None:
        if not (self.path / RUN).exists():
            if is_corpus(self.path):
                raise PatchmillError(f"{self.path} is a corpus; give the run a folder of its own with --out")
            for name in SETTINGS, TIMING, "metrics.jsonl":
                if (self.path / name).exists() and not (self.path / LAST).exists():
                    raise PatchmillError(
                        f"{self.path / name} is not a run's, and would be overwritten; choose another --out"
                    )
        about = {"format": FORMAT, "version": VERSION, "corpus": corpus.location}
        self._confirm_lease()
        write_atomically(self.path / RUN, json.dumps(about).encode() + b"\n")
        write_atomically(self.path / SETTINGS, settings.to_toml().encode())
        write_atomically(self.path / MANIFEST, corpus.manifest.to_bytes())
        note_run(corpus.path, self.path, corpus.manifest)

    def save_last(self, checkpoint: bytes) -> None:
        self._confirm_lease()
        # A damaged last checkpoint must not push out the good previous one.
        with atomic_write(self.path / LAST, keep_old_as=self.path / PREVIOUS if self._last_is_whole else None) as file:
            file.write(checkpoint)
        self._last_is_whole = True

    def save_best(self, checkpoint: bytes) -> None:
        self._confirm_lease()
        write_atomically(self.path / BEST, checkpoint)

    def save_timing(self, seconds: dict[str, float]) -> None:
        write_atomically(self.path / TIMING, json.dumps(seconds).encode() + b"\n")

    def _confirm_lease(self) -> None:
        assert self._lease is not None, "only a held run is written to"
        self._lease.confirm()

    def _whole(self, name: str, quiet: bool = False) -> Checkpoint | None:
        try:
            return Checkpoint.load(self.path / name)
        except FileNotFoundError:
            return None
        except DamagedCheckpointError as error:
            if not quiet:
                log.warning(f"{error}; the next validation will replace it")
            return None


def same_run(run: RunFolder, known: Checkpoint | None, settings: Settings, corpus: Corpus, extend: bool) -> Settings:
    """The settings to carry on with, once they are known to be the checkpoint's. What it settled for itself is kept."""
    if known is None:
        return replace(settings, validation_patches=settings.validation_patches or VALIDATION_PATCHES)
    old = known.settings
    settings = replace(
        settings,
        window=settings.window or old.window,
        validation_patches=settings.validation_patches or old.validation_patches,
    )
    is_longer = settings.last_step > old.last_step
    if extend and settings.steps == old.steps and settings.epochs > old.epochs:
        raise PatchmillError(
            f"--steps {settings.steps} overrides --epochs, so the run would be no longer; raise --steps"
        )
    if extend and is_longer:
        known = replace(known, settings=replace(old, steps=settings.steps, epochs=settings.epochs))
    if differences := _differences(known, settings, corpus):
        longer = "; --extend lets a run go on to more steps" * (settings.steps != known.settings.steps)
        raise PatchmillError(
            f"{run.path} holds another run: {'; '.join(differences)}. "
            f"Give the same corpus and settings to resume it, or another --out to start afresh{longer}"
        )
    if is_longer:
        log.info(
            f"extending the run from {old.steps:,} to {settings.steps:,} steps: the learning rate goes on from "
            f"{settings.learning_rate_at(known.step):.3g}, where a run of that length would be, and falls to 0"
        )
    return settings


def _differences(known: Checkpoint, settings: Settings, corpus: Corpus) -> list[str]:
    def summary(facts: dict[str, Any]) -> str:
        return f"{facts['patches']:,} patches of {facts['identities']:,} identities, fingerprint {facts['fingerprint']}"

    if known.corpus["fingerprint"] != corpus.fingerprint:
        return [f"its corpus had {summary(known.corpus)}, but {corpus.path} has {summary(describe_corpus(corpus))}"]
    old, new = asdict(known.settings), asdict(settings)
    same = {name: (same_name if name in ("network", "loss") else eq)(old[name], new[name]) for name in new}
    was, now = ({name: "not given" if value is None else value for name, value in each.items()} for each in (old, new))
    return [f"{flag(name)} was {was[name]} and is now {now[name]}" for name in new if not same[name]]
