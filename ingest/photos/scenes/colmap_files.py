"""A COLMAP model's files, binary or text.

They have no checksums, and COLMAP's own reader trusts every count in them: on a file that is cut short it invents
records until the memory is gone. So they are read here, and checked against each other.
"""

import os
import struct
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.text import read_text
from patchmill.ingest.photos.colmap_library import pycolmap

Floats = NDArray[np.float64]
Record = TypeVar("Record")

STEMS = "cameras", "images", "points3D"
OBSERVATION = np.dtype([("x", "<f8"), ("y", "<f8"), ("id", "<i8")])
TRACK_ELEMENT = np.dtype([("image", "<u4"), ("observation", "<u4")])
ENUMS = {"CAMERA": 0, "IMU": 1} | {name: int(model) for name, model in pycolmap.CameraModelId.__members__.items()}
"""What a text file spells out."""


class Image(NamedTuple):
    """A photo's camera and pose, and the 3-D points that it sees, in the order of their ids."""

    name: str
    camera: pycolmap.Camera
    pose: pycolmap.Rigid3d
    """From the world to the camera."""
    ids: NDArray[np.int64]
    pixels: Floats
    places: Floats
    """In the world."""


def read_model(folder: Path) -> list[Image]:
    """In the order of their names."""
    form = max(("bin", "txt"), key=lambda form: sum((folder / f"{stem}.{form}").exists() for stem in STEMS))

    def read(stem: str, record: Callable[[_Fields], Record]) -> list[Record]:
        file = folder / f"{stem}.{form}"
        if not file.is_file():
            if stem in STEMS:
                raise _damaged(folder, f"{file.name} is missing")
            return []
        try:
            fields = _Binary(file) if form == "bin" else _Text(file)
            return [record(fields) for _ in fields.records()]
        except (struct.error, ValueError, TypeError, OverflowError) as error:
            raise _damaged(folder, f"{file.name} is cut short, or holds what COLMAP does not write") from error

    cameras, images, points = dict(read("cameras", _camera)), read("images", _image), read("points3D", _point)
    rigs, frames = set(read("rigs", _rig)), read("frames", _frame)
    framed = {image for rig, members in frames if rig in rigs for image in members}
    points.sort()
    ids, places = np.array([point[0] for point in points]), np.reshape([point[1:4] for point in points], (-1, 3))
    found = []
    for number, camera, name, pose, seen in images:
        if (rigs or frames) and number not in framed:
            raise _damaged(folder, f"rigs.{form} or frames.{form} lacks the photo {name[:200]}")
        if camera not in cameras:
            raise _damaged(folder, f"cameras.{form} lacks the camera of {name[:200]}")
        seen = seen[np.unique(seen["id"], return_index=True)[1]]
        rows = np.searchsorted(ids, seen["id"])
        if (rows == len(ids)).any() or (ids[rows] != seen["id"]).any():
            raise _damaged(folder, f"points3D.{form} lacks points that {name[:200]} sees")
        found.append(Image(name, cameras[camera], pose, seen["id"], np.stack([seen["x"], seen["y"]], 1), places[rows]))
    observed = sum(len(image[-1]) for image in images)
    if (observed or not images) and observed < sum(point[-1] for point in points):  # converters may write only poses
        raise _damaged(folder, f"images.{form} lacks observations that points3D.{form} lists")
    return sorted(found, key=lambda image: image.name)


def _damaged(folder: Path, fault: str) -> PatchmillError:
    return PatchmillError(f"the COLMAP model {folder} is incomplete or damaged: {fault}; copy or export it again")


class _Binary:
    def __init__(self, file: Path) -> None:
        self._data, self._at = file.read_bytes(), 0

    def records(self) -> Iterator[object]:
        yield from range(*self.numbers("Q"))
        if self._at != len(self._data):
            raise ValueError("bytes are left over")

    def numbers(self, layout: str) -> tuple[Any, ...]:
        start, self._at = self._at, self._at + struct.calcsize(f"<{layout}")
        return struct.unpack_from(f"<{layout}", self._data, start)

    def name(self) -> str:
        start, self._at = self._at, self._data.index(0, self._at) + 1
        return os.fsdecode(self._data[start : self._at - 1])

    def table(self, row: np.dtype[np.void]) -> NDArray[np.void]:
        (count,) = self.numbers("Q")
        start, self._at = self._at, self._at + count * row.itemsize
        return np.frombuffer(self._data, row, count, start)

    def skip_table(self, row: np.dtype[np.void]) -> int:
        return len(self.table(row))


class _Text:
    """A record is a line. A name ends its line, and a table fills the rest of one."""

    def __init__(self, file: Path) -> None:
        self._lines, self._rest = iter(read_text(file).splitlines()), ""

    def records(self) -> Iterator[object]:
        for line in map(str.strip, self._lines):
            if line and not line.startswith("#"):
                self._rest = line
                yield line
                if self._rest:
                    raise ValueError("words are left over")

    def numbers(self, layout: str) -> tuple[Any, ...]:
        words = self._rest.split(maxsplit=len(layout))
        self._rest = words.pop() if len(words) > len(layout) else ""
        pairs = zip(layout, words, strict=True)
        return tuple(float(word) if kind == "d" else int(float(ENUMS.get(word, word))) for kind, word in pairs)

    def name(self) -> str:
        name, self._rest = self._rest.strip(), next(self._lines, "")
        return name

    def table(self, row: np.dtype[np.void]) -> NDArray[np.void]:
        columns, self._rest = np.array(self._rest.split(), float).reshape(-1, len(row.descr)).T, ""
        columns[~(abs(columns) < 2**63)] = -1  # some programs write it unsigned
        return np.asarray(np.rec.fromarrays(list(columns), dtype=row))

    def skip_table(self, row: np.dtype[np.void]) -> int:
        words, self._rest = self._rest.split(), ""
        return len(words) // len(row.descr)


_Fields = _Binary | _Text


@cache
def _parameter_count(model: int) -> int:
    return len(pycolmap.Camera.create_from_model_id(0, pycolmap.CameraModelId(model), 1, 1, 1).params)


def _camera(fields: _Fields) -> tuple[int, pycolmap.Camera]:
    number, model, width, height = fields.numbers("IiQQ")
    params = fields.numbers("d" * _parameter_count(model))
    if not width * height:
        raise ValueError("it has no pixels")
    return number, pycolmap.Camera(model=pycolmap.CameraModelId(model), width=width, height=height, params=params)


def _image(fields: _Fields) -> tuple[int, int, str, pycolmap.Rigid3d, NDArray[np.void]]:
    number, w, x, y, z, *translation, camera = fields.numbers("IdddddddI")
    name, seen = fields.name(), fields.table(OBSERVATION)
    rotation = pycolmap.Rotation3d(np.array([x, y, z, w]))
    rotation.normalize()
    return number, camera, name, pycolmap.Rigid3d(rotation, np.array(translation)), seen[seen["id"] >= 0]


def _point(fields: _Fields) -> tuple[Any, ...]:
    """Its id, its place, and the length of its track."""
    return *fields.numbers("qdddBBBd")[:4], fields.skip_table(TRACK_ELEMENT)


def _rig(fields: _Fields) -> int:
    number, sensors = fields.numbers("II")
    for sensor in range(sensors):
        fields.numbers("iI")
        if sensor and fields.numbers("B")[0]:
            fields.numbers("ddddddd")
    return int(number)


def _frame(fields: _Fields) -> tuple[int, list[int]]:
    """Its rig and its images. Their poses are in the file of images too."""
    _, rig, *_, members = fields.numbers("IIdddddddI")
    return rig, [fields.numbers("iIQ")[-1] for _ in range(members)]
