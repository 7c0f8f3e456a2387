import shutil

import h5py
import numpy as np
import pytest
from array_files import CASES, read
from numpy.testing import assert_array_equal
from scipy.io import loadmat

from patchmill.ingest.base.errors import PatchmillError

MATLAB = CASES / "matlab"
NAMES = [f"bé{n // 4}" for n in range(0, 80, 2)]


@pytest.mark.parametrize("name", ["v73.mat", "cell.mat"])
def test_patches_are_as_scipy_reads_the_older_format(name):
    rows, shown = read(MATLAB / name), loadmat(MATLAB / "v5.mat")
    assert_array_equal(rows.pixels, shown["patches"].transpose(2, 0, 1))
    assert rows.labels == [n // 4 + 1 for n in range(40)]


def variable(group, name, values, kind, **attributes):
    stored = group.create_dataset(name, data=np.asarray(values).T)
    stored.attrs.update(MATLAB_class=np.bytes_(kind), **attributes)
    return stored.ref


def codes(text):
    return np.frombuffer(text.encode("utf-16-le"), np.uint16)


@pytest.fixture
def unlabelled(tmp_path):
    with h5py.File(shutil.copy(MATLAB / "cell.mat", tmp_path), "r+") as file:
        del file["labels"]
        yield file


@pytest.mark.parametrize("form", ["char", "cellstr", "numbers"])
def test_labels_of_text_and_in_cells(unlabelled, form):
    labels = list(range(40)) if form == "numbers" else NAMES
    if form == "char":
        variable(unlabelled, "labels", [codes(name.ljust(6)) for name in labels], "char")
    else:
        values = [([[x]], "double") if form == "numbers" else ([codes(x)], "char") for x in labels]
        cells = [variable(unlabelled["#refs#"], f"label{n}", *value) for n, value in enumerate(values)]
        variable(unlabelled, "labels", np.array([cells], h5py.ref_dtype), "cell")
    variable(unlabelled, "confusers", np.zeros(2, np.uint64), "double", MATLAB_empty=1)
    unlabelled.flush()
    assert read(unlabelled.filename).labels == labels


def test_an_object_is_refused_by_name(unlabelled):
    variable(unlabelled, "labels", np.ones((1, 6), np.uint32), "categorical", MATLAB_object_decode=3)
    unlabelled.flush()
    with pytest.raises(PatchmillError, match=r"MATLAB categorical.*cellstr"):
        read(unlabelled.filename)
