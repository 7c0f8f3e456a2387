"""The values in a MATLAB 7.3 file as MATLAB shows them. Its axes are stored reversed, as Julia's are."""

import h5py
import numpy as np

from patchmill.ingest.sources.arrays.tree import ReadError
from patchmill.ingest.sources.hdf5.objects import OpenFile
from patchmill.ingest.sources.hdf5.values import OpenGroup, Scalar, Value, View, held


def shown(file: OpenFile, value: Value) -> Value:
    """MATLAB has only matrices: a vector is a row or a column, a number is 1×1, and text is UTF-16 codes."""
    if isinstance(value, Scalar):
        return value
    attributes = (h5py.Group if isinstance(value, OpenGroup) else h5py.Dataset)(value.id).attrs
    kind = np.bytes_(attributes.get("MATLAB_class", b"")).decode()
    if "MATLAB_object_decode" in attributes or "MATLAB_sparse" in attributes:
        what = "sparse matrix" if "MATLAB_sparse" in attributes else kind
        raise ReadError(
            f"it is a MATLAB {what}, whose values only MATLAB can work out; "
            "save it as numbers (double, full) or as text (cellstr)"
        )
    if attributes.get("MATLAB_empty"):  # then the array holds its own shape
        return Scalar(None)
    if isinstance(value, OpenGroup) or len(value.shape) != 2:
        return value
    if kind == "char":
        rows = file.datasets.whole(value).astype("<u2").T
        texts = [row.tobytes().decode("utf-16-le", "replace").rstrip(" \0").encode() for row in rows]
        return Scalar(texts[0]) if len(texts) == 1 else held(np.array(texts, object))
    if value.shape == (1, 1) and kind != "cell":
        return Scalar(file.datasets.whole(value)[0, 0], value.id)
    if 1 in value.shape:
        return View.of(value).transposed([0, 1] if value.shape[0] == 1 else [1, 0]).indexed([0]).dataset()
    return value
