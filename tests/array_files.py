"""Writing array containers for tests, and reading a whole source back."""

from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from patchmill.ingest.sources import open_source
from patchmill.ingest.sources.source import CONFUSER, BadRows, ReadOptions, Source

SAMPLES = Path(__file__).parent / "data" / "jld2"
SHARED = Path(__file__).parents[2] / "shared" / "jld2"


def patches(*shape, seed=0, dtype=np.float32):
    values = np.random.default_rng(seed).random(shape)
    return (values * 255).astype(dtype) if dtype == np.uint8 else values.astype(dtype)


@dataclass
class Rows:
    """Every row of a source. A bad row's pixels are None, and so is a confuser's label."""

    source: Source
    pixels: list
    masks: list
    labels: list
    reasons: list

    @property
    def reading(self):
        return "\n".join(self.source.reading)

    @property
    def bad(self):
        return [row for row, pixels in enumerate(self.pixels) if pixels is None]


def read(path, start=0, **options):
    rows = Rows(open_source(path, ReadOptions(**options)), [], [], [], [])
    for part in rows.source.parts:
        before = len(rows.pixels)
        for block in part.read(start):
            assert len(block) > 0
            bad = isinstance(block, BadRows)
            rows.pixels += [None] * len(block) if bad else list(block.pixels)
            rows.masks += [None] * len(block) if bad or block.mask is None else list(block.mask)
            rows.reasons += [block.reason] if bad else []
        assert len(rows.pixels) - before == max(0, part.rows - start)
        if part.labels is not None:
            assert len(part.labels.codes) == part.rows
            rows.labels += [None if code == CONFUSER else part.labels.values[code] for code in part.labels.codes]
    return rows


def assert_resumes(path, **options):
    """Reading from any row gives the tail of reading from the first."""
    for part in open_source(path, ReadOptions(**options)).parts:
        whole = [patch for block in part.read(0) for patch in block.pixels]
        for start in range(1, part.rows + 1):
            tail = [patch for block in part.read(start) for patch in block.pixels]
            np.testing.assert_array_equal(tail, whole[start:])


def write_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        for key, values in arrays.items():
            file[key] = values
    return path


@contextmanager
def julia_file(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        yield file
    with path.open("r+b") as file:
        file.write(b"HDF5-based Julia Data Format, version 0.2.0")


class Struct(dict):
    """A Julia struct's fields. A plain dict is a Julia Dict, and a list is a vector of references."""


def write_jld2(path, **values):
    """Lays values out as JLD2 does. Arrays are indexed as in Julia."""
    with julia_file(path) as file:
        for key, value in values.items():
            file[key] = _stored(file, value)
    return path


def _stored(file, value):
    if isinstance(value, Struct):
        cells = {name: _cell(file, field) for name, field in value.items()}
        data = np.array(tuple(cell for cell, _ in cells.values()), [(name, kind) for name, (_, kind) in cells.items()])
    elif isinstance(value, dict):
        return _stored(file, Struct(kvvec=[Struct(first=key, second=item) for key, item in value.items()]))
    elif isinstance(value, list):
        data = np.array([_stored(file, item).ref for item in value], h5py.ref_dtype)
    elif value is None:
        data = h5py.Empty("u1")
    else:
        data = value if isinstance(value, str) else np.asarray(value).T
    # JLD2's nameless objects; HDF5 would delete them, so they are linked where no reader looks.
    hidden = file.require_group("_types")
    return hidden.create_dataset(str(len(hidden)), data=data)


def _cell(file, value):
    if isinstance(value, str):
        return value, h5py.string_dtype()
    if isinstance(value, int | float):
        return value, type(value)
    return _stored(file, value).ref, h5py.ref_dtype
