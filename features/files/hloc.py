"""hloc's file of features."""

import hashlib
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xxhash
from numpy.typing import NDArray

from patchmill.features.files.model_record import is_same_model
from patchmill.features.files.storage import (
    Item,
    Record,
    digest,
    noticing_damage,
    open_input,
)
from patchmill.features.pairs import Size
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.limits import MAX_DECODED_BYTES
from patchmill.ingest.base.progress import format_bytes
from patchmill.ingest.base.text import composed, natural_order, printable
from patchmill.ingest.photos.keypoints import Keypoints, keypoints_from
from patchmill.ingest.photos.reading import Photo
from patchmill.ingest.sources.image_files import has_image_suffix

FEATURE_ARRAYS = "keypoints", "scales", "oris", "descriptors", "image_size"
PHOTO = "patchmill_photo"
"""An attribute of a photo's group, with digests of its file and of its pixels."""
LARGEST = np.float32(2**31)


def features_item(file: str, photo: Photo, keypoints: Keypoints, descriptors: NDArray[Any], uncertainty: float) -> Item:
    """`file` is the digest of the photo's file. hloc's triangulation scales its threshold by the `uncertainty`."""
    return {
        "keypoints": keypoints[:, :2],
        "keypoints@uncertainty": float(uncertainty),
        "scales": keypoints[:, 2],
        "oris": keypoints[:, 3],
        "descriptors": descriptors.T,
        "image_size": np.array(photo.size),
        f"@{PHOTO}": np.array([file, _pixels_digest(photo)], "S"),
    }


def file_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


def _pixels_digest(photo: Photo) -> str:
    return digest(photo.pixels, photo.orientation)


class FeatureFile:
    """A group for each photo, under its path."""

    def __init__(self, path: Path) -> None:
        self.file, self.record, keys = open_input(path, "features", "describe")
        self.path, self.keys = path, set(keys)
        # A photo that has lost its arrays still counts, so that it is refused and not left out.
        names = {key.rpartition("/")[0] for key in self.keys if key.endswith(("/keypoints", "/descriptors"))}
        self.names = sorted(names.union(filter(has_image_suffix, self.keys)), key=natural_order)
        self._spelled = {composed(name): name for name in self.names}
        if not self.names:
            raise PatchmillError(f"{path} holds no keypoints in hloc's layout, which has a group for each photo")

    @property
    def has_scales(self) -> bool:
        return all(f"{name}/scales" in self.keys for name in self.names)

    @property
    def model(self) -> Record | None:
        """None in other programs' files, and in those of version 1."""
        model: Record = self.record.get("model", {})
        return model if "probes" in model else None

    def check_same_model(self, other: "FeatureFile") -> None:
        """A file that records no model is taken on trust."""
        if self.model and other.model and not is_same_model(self.model, other.model):
            raise PatchmillError(
                f"{self.path} and {other.path} hold the descriptors of different models or checkpoints "
                f"({self.model['name']} and {other.model['name']}), which cannot be matched; describe both with one"
            )

    def digest(self, name: str) -> str:
        """Of all that decides a photo's matches. It reads the arrays, so it shows what any program has changed."""
        points, size = self.points(name), self.size(name) if f"{name}/image_size" in self.keys else None
        return digest(points, self.descriptors(name, len(points)).T, size)

    def photo_digests(self, name: str) -> list[str]:
        """Those of the file and of the pixels that were described, or none if they are not recorded."""
        with noticing_damage(self.path):
            return [text.decode() for text in self.file[name].attrs.get(PHOTO, ())]

    def check_photo(self, name: str, file: Path, photo: Photo) -> None:
        """Refuse a `photo`, read from `file`, that is not the one described. New tags do not make it another."""
        recorded = self.photo_digests(name)
        is_other = bool(recorded) and _pixels_digest(photo) not in recorded and file_digest(file) not in recorded
        if is_other or (f"{name}/image_size" in self.keys and self.size(name) != photo.size):
            raise PatchmillError(
                f"{file} is not the photo that {self.path} describes as {name}; give the folder that was described, "
                "or run `patchmill describe` and `patchmill match` again"
            )

    def close(self) -> None:
        self.file.close()

    def find(self, name: str) -> str | None:
        """The file's own spelling of a photo's name."""
        return self._spelled.get(composed(printable(name)))

    def size(self, name: str) -> Size:
        width, height = map(int, self._array(name, "image_size", (2,)))
        if min(width, height) < 1:
            raise PatchmillError(f"{self.path} is damaged: no photo has the image_size {width, height} of {name}")
        return width, height

    def points(self, name: str) -> NDArray[np.float32]:
        return self._array(name, "keypoints", (None, 2)).astype(np.float32, copy=False)

    def uncertainty(self, name: str) -> float:
        with noticing_damage(self.path):
            return float(np.mean(self.file[name]["keypoints"].attrs.get("uncertainty", 1)))

    def descriptors(self, name: str, count: int) -> NDArray[Any]:
        return self._array(name, "descriptors", (None, count)).T

    def keypoints(self, name: str, photo: Photo, scale: float | None) -> Keypoints:
        """`scale` is the σ of keypoints that have none."""
        points, keys = self.points(name), [key for key in FEATURE_ARRAYS if f"{name}/{key}" in self.keys]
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

    def given(self, name: str) -> Item:
        """All that `keypoints` and `uncertainty` read."""
        shapes = {"keypoints": (None, 2), "scales": (None,), "oris": (None,), "image_size": (2,)}
        arrays = {key: self._array(name, key, shape) for key, shape in shapes.items() if f"{name}/{key}" in self.keys}
        return arrays | {"keypoints": self.points(name), "uncertainty": self.uncertainty(name)}

    def _array(self, name: str, key: str, shape: tuple[int | None, ...]) -> NDArray[Any]:
        what = f"{self.path}: the {key} of {name}"
        with noticing_damage(self.path):
            found = self.file[name][key] if f"{name}/{key}" in self.keys else None
            if not isinstance(found, h5py.Dataset) or found.dtype.kind not in "bfiu":
                raise PatchmillError(f"{self.path} is incomplete or damaged: {name} has no {key}")
            sides = zip(shape, found.shape, strict=False)
            if found.ndim != len(shape) or any(wanted not in (None, own) for wanted, own in sides):
                wanted = ", ".join("any" if side is None else str(side) for side in shape)
                raise PatchmillError(f"{what} have the shape {found.shape}, not ({wanted})")
            if found.nbytes > max(MAX_DECODED_BYTES, self.file.id.get_filesize()):
                raise PatchmillError(f"{what} would take {format_bytes(found.nbytes)}; the file must be damaged")
            if found.size and not found.id.get_storage_size():  # HDF5 would give zeros
                raise PatchmillError(f"{what} were never written; the file is incomplete or damaged")
            values: NDArray[Any] = found[()]
        with np.errstate(invalid="ignore"):
            if not (abs(values) < LARGEST).all():
                raise PatchmillError(f"{what} are not all finite, or are far too large; the file may be damaged")
        return values
