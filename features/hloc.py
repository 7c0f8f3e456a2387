"""hloc's files: features, lists of pairs, and matches."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from patchmill.features.neighbours import Matches
from patchmill.features.outputs import check_output
from patchmill.ingest.base.durable import atomic_path
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.text import composed, natural_order, printable, read_text, some_of
from patchmill.ingest.photos.keypoints import Keypoints, keypoints_from
from patchmill.ingest.photos.reading import Photo

Size = tuple[int, int]


@contextmanager
def writing(path: Path, key: str, *others: Path | None) -> Iterator[h5py.File]:
    """It replaces only a file of its own kind, whose groups have `key`, and none of the `others`."""

    def has_key(path: Path) -> object:
        with h5py.File(path, locking=False) as file:
            return file.visit(lambda name: name.endswith(f"/{key}") or None)

    check_output(path, has_key, *others)
    with atomic_path(path) as partial, h5py.File(partial, "w", locking=False) as file:
        yield file


def write_features(file: h5py.File, name: str, size: Size, keypoints: Keypoints, descriptors: NDArray[Any]) -> None:
    group = file.create_group(printable(name))
    group["keypoints"], group["scales"], group["oris"] = keypoints[:, :2], keypoints[:, 2], keypoints[:, 3]
    group["descriptors"], group["image_size"] = descriptors.T, size
    group["keypoints"].attrs["uncertainty"] = 1.0  # in pixels; hloc's triangulation scales its threshold by it


def write_matches(file: h5py.File, names: tuple[str, str], first_keypoints: int, matches: Matches) -> None:
    if (key := "/".join(name.replace("/", "-") for name in names)) in file:
        raise PatchmillError(f"two pairs would be called {key}, as hloc writes - for / in a name; rename a photo")
    partners, scores = np.full(first_keypoints, -1, np.int32), np.zeros(first_keypoints, np.float32)
    first, second = matches.pairs.T
    partners[first], scores[first] = second, (matches.similarities + 1) / 2
    file[f"{key}/matches0"], file[f"{key}/matching_scores0"] = partners, scores


class FeatureFile:
    """A group for each photo, under its path."""

    def __init__(self, path: Path) -> None:
        path.stat()
        try:
            self.path, self.file = path, h5py.File(path, locking=False)
        except OSError as error:
            raise PatchmillError(f"{path} is not a whole HDF5 file, as `patchmill describe` and hloc write") from error
        keys: list[str] = []
        self.file.visit(keys.append)
        self.names = sorted(
            (key.removesuffix("/keypoints") for key in keys if key.endswith("/keypoints")), key=natural_order
        )
        self._spelled = {composed(name): name for name in self.names}
        if not self.names:
            raise PatchmillError(f"{path} holds no keypoints in hloc's layout, which has a group for each photo")

    def close(self) -> None:
        self.file.close()

    def find(self, name: str) -> str | None:
        """The file's own spelling of a photo's name."""
        return self._spelled.get(composed(printable(name)))

    def size(self, name: str) -> Size:
        width, height = self._array(name, "image_size", (2,)).astype(int).tolist()
        return width, height

    def points(self, name: str) -> NDArray[np.float32]:
        return self._array(name, "keypoints", (None, 2))

    def descriptors(self, name: str, count: int) -> NDArray[np.float32]:
        return self._array(name, "descriptors", (None, count)).T

    def keypoints(self, name: str, photo: Photo, scale: float | None) -> Keypoints:
        """`scale` is the σ of keypoints that have none."""
        points, keys = self.points(name), self.file[name]
        if "image_size" in keys and self.size(name) != photo.size:
            raise PatchmillError(
                f"{self.path}: the keypoints of {name} are for a width and height of {self.size(name)}; they must be "
                f"for {photo.size}, its full size before any EXIF rotation"
            )
        if scale is None and "scales" not in keys:
            raise PatchmillError(f"{self.path}: the keypoints of {name} have no scales; give them one, like --scale 2")
        scales = self._array(name, "scales", (len(points),)) if "scales" in keys else np.full(len(points), scale)
        if "oris" in keys:
            return keypoints_from(np.column_stack([points, scales, self._array(name, "oris", (len(points),))]))
        return photo.with_upright_angles(keypoints_from(np.column_stack([points, scales])))

    def _array(self, name: str, key: str, shape: tuple[int | None, ...]) -> NDArray[np.float32]:
        found = self.file[name].get(key)
        if not isinstance(found, h5py.Dataset) or found.dtype.kind not in "fiu":
            raise PatchmillError(f"{self.path}: {name} has no {key}")
        sides = zip(shape, found.shape, strict=False)
        if found.ndim != len(shape) or any(wanted not in (None, own) for wanted, own in sides):
            wanted = ", ".join("any" if side is None else str(side) for side in shape)
            raise PatchmillError(f"{self.path}: the {key} of {name} have the shape {found.shape}, not ({wanted})")
        if not np.isfinite(values := np.asarray(found, np.float32)).all():
            raise PatchmillError(f"{self.path}: the {key} of {name} are not all finite")
        return values


def read_pairs(path: Path, features: FeatureFile) -> list[tuple[str, str]]:
    """Two names a line. A name may hold spaces, so a line is split wherever that gives two known ones."""
    pairs: dict[frozenset[str], tuple[str, str]] = {}
    for number, line in enumerate(map(str.strip, read_text(path).splitlines()), 1):
        halves = ((line[: gap.start()], line[gap.end() :]) for gap in re.finditer(r"\s+", line))
        named = ((features.find(first), features.find(second)) for first, second in halves)
        readings = [(first, second) for first, second in named if first and second]
        if len(readings) == 1:
            pairs.setdefault(frozenset(readings[0]), readings[0])
        elif readings or (line and not line.startswith("#")):
            raise PatchmillError(
                f"{path}, line {number}: {line!r} must split at just one space into two of {some_of(features.names)}"
            )
    return [pair for both, pair in pairs.items() if len(both) == 2]
