"""Small sources for ingest's tests, and ways to look at what became of them."""

import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np

from patchmill.ingest.build.compare import compare
from patchmill.ingest.corpus.verify import verify


def floats(*shape, seed=0):
    return np.random.default_rng(seed).random(shape, np.float32)


def save_npz(path, patches, labels=None, **more):
    """Two views an identity, unless there are labels."""
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, patches=patches, labels=np.arange(len(patches)) // 2 if labels is None else labels, **more)
    return path


def save_blobs(path, *, identities=6, views=4, confusers=5, side=8, channels=1, seed=0):
    """The users' layout, with shuffled rows."""
    rng = np.random.default_rng(seed)
    numbers = rng.permutation(identities * views) // views
    with h5py.File(path, "w") as file:
        file["patches"] = rng.random((len(numbers), channels, side, side), np.float32)
        file["confusers"] = rng.random((confusers, channels, side, side), np.float32)
        file["board_uid"] = np.array([f"b{n % 2}" for n in numbers], h5py.string_dtype())
        file["blob_id"] = numbers // 2
    return path


def files_of(folder):
    """Everything in a folder, hidden files too."""
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def in_source_order(corpus):
    """(label, values, mask) for each patch of a corpus that was made from one array."""
    rows = {}
    for sample in corpus:
        numbers = [row for origin in sample.origins for row in origin.rows]
        for view, row in enumerate(numbers):
            rows[row] = sample.label, sample.patches[view], None if sample.mask is None else sample.mask[view]
    return [rows[row] for row in sorted(rows)]


def values_of(corpus):
    return np.stack([values for _, values, _ in in_source_order(corpus)])


def views_by_label(corpus, split=None):
    return {corpus.label(sample): int(corpus.views[sample]) for sample in corpus.identities(split)}


def assert_faithful(corpus, *sources, skipped=0):
    """The corpus is whole, and holds these sources and nothing else."""
    assert verify(corpus.path) == []
    results = [compare(corpus, source) for source in sources]
    assert [example for result in results for example in result.examples] == []
    assert sum(result.compared for result in results) == corpus.views.sum()
    assert sum(result.skipped for result in results) == skipped


def flip_bit(path, byte, bit=0):
    data = bytearray(path.read_bytes())
    data[byte] ^= 1 << bit
    path.write_bytes(data)


def run_ingest(*arguments, **settings):
    command = [sys.executable, "-m", "patchmill.ingest", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **settings)


def everything_in(corpus):
    """Every patch as stored, fetched in one gathering."""
    rows = corpus.gather(*corpus.locate(np.arange(corpus.views.sum())))
    return rows.pixels.tobytes(), rows.range.tobytes()
