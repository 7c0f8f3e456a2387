"""Writing array containers for tests, and reading a whole source back."""

from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
from h5py import h5a, h5d, h5o, h5p, h5s, h5t

from patchmill.ingest.base.labels import CONFUSER
from patchmill.ingest.sources import open_source
from patchmill.ingest.sources.source import BadRows, ReadOptions, Source

SAMPLES = Path(__file__).parent / "data" / "jld2"
CASES = Path(__file__).parent / "cases"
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
    with h5py.File(path, "w", userblock_size=512, libver=("v108", "latest")) as file:
        yield file
    with path.open("r+b") as file:
        file.write(b"HDF5-based Julia Data Format, version 0.2.0")


class Struct(dict):
    """A Julia struct's fields. A plain dict is a Julia Dict, and a list is a vector of references."""


class Typed(Struct):
    """A struct that JLD2 has named. One that is a field of another lies inside it, as an immutable one does."""

    def __init__(self, name, /, order=None, **fields):
        super().__init__(fields)
        self.name, self.order = name, order


def write_jld2(path, **values):
    """Lays values out as JLD2 does. Arrays are indexed as in Julia."""
    with julia_file(path) as file:
        for key, value in values.items():
            file[key] = _stored(file, value)
    return path


def _stored(file, value):
    # JLD2's nameless objects; HDF5 would delete them, so they are linked where no reader looks.
    hidden = file.require_group("_types")
    if isinstance(value, Struct):
        data, kind = _record(file, value)
        return hidden.create_dataset(str(len(hidden)), data=data, dtype=kind)
    if isinstance(value, dict):
        return _stored(file, Struct(kvvec=[Struct(first=key, second=item) for key, item in value.items()]))
    if isinstance(value, list):
        data = np.array([_stored(file, item).ref for item in value], h5py.ref_dtype)
    elif value is None:
        data = h5py.Empty("u1")
    else:
        data = value if isinstance(value, str) else np.asarray(value).T
    return hidden.create_dataset(str(len(hidden)), data=data)


def _record(file, struct):
    cells = {name: _cell(file, field) for name, field in struct.items()}
    dtype = [(name, getattr(kind, "dtype", kind)) for name, (_, kind) in cells.items()]
    data = np.array(tuple(cell for cell, _ in cells.values()), dtype)
    if not isinstance(struct, Typed):
        return data, data.dtype
    hidden = file["_types"]
    hidden[name := str(len(hidden))] = data.dtype
    kind = hidden[name]
    inline = {name: inner for name, (_, inner) in cells.items() if isinstance(inner, h5py.Datatype)}
    if inline:
        kind.attrs["field_names"] = list(inline)
        kind.attrs.create("field_types", [inner.ref for inner in inline.values()], dtype=h5py.ref_dtype)
    _name_type(hidden, kind, struct)
    return data, kind


def _name_type(hidden, kind, struct):
    """Its attribute holds the name, and references to the parameters. Here they all lead to a permutation."""
    order, compact = np.array(struct.order or [0]), h5p.create(h5p.DATASET_CREATE)
    compact.set_layout(h5d.COMPACT)
    stored = h5d.create(hidden.id, str(len(hidden)).encode(), h5t.STD_I64LE, h5s.create_simple(order.shape), compact)
    stored.write(h5s.ALL, h5s.ALL, order)
    name, parameters = np.array(struct.name + "\0", "S"), np.full(3, h5o.get_info(stored).addr, np.uint64)
    layout = h5t.create(h5t.COMPOUND, 24)
    layout.insert(b"name", 0, h5t.py_create(h5py.string_dtype(), logical=True))
    layout.insert(b"parameters", 8, h5t.vlen_create(h5t.STD_REF_OBJ))
    pointers = np.array((name.ctypes.data, 3, parameters.ctypes.data), "u8,u8,u8")
    h5a.create(kind.id, b"julia_type", layout, h5s.create(h5s.SCALAR)).write(pointers, layout)


def _cell(file, value):
    if isinstance(value, Typed):
        return _record(file, value)
    if isinstance(value, str):
        return value, h5py.string_dtype()
    if isinstance(value, int | float):
        return value, np.dtype(type(value))
    return _stored(file, value).ref, h5py.ref_dtype
