"""`bench ingest`: a file from a cold disk to a corpus, beside the least work that the same bytes need."""

import argparse
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.page_cache import evict, evict_file, read_ahead
from patchmill.ingest.base.progress import format_bytes, log
from patchmill.ingest.corpus.manifest import Manifest
from patchmill.tools.bench.harness import cost_of, scratch_folder, seconds_of
from patchmill.tools.bench.sources import CHUNK_BYTES, SIDE, write_shuffled, write_tracks

GROWTH = 10


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    folder = arguments.folder or Path(tempfile.gettempdir())
    if not arguments.tracks:
        return _shuffled(arguments.gigabytes * 1e9, arguments.views, arguments.side, folder)
    _check_space(2 * GROWTH * arguments.tracks * 4 * SIDE * SIDE, folder, "--tracks")
    return {"small": _tracks(arguments.tracks, folder), "large": _tracks(GROWTH * arguments.tracks, folder)}


def _shuffled(size: float, views: int, side: int, folder: Path) -> dict[str, float]:
    """The baseline only reads the file, and writes as many bytes as the corpus has."""
    patch_bytes = 4 * side * side
    if not size >= views * patch_bytes:
        raise PatchmillError(f"--gigabytes must be at least {views * patch_bytes / 1e9:g}, to hold one identity")
    _check_space(1.6 * size + 200 * size / patch_bytes, folder, "--gigabytes")
    with scratch_folder(folder) as scratch:
        source, corpus = scratch / "train.h5", scratch / "corpus"
        log.info(f"writing a source of {format_bytes(size)}")
        rows = write_shuffled(source, int(size / patch_bytes), views, side)
        results = _ingest(source, rows, corpus)
        output_bytes = sum(entry.size for entry in Manifest.of_corpus(corpus).files.values())

        log.info("timing the disk")
        for file in corpus.iterdir():
            evict_file(file, dirty_too=True)
        # Ingest drops what it has read from the page cache. Where that is faster, the baseline does so too.
        read_seconds = min(_seconds_to_read(source, dropping) for dropping in (False, True))
        write_seconds = _seconds_to_write(scratch / "floor", output_bytes)
    return results | {
        "output_bytes": output_bytes,
        "floor_read_seconds": read_seconds,
        "floor_write_seconds": write_seconds,
        "speed_over_floor": (read_seconds + write_seconds) / results["ingest_seconds"],
    }


def _tracks(patches: int, folder: Path) -> dict[str, float]:
    """The baseline is plain h5py, which reads every array and does nothing with it."""
    with scratch_folder(folder) as scratch:
        source = scratch / "boards.tracks"
        log.info(f"writing and reading {patches:,} patches")
        rows = write_tracks(source, patches)
        evict_file(source, dirty_too=True)
        h5py_seconds = seconds_of(lambda: _read_with_h5py(source))
        results = _ingest(source, rows, scratch / "corpus")
    return results | {
        "h5py_patches_a_second": rows / h5py_seconds,
        "speed_over_h5py": h5py_seconds / results["ingest_seconds"],
    }


def _ingest(source: Path, rows: int, corpus: Path) -> dict[str, float]:
    log.info("ingesting")
    evict_file(source, dirty_too=True)
    cost = cost_of("patchmill.ingest", source, "--out", corpus)
    return {
        "patches": rows,
        "source_bytes": source.stat().st_size,
        "ingest_seconds": cost.seconds,
        "ingest_cpu_seconds": cost.cpu_seconds,
        "patches_a_second": rows / cost.seconds,
        "peak_private_bytes": cost.peak_private_bytes,
    }


def _check_space(needed: float, folder: Path, flag: str) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise PatchmillError(
            f"the benchmark needs {format_bytes(needed)} in {folder}, which has {format_bytes(free)} free; "
            f"choose another --folder, or fewer {flag}"
        )


def _seconds_to_read(path: Path, dropping: bool) -> float:
    evict_file(path, dirty_too=True)
    buffer = bytearray(CHUNK_BYTES)

    def read() -> None:
        with path.open("rb", buffering=0) as file:
            read_ahead(file)
            while file.readinto(buffer):
                if dropping:
                    evict(file, max(0, file.tell() - 2 * CHUNK_BYTES), 2 * CHUNK_BYTES)

    return seconds_of(read)


def _seconds_to_write(path: Path, size: int) -> float:
    chunk = memoryview(np.random.default_rng(0).bytes(CHUNK_BYTES))

    def write() -> None:
        with path.open("wb") as file:
            for start in range(0, size, CHUNK_BYTES):
                file.write(chunk[: size - start])
            file.flush()
            os.fsync(file.fileno())

    return seconds_of(write)


def _read_with_h5py(path: Path) -> None:
    with h5py.File(path) as file:
        for sequence in file["sequences"].values():
            for group in sequence.values():
                for array in group.values():
                    array[()]
