"""The unfinished runs on a corpus. Each leaves a note there, so that `prune` and `--overwrite` spare its shards."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from patchmill.ingest.base.durable import write_atomically
from patchmill.ingest.base.url import Place
from patchmill.ingest.corpus.manifest import Manifest, corpus_files, digest_of


class RunNote(NamedTuple):
    path: Path
    run: str
    files: set[str]


def note_run(corpus: Place, run: Path, manifest: Manifest) -> None:
    if isinstance(corpus, Path):
        with suppress(OSError):  # the corpus may be read-only
            note = {"run": str(run.resolve()), "files": list(manifest.files)}
            write_atomically(_note_of(corpus, run), json.dumps(note).encode())


def is_noted(corpus: Place, run: Path) -> bool:
    return isinstance(corpus, Path) and _note_of(corpus, run).exists()


def forget_run(corpus: Place, run: Path) -> None:
    if isinstance(corpus, Path):
        with suppress(OSError):
            _note_of(corpus, run).unlink()


def run_notes(corpus: Path) -> list[RunNote]:
    """A run whose folder is not to be seen still counts: it may have been moved, or lie on another node."""
    notes = []
    for path in sorted(corpus.glob(".run-*.json")):
        try:
            note = json.loads(path.read_bytes())
            notes.append(RunNote(path, str(note["run"]), set(note["files"])))
        except FileNotFoundError:
            continue
        except (OSError, ValueError, LookupError, TypeError):
            notes.append(RunNote(path, "whose note cannot be read", {file.name for file in corpus_files(corpus)}))
    return notes


def _note_of(corpus: Path, run: Path) -> Path:
    return corpus / f".run-{digest_of(run.resolve())}.json"
