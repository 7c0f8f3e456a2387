"""The unfinished runs on a corpus, and pruning. Each run leaves a note there, so that its shards are spared."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from patchmill.ingest.base.durable import sole_writer, write_atomically
from patchmill.ingest.base.progress import log
from patchmill.ingest.base.url import Place, folder_to_change
from patchmill.ingest.corpus.manifest import Manifest, corpus_files, digest_of

RUN = "run.json"
"""The file by which a run's folder is known."""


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


def _run_notes(corpus: Path) -> list[RunNote]:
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


def prunable(folder: Path, manifest: Manifest) -> dict[Path, int]:
    """The files of earlier generations that neither `manifest` lists nor an unfinished run needs, with their sizes."""
    kept = {*manifest.files, *(shard.dali_index for shard in manifest.shards)}  # the user may have made an .idx
    kept.update(*(note.files for note in _run_notes(folder)))
    old = (path for path, generation in corpus_files(folder).items() if generation <= manifest.generation)
    return {path: path.stat().st_size for path in old if path.name not in kept}


def remove_unlisted(folder: Path, manifest: Manifest, force: bool = False) -> int:
    """Delete the prunable files, and return the bytes freed. With `force`, unfinished runs are given up."""
    for note in _run_notes(folder):
        if note.files <= manifest.files.keys():
            continue
        if force:
            log.warning(f"the unfinished run {note.run} can no longer resume")
            note.path.unlink(missing_ok=True)
        else:
            log.warning(
                f"spared replaced shards for the unfinished run {note.run}. Prune once it has finished; or give it "
                f"up by deleting {note.path}, or all runs with `patchmill prune --force`"
            )
    sizes = prunable(folder, manifest)
    for path in sizes:
        path.unlink()
    return sum(sizes.values())


def prune(corpus: str | os.PathLike[str], *, force: bool = False) -> int:
    """Delete the shards that have been replaced. With `force`, also those that unfinished runs need."""
    folder = folder_to_change(corpus, "prune the folder that was uploaded, and sync it again")
    Manifest.of_corpus(folder)  # refuses a wrong path before the lock would create it
    with sole_writer(folder, "ingest"):
        return remove_unlisted(folder, Manifest.of_corpus(folder), force)
