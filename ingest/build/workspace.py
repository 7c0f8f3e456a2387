"""The state of a corpus's folder: whether an ingest may write there, what it takes over, and what it clears away."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.durable import sole_writer, write_atomically
from patchmill.ingest.base.errors import DamagedCorpusError, PatchmillError
from patchmill.ingest.base.progress import format_bytes, log
from patchmill.ingest.base.url import folder_to_change
from patchmill.ingest.corpus.manifest import MANIFEST, WORK_FOLDER, Manifest, corpus_files
from patchmill.ingest.corpus.runs import run_notes


class Workspace:
    """One ingest's hold on a folder. `job` is a digest of everything that decides the output."""

    def __init__(self, out: Path, job: str, *, append: bool, overwrite: bool) -> None:
        self.out, self.folder, self.job = out, out / WORK_FOLDER, job
        self._note = self.folder / "job.json"
        note = _read_note(self._note)
        current = Manifest.of_corpus(out) if append else None
        if current is None and (out / MANIFEST).exists():
            with suppress(DamagedCorpusError):
                current = Manifest.read(out / MANIFEST)

        if note is None and self._note.exists():  # damaged: what no manifest can have listed is unfinished
            newest = max(corpus_files(out).values(), default=-1)
            if newest > current.generation if current else not (out / MANIFEST).exists():
                note = {"job": None, "generation": newest}

        swapped = note is not None and current is not None and note["generation"] == current.generation
        self._unfinished: int | None = note["generation"] if note is not None and not swapped else None
        self._same_job = note is not None and note["job"] == job
        self.finished = swapped and self._same_job
        """This very ingest was cut off after its manifest was in place."""

        others = [generation for generation in corpus_files(out).values() if generation != self._unfinished]
        if (others or (out / MANIFEST).exists()) and not (append or overwrite or self.finished):
            raise already_a_corpus(out)
        self.generation = max([*others, current.generation if current else -1]) + 1

    def begin(self) -> None:
        """Take over what the same ingest left, or clear away what another one did."""
        if self._same_job and self._unfinished == self.generation:
            return
        if self._unfinished is not None:
            log.warning(f"{self.out} holds an unfinished ingest of other sources or settings; starting afresh")
            for path, generation in corpus_files(self.out).items():
                if generation == self._unfinished:
                    path.unlink()
        self.end()
        self.folder.mkdir()
        write_atomically(self._note, json.dumps({"job": self.job, "generation": self.generation}).encode())

    def repeats(self) -> NDArray[np.bool_] | None:
        """The rows to leave out, once all have been read."""
        path = self.folder / "repeats"
        return np.unpackbits(np.fromfile(path, np.uint8)).view(bool) if path.exists() else None

    def keep_repeats(self, repeats: NDArray[np.bool_]) -> None:
        write_atomically(self.folder / "repeats", np.packbits(repeats).tobytes())

    def check_space(self, needed: int) -> None:
        made = [path for path, generation in corpus_files(self.out).items() if generation == self.generation]
        needed -= sum(path.stat().st_size for path in [*made, *self.folder.glob("*.spill")])
        if needed > (free := shutil.disk_usage(self.out).free):
            raise PatchmillError(
                f"{self.out} needs {format_bytes(needed)} more, but its disk has {format_bytes(free)} free; "
                "make room and run the same command again, or choose another --out"
            )

    def end(self) -> None:
        for partial in self.out.glob(".*.partial"):
            partial.unlink()
        if self.folder.exists():
            # The note goes last: until then, the same command can tell that it has finished.
            for path in sorted(self.folder.iterdir(), key=lambda path: path == self._note):
                path.unlink()
            self.folder.rmdir()


def already_a_corpus(out: Path) -> PatchmillError:
    return PatchmillError(
        f"{out} already holds a corpus; add to it with --append, replace it with --overwrite, or choose another folder"
    )


def _read_note(path: Path) -> dict[str, Any] | None:
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        note = json.loads(path.read_bytes())
        return {"job": note["job"], "generation": int(note["generation"])}
    return None


def unlisted(folder: Path, manifest: Manifest) -> dict[Path, int]:
    """The files of earlier generations that `manifest` no longer lists, with their sizes."""
    old = (path for path, generation in corpus_files(folder).items() if generation <= manifest.generation)
    # Where ingest wrote no .idx, the user may have.
    kept = manifest.files.keys() | {shard.dali_index for shard in manifest.shards}
    return {path: path.stat().st_size for path in old if path.name not in kept}


def prunable(folder: Path, manifest: Manifest) -> dict[Path, int]:
    """The unlisted files that no unfinished run needs."""
    needed = {name for note in run_notes(folder) for name in note.files}
    return {path: size for path, size in unlisted(folder, manifest).items() if path.name not in needed}


def remove_unlisted(folder: Path, manifest: Manifest) -> int:
    """Returns the bytes freed."""
    sizes = prunable(folder, manifest)
    for path in sizes:
        path.unlink()
    left = unlisted(folder, manifest)
    for note in run_notes(folder):
        if spared := sum(size for path, size in left.items() if path.name in note.files):
            log.warning(
                f"spared {format_bytes(spared)} of replaced shards for the unfinished run {note.run}. Prune once it "
                f"has finished; or give it up by deleting {note.path}, or all runs with `patchmill prune --force`"
            )
    return sum(sizes.values())


def prune(corpus: str | os.PathLike[str], *, force: bool = False) -> int:
    """Delete the shards that have been replaced. With `force`, also those that unfinished runs need."""
    folder = folder_to_change(corpus, "prune the folder that was uploaded, and sync it again")
    Manifest.of_corpus(folder)
    with sole_writer(folder, "ingest"):
        manifest = Manifest.of_corpus(folder)
        for note in run_notes(folder) if force else ():
            if not note.files <= manifest.files.keys():
                log.warning(f"the unfinished run {note.run} can no longer resume")
                note.path.unlink(missing_ok=True)
        return remove_unlisted(folder, manifest)
