"""A source loads the libraries of its own format, and no others."""

import subprocess
import sys

import numpy as np
import pytest
from array_files import patches, write_hdf5

from patchmill.ingest.sources import FOLDER_READERS
from patchmill.ingest.sources.formats import FILE_READERS


def modules_loaded_by(script):
    listed = subprocess.check_output([sys.executable, "-c", f"{script}\nimport sys; print(*sys.modules)"], text=True)
    return set(listed.split())


def test_no_reader_imports_torch():
    modules = [f"patchmill.ingest.sources.{name}" for name in FILE_READERS + FOLDER_READERS]
    assert "torch" not in modules_loaded_by(f"import {', '.join(modules)}")


@pytest.mark.parametrize(("name", "write"), [("a.h5", write_hdf5), ("a.npz", np.savez)])
def test_arrays_are_ingested_without_the_libraries_of_other_formats(tmp_path, name, write):
    write(tmp_path / name, patches=patches(4, 8, 8), labels=[1, 1, 2, 2])
    loaded = modules_loaded_by(f"from patchmill.ingest import ingest; ingest('{tmp_path / name}', '{tmp_path}/corpus')")
    assert not loaded & {"PIL", "tifffile", "pyarrow.parquet", "pyarrow.dataset"}
    assert ("h5py" in loaded) == (name == "a.h5")
