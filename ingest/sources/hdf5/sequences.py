"""What each sequence of a `.tracks` file declares: its board, whether it holds references, its geometry and angles."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import DamagedSourceError, PatchmillError
from patchmill.ingest.base.names import composed, printable
from patchmill.ingest.sources.arrays.tree import Array, Group, Node, ReadError, listed
from patchmill.ingest.sources.hdf5.headers import ATTRIBUTE, header_of
from patchmill.ingest.sources.hdf5.objects import OpenFile, hdf5_errors
from patchmill.ingest.sources.hdf5.values import OpenGroup, Value
from patchmill.ingest.sources.source import Labels, Part

PATCH_TYPES = {"logpolar": "log-polar", "cartesian": "cartesian", "original": "original"}
ANGLE_KEYS = ("frame_id", "homography_frame_ids", "view_angles")


@dataclass(frozen=True)
class TrackSequence:
    name: str
    tracks: Group | None
    is_anchor: bool | None
    """None where the attribute is absent, as in old files."""
    patch_type: str | None
    scale: float | None

    @property
    def board(self) -> str | None:
        """References are named UID, and tracks MEDIA_UID."""
        _, underscore, uid = self.name.rpartition("_")
        return composed(printable(uid)) if uid and (underscore or self.is_anchor) else None

    def described(self, part: Part, *, with_board: bool) -> Part:
        """One of this sequence's arrays, with what the sequence says of it."""
        part = replace(part, patch_type=self.patch_type, scale=self.scale)
        if with_board and self.board is not None:
            part = replace(part, boards=Labels([self.board], np.broadcast_to(np.int32(0), part.rows)))
        if self.tracks is None or not part.key.startswith(f"{self.tracks.key}/"):
            return part
        return replace(part, is_reference=True) if self.is_anchor else _with_angles(part, self.tracks)


def read_sequences(file: OpenFile, groups: list[Group]) -> dict[str, TrackSequence]:
    with hdf5_errors():
        stored = file.member(file.root, "sequences")
        return {group.name: _sequence(file, file.member(stored, group.name), group) for group in groups}


def _sequence(file: OpenFile, stored: Value, group: Group) -> TrackSequence:
    def refusal(name: str, expected: str) -> PatchmillError:
        return PatchmillError(f"{file.raw.path}, {group.key}: {name} is {said[name]!r:.60}; save it as {expected}")

    said, tracks = _attributes(file, stored, ["is_anchor"]), group.members.get("tracks")
    if isinstance(tracks, Group):
        said |= _attributes(file, file.member(stored, "tracks"), ["patch_type", "scale"])
    is_anchor, patch_type, scale = map(said.get, ("is_anchor", "patch_type", "scale"))
    if is_anchor not in (None, 0, 1):
        raise refusal("is_anchor", "1 for references, or else 0")
    if patch_type not in (None, *PATCH_TYPES):
        raise refusal("patch_type", f"one of {', '.join(PATCH_TYPES)}")
    if scale is not None and not (isinstance(scale, int | float) and 0 < scale < math.inf):
        raise refusal("scale", "the outer radius in blob sigmas")
    return TrackSequence(
        name=group.name,
        tracks=tracks if isinstance(tracks, Group) else None,
        is_anchor=None if is_anchor is None else bool(is_anchor),
        patch_type=None if patch_type is None else PATCH_TYPES[patch_type],
        scale=None if scale is None else float(scale),
    )


def _attributes(file: OpenFile, group: Value, names: list[str]) -> dict[str, Any]:
    """Those of `names` that the group has. One number or string comes as Python's own, however it was stored."""
    if not isinstance(group, OpenGroup):
        return {}
    stored, found = h5py.Group(group.id).attrs, {}
    for name in [name for name in names if name in stored]:
        if stored.get_id(name).dtype.hasobject:
            file.heaps.check_header(header_of(group.id), ATTRIBUTE)
        values = np.asarray(stored[name])
        value = values.item() if values.size == 1 else tuple(values.ravel().tolist())
        found[name] = value.decode(errors="backslashreplace") if isinstance(value, bytes) else value
    return found


def _with_angles(part: Part, tracks: Group) -> Part:
    """Each patch names its frame, and a table in any order gives each frame's angle."""
    if absent := [key for key in ANGLE_KEYS if key not in tracks.members]:
        warning = f"some sequences have view_angles but no {' or '.join(absent)}, so their angles are unknown"
        return part if "view_angles" in absent else replace(part, warnings=[*part.warnings, warning])
    nodes = [tracks.members[key] for key in ANGLE_KEYS]
    frames, known, angles = (_numbers(part.file, node) for node in nodes)
    if (len(frames), len(known)) != (part.rows, len(angles)):
        raise PatchmillError(
            f"{part.file}: {listed(nodes)} do not give a frame for each of {part.rows:,} patches and an angle for "
            "each frame; save the file again"
        )
    angles = angles.astype(np.float32)
    wrong = angles[(angles < 0) | (angles > np.float32(np.pi / 2))]
    if len(wrong):
        raise PatchmillError(f"{part.file}: {nodes[2].key} holds {wrong[0]:g}; save angles in radians, from 0 to π/2")
    distinct, first, inverse = np.unique(known, return_index=True, return_inverse=True)
    if not np.array_equal(angles[first][inverse], angles, equal_nan=True):
        raise PatchmillError(f"{part.file}: {nodes[1].key} lists a frame twice, with two angles; save the file again")

    found, of_rows = np.isin(frames, distinct), np.full(part.rows, np.nan, np.float32)
    of_rows[found] = angles[first][np.searchsorted(distinct, frames[found])]
    warning = "some patches name a frame that homography_frame_ids lacks, so their angles are unknown"
    return replace(part, angles=of_rows, warnings=part.warnings if found.all() else [*part.warnings, warning])


def _numbers(path: Path, node: Node) -> NDArray[Any]:
    if not isinstance(node, Array) or node.dtype.kind not in "uif":
        raise DamagedSourceError(f"{path}: {listed([node])} should be a vector of numbers; copy or save it again")
    try:
        return np.concatenate([np.empty(0, node.dtype), *map(np.ravel, node.slices())])
    except (ReadError, OSError) as error:
        raise DamagedSourceError(f"{path}, {node.key} cannot be read: {error}; copy or save it again") from error
