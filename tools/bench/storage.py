"""A quick measure of how fast storage gives what is not in the page cache."""

import os
import tempfile
import time
from pathlib import Path

from patchmill.ingest.base.page_cache import evict
from patchmill.ingest.base.progress import format_bytes
from patchmill.ingest.corpus.reading import Corpus
from patchmill.pipeline.stores.shard_reading import ShardReader, new_buffer

PIECE_BYTES, PIECES = 16 * 2**20, 8


def corpus_speed(corpus: Corpus) -> dict[str, str]:
    """Its largest shard, read as the streamed store reads it. A remote one may come from the local cache."""
    shard = max(range(len(corpus.manifest.shards)), key=corpus.shard_size)
    buffer = new_buffer(corpus.shard_size(shard))
    buffer.fill(0)
    began = time.perf_counter()
    ShardReader(corpus).read(shard, buffer)
    return {"place": corpus.location, "reading": _rate(corpus.shard_size(shard), began)}


def folder_speed(folder: Path) -> dict[str, str]:
    """A file with no name, written and read back."""
    speeds, piece = {"place": str(folder)}, bytearray(os.urandom(PIECE_BYTES))
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            began = time.perf_counter()
            size = sum(file.write(piece) for _ in range(PIECES))
            os.fsync(file.fileno())
            speeds["writing"] = _rate(size, began)
            evict(file)
            file.seek(0)
            began = time.perf_counter()
            speeds["reading"] = _rate(sum(file.readinto(piece) or 0 for _ in range(PIECES)), began)
    except OSError as error:
        speeds["writing"] = f"failed: {error.strerror}"
    return speeds


def _rate(size: int, began: float) -> str:
    return f"{format_bytes(size / (time.perf_counter() - began))} a second, over {format_bytes(size)}"
