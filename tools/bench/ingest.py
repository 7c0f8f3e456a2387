"""How fast `ingest` turns a cold Float32 file into a corpus, beside the time that the disk needs for the same bytes.

With `--tracks`: how its time and memory grow with a `.tracks` file, beside the time that h5py needs to read it.
"""

import argparse
import os
import platform
import tempfile
import time
from pathlib import Path
from shutil import disk_usage
from typing import Any

import h5py
import numpy as np
import psutil

from patchmill.ingest.base.allocation import usable_cores
from patchmill.ingest.base.entry import at_least
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.page_cache import CAN_EVICT, evict, evict_file, read_ahead
from patchmill.ingest.base.progress import format_bytes, log
from patchmill.ingest.corpus.manifest import Manifest
from patchmill.tools.bench.processes import SAMPLING_SECONDS, cost_of, proc_field
from patchmill.tools.bench.tracks_file import read_with_h5py, write_tracks

SIDE = 64
PATCH_BYTES = 4 * SIDE * SIDE
CONFUSER_SHARE = 0.165
"""As in the users' corpus: 709k of 4.3M rows."""
BLOBS_A_BOARD = 256
CHUNK_BYTES = 4 * 2**20
TRACKS_PATCHES, GROWTH = 40_000, 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--gigabytes", type=float, default=6.0, metavar="GB", help="the size of the source (default: 6)")
    add("--views", type=at_least(1), default=64, metavar="N", help="views an identity (default: 64)")
    about = f"of the patches in pixels; 1.1 GB of 8×8 are as many as a large corpus has (default: {SIDE})"
    add("--side", type=at_least(2), default=SIDE, metavar="N", help=about)
    add("--folder", type=Path, metavar="DIR", help="a folder on the disk to measure (default: the temporary folder)")
    about = f"instead, ingest .tracks files of N and of {GROWTH} N patches, beside plain h5py (N: {TRACKS_PATCHES})"
    add("--tracks", type=at_least(1), nargs="?", const=TRACKS_PATCHES, metavar="N", help=about)


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    folder = arguments.folder or Path(tempfile.gettempdir())
    if not CAN_EVICT:
        raise PatchmillError("this benchmark evicts files from the page cache, which needs Linux")
    if arguments.tracks:
        results = _measure_growth(arguments.tracks, folder)
    else:
        results = _measure_shuffled(arguments.gigabytes * 1e9, arguments.views, arguments.side, folder)
    return results | {
        "private_memory_measure": f"RssAnon, sampled every {1000 * SAMPLING_SECONDS:.0f} ms",
        "processor": _processor(),
        "cores": usable_cores(),
        "memory_bytes": psutil.virtual_memory().total,
    }


def _measure_growth(patches: int, folder: Path) -> dict[str, Any]:
    _check_space(2 * GROWTH * patches * PATCH_BYTES, folder, "--tracks")
    small, large = (_measure_tracks(count, folder) for count in (patches, GROWTH * patches))
    growth = {name: large[name] / small[name] for name in ("patches", "ingest_seconds", "peak_private_bytes")}
    return {"small": small, "large": large, "large_over_small": growth}


def _measure_tracks(patches: int, folder: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory(prefix="patchmill-bench-", dir=folder) as scratch:
        source = Path(scratch, "boards.tracks")
        log.info(f"writing, reading and ingesting {patches:,} patches")
        rows = write_tracks(source, patches)
        evict_file(source, dirty_too=True)
        began = time.perf_counter()
        read_with_h5py(source)
        h5py_seconds = time.perf_counter() - began
        evict_file(source, dirty_too=True)
        ingest = cost_of("patchmill.ingest", source, "--out", Path(scratch, "corpus"))
        return {
            "patches": rows,
            "source_bytes": source.stat().st_size,
            "ingest_seconds": ingest.seconds,
            "ingest_cpu_seconds": ingest.cpu_seconds,
            "patches_a_second": rows / ingest.seconds,
            "h5py_patches_a_second": rows / h5py_seconds,
            "speed_over_h5py": h5py_seconds / ingest.seconds,
            "peak_private_bytes": ingest.peak_private_bytes,
        }


def _measure_shuffled(size: float, views: int, side: int, folder: Path) -> dict[str, Any]:
    patch_bytes = 4 * side * side
    if not size >= views * patch_bytes:
        raise PatchmillError(f"--gigabytes must be at least {views * patch_bytes / 1e9:g}, to hold one identity")
    _check_space(1.6 * size + 200 * size / patch_bytes, folder, "--gigabytes")
    with tempfile.TemporaryDirectory(prefix="patchmill-bench-", dir=folder) as scratch:
        source, corpus = Path(scratch, "train.h5"), Path(scratch, "corpus")
        log.info(f"writing a source of {format_bytes(size)}")
        rows = write_source(source, int(size / patch_bytes), views, side)
        source_bytes = source.stat().st_size

        log.info("ingesting it")
        evict_file(source, dirty_too=True)
        ingest = cost_of("patchmill.ingest", source, "--out", corpus)
        output_bytes = sum(entry.size for entry in Manifest.of_corpus(corpus).files.values())
        inspect = cost_of("patchmill.tools", "inspect", corpus)

        log.info("timing the floor")
        for file in corpus.iterdir():
            evict_file(file, dirty_too=True)
        # Ingest drops what it has read from the page cache. Where that is faster, the floor does so too.
        read_seconds = min(_time_reading(source, dropping) for dropping in (False, True))
        write_seconds = _time_writing(Path(scratch, "floor"), output_bytes)
    return {
        "patches": rows,
        "side": side,
        "views_an_identity": views,
        "source_bytes": source_bytes,
        "output_bytes": output_bytes,
        "output_over_source": output_bytes / source_bytes,
        "ingest_seconds": ingest.seconds,
        "ingest_cpu_seconds": ingest.cpu_seconds,
        "patches_a_second": rows / ingest.seconds,
        "microseconds_a_patch": 1e6 * ingest.seconds / rows,
        "floor_read_seconds": read_seconds,
        "floor_write_seconds": write_seconds,
        "speed_over_floor": (read_seconds + write_seconds) / ingest.seconds,
        "peak_private_bytes": ingest.peak_private_bytes,
        "inspect_seconds": inspect.seconds,
    }


def write_source(path: Path, rows: int, views: int, side: int) -> int:
    """The users' layout, with an identity's rows scattered through the file. Returns the rows written."""
    rng = np.random.default_rng(0)
    identities, confusers = max(1, round(rows * (1 - CONFUSER_SHARE) / views)), round(rows * CONFUSER_SHARE)
    boards, blobs = np.divmod(rng.permutation(identities * views) // views, BLOBS_A_BOARD)
    # Nothing that ingest does depends on what the pixels show, so one chunk of noise serves throughout.
    noise = rng.random((max(1, CHUNK_BYTES // (4 * side * side)), 1, side, side), np.float32)
    with h5py.File(path, "w") as file:
        names = np.array([f"{board:03x}" for board in range(boards.max() + 1)], h5py.string_dtype())
        file["board_uid"], file["blob_id"] = names[boards], blobs.astype(np.int32) + 1
        for key, count in ("patches", len(boards)), ("confusers", confusers):
            stack = file.create_dataset(key, (count, 1, side, side), np.float32)
            for start in range(0, count, len(noise)):
                noise[:, 0, :2] = rng.random((len(noise), 2, side), np.float32)  # no two patches are equal
                stack[start : start + len(noise)] = noise[: count - start]
    return len(boards) + confusers


def _check_space(needed: float, folder: Path, flag: str) -> None:
    if needed > (free := disk_usage(folder).free):
        raise PatchmillError(
            f"the benchmark needs {format_bytes(needed)} in {folder}, which has {format_bytes(free)} free; "
            f"choose another --folder, or fewer {flag}"
        )


def _time_reading(path: Path, dropping: bool) -> float:
    evict_file(path, dirty_too=True)
    buffer, began = bytearray(CHUNK_BYTES), time.perf_counter()
    with path.open("rb", buffering=0) as file:
        read_ahead(file)
        while file.readinto(buffer):
            if dropping:
                evict(file, max(0, file.tell() - 2 * CHUNK_BYTES), 2 * CHUNK_BYTES)
    return time.perf_counter() - began


def _time_writing(path: Path, size: int) -> float:
    chunk, began = memoryview(np.random.default_rng(0).bytes(CHUNK_BYTES)), time.perf_counter()
    with path.open("wb") as file:
        for start in range(0, size, CHUNK_BYTES):
            file.write(chunk[: size - start])
        file.flush()
        os.fsync(file.fileno())
    return time.perf_counter() - began


def _processor() -> str:
    return proc_field(Path("/proc/cpuinfo"), "model name", platform.machine())
