"""A group's attributes."""

from collections.abc import Sequence

import h5py
import numpy as np
from h5py import h5o

from patchmill.ingest.sources.hdf5.headers import ATTRIBUTE, version_1_messages
from patchmill.ingest.sources.hdf5.objects import OpenFile
from patchmill.ingest.sources.hdf5.values import OpenGroup, Value


def attributes(file: OpenFile, group: Value, names: Sequence[str]) -> dict[str, object]:
    """Those of `names` that the group has. One number or string comes as Python's own, however it was stored."""
    if not isinstance(group, OpenGroup):
        return {}
    stored = h5py.Group(group.id).attrs
    names = [name for name in names if name in stored]
    if any(stored.get_id(name).dtype.hasobject for name in names):
        for message in version_1_messages(file.heaps.file, file.base, h5o.get_info(group.id).addr, ATTRIBUTE):
            file.heaps.check_struct(message)
    return {name: _plain(stored[name]) for name in names}


def _plain(stored: object) -> object:
    values = np.asarray(stored)
    value = values.item() if values.size == 1 else tuple(values.ravel().tolist())
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value
