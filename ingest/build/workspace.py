"""The state of a corpus's folder: whether an ingest may write there, and what it takes over and clears away."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.durable import CLAIM, write_atomically
from patchmill.ingest.base.errors import DamagedCorpusError, PatchmillError
from patchmill.ingest.base.progress import format_bytes, log
from patchmill.ingest.corpus.manifest import MANIFEST, WORK_FOLDER, Manifest, corpus_files
from patchmill.ingest.corpus.runs import RUN

NOTE = "job.json"


class Workspace:
    """One ingest's hold on a folder. `job` is a digest of everything that decides the output."""

    def __init__(self, out: Path, job: str, *, append: bool, overwrite: bool) -> None:
        self.out, self.folder, self.job = out, out / WORK_FOLDER, job
        self._note = self.folder / NOTE
        noted_job, noted_generation = _read_note(self._note)
        current = None
        with suppress(FileNotFoundError, DamagedCorpusError):  # --overwrite may replace a damaged corpus
            current = Manifest.read(out / MANIFEST)

        if noted_generation is None and self._note.exists():
            # The note is damaged. Files that no manifest can have listed must be the unfinished ones.
            newest = max(corpus_files(out).values(), default=-1)
            if not (out / MANIFEST).exists() or (current is not None and newest > current.generation):
                noted_generation = newest

        swapped = current is not None and noted_generation == current.generation
        self._unfinished = None if swapped else noted_generation
        self._same_job = noted_job == job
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
        clear_work(self.out)


def clear_work(out: Path) -> None:
    for partial in out.glob(".*.partial"):
        if CLAIM.fullmatch(partial.name):
            partial.unlink()
    if (folder := out / WORK_FOLDER).exists():
        # The note goes last: until then, the same command can tell that it has finished.
        for path in sorted(folder.iterdir(), key=lambda path: path.name == NOTE):
            path.unlink()
        folder.rmdir()


def refuse_a_run(out: Path) -> None:
    if (out / RUN).exists():
        raise PatchmillError(f"{out} holds a training run; give the corpus a folder of its own with --out")


def already_a_corpus(out: Path) -> PatchmillError:
    return PatchmillError(
        f"{out} already holds a corpus; add to it with --append, replace it with --overwrite, or choose another folder"
    )


def _read_note(path: Path) -> tuple[str | None, int | None]:
    """The job and the generation of the ingest that was last at work here, if it left a note."""
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        note = json.loads(path.read_bytes())
        return note["job"], int(note["generation"])
    return None, None
