"""The `.tracks` layout.

Under /sequences/NAME, `tracks` has `patches`, `masks` and `track_id`, and `untracked` has `patches` and `masks`.
A file with the attribute `is_anchor` has global track ids, and its sequences are named after their boards.
"""

import math
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import AmbiguousSourceError, DamagedSourceError, PatchmillError
from patchmill.ingest.base.text import composed, printable, some_of
from patchmill.ingest.sources.arrays.container import source_of
from patchmill.ingest.sources.arrays.keys import Keys, Pick
from patchmill.ingest.sources.arrays.tree import Array, Group, Node, ReadError, Unreadable, listed
from patchmill.ingest.sources.hdf5.headers import ATTRIBUTE, header_of
from patchmill.ingest.sources.hdf5.objects import OpenFile, hdf5_errors
from patchmill.ingest.sources.hdf5.values import OpenGroup, Value
from patchmill.ingest.sources.labels.values import prefixed
from patchmill.ingest.sources.source import Labels, Part, ReadOptions, Source

PATCH_TYPES = {"logpolar": "log-polar", "cartesian": "cartesian", "original": "original"}
ANGLE_KEYS = ("frame_id", "homography_frame_ids", "view_angles")

# What each reading of the track ids means. Nothing in an old file shows whether the next one goes on counting.
_SCOPES = {
    "global": "global, so an equal id in two sequences or files is one identity",
    "per-sequence": "per sequence, so an identity is (sequence, track_id)",
    "restarting": "THEY RESTART AT 1 IN EVERY SEQUENCE, as in old files, so an identity is (sequence, track_id)",
    "per-file": "none recurs across sequences; an equal id in another file is another identity",
}


def has_tracks(root: Group) -> bool:
    return any(isinstance(node, Group) and {"tracks", "untracked"} & node.members.keys() for node in _sequences(root))


def tracks_source(file: OpenFile, root: Group, options: ReadOptions) -> Source:
    keys = Keys(file.raw.path, root, replace(options, labels_key=options.labels_key or ("track_id",)))
    picks = _picks(root, keys) if options.patches_key is None else keys.picks()
    # A sequence that happens to be called `test` is not a split.
    source = source_of(keys, [replace(pick, split=None) for pick in picks], "HDF5 tracks", julia=True, blobs=True)
    sequences = {node.key: (node, _declarations(file, node)) for node in _sequences(root) if isinstance(node, Group)}
    declares_ids = any("is_anchor" in said for _, said in sequences.values())
    scope = options.track_ids or ("global" if declares_ids else _scope_of_old_file(source))
    parts = []
    for part in source.parts:
        steps = part.key.split("/")
        if sequence := sequences.get("/".join(steps[:2])):
            part = _described(part, *sequence, with_board=declares_ids)
        if scope in ("per-sequence", "restarting") and len(steps) > 1:
            part = prefixed(part, steps[1])
        elif scope == "global" and not options.labels_key:
            part = replace(prefixed(part, str(part.boards.values[0])) if part.boards else part, global_ids=True)
        parts.append(part)
    return replace(
        source,
        parts=parts,
        reading=[*source.reading, *_account(parts), f"track ids: {_SCOPES[scope]} (--track-ids global|per-sequence)"],
        log_polar=all(part.patch_type in (None, "log-polar") for part in parts),
        local_labels=source.local_labels or scope != "global",
    )


def _scope_of_old_file(source: Source) -> str:
    ids = [set(part.labels.values) for part in source.parts if part.labels is not None and part.labels.values]
    counts = Counter(track for sequence in ids for track in sequence)
    recurring = [track for track, count in counts.items() if count > 1]
    if not recurring:
        return "per-file"
    if all(1 in sequence for sequence in ids):
        return "restarting"
    raise AmbiguousSourceError(
        f"{source.path}: {len(recurring):,} track ids, such as {recurring[0]}, occur in more than one sequence. "
        "Say --track-ids global if an equal id is the same blob, or --track-ids per-sequence if it is not"
    )


def _sequences(root: Group) -> list[Node]:
    sequences = root.members.get("sequences")
    return list(sequences.members.values()) if isinstance(sequences, Group) else []


def _picks(root: Group, keys: Keys) -> list[Pick]:
    def patches(kind: str) -> list[Node]:
        found = (_inside(_inside(sequence, kind), "patches") for sequence in _sequences(root))
        return [node for node in found if node is not None]

    confusers = patches("untracked") if keys.options.confusers_key is None else keys.confusers(root)
    return [keys.pick(node) for node in patches("tracks")] + [keys.pick_of_confusers(node) for node in confusers]


def _inside(node: Node | None, name: str) -> Node | None:
    """A group's member. An unreadable group stands for what it may hide."""
    if isinstance(node, Group):
        return node.members.get(name)
    return node if isinstance(node, Unreadable) else None


def _account(parts: list[Part]) -> list[str]:
    boards = sorted({str(part.boards.values[0]) for part in parts if part.boards})
    lines = [f"boards: {some_of(boards, 60) or 'none'}, by the sequences' names (--val-boards)"]
    for patch_type, scale in dict.fromkeys((part.patch_type, part.scale) for part in parts):
        if patch_type or scale:
            extent = f" out to {scale:g} sigmas" if scale else ""
            lines.append(f"geometry: {patch_type or 'patches'}{extent}, as declared")
    return lines


def _declarations(file: OpenFile, sequence: Group) -> dict[str, Any]:
    """Those of `is_anchor`, `patch_type` and `scale` that a sequence has. Old files have none."""

    def refusal(name: str, expected: str) -> PatchmillError:
        return PatchmillError(f"{file.raw.path}, {sequence.key}: {name} is {said[name]!r:.60}; save it as {expected}")

    with hdf5_errors():
        stored = file.member(file.member(file.root, "sequences"), sequence.name)
        said = _attributes(file, stored, ["is_anchor"])
        if isinstance(sequence.members.get("tracks"), Group):
            said |= _attributes(file, file.member(stored, "tracks"), ["patch_type", "scale"])
    if said.get("is_anchor") not in (None, 0, 1):
        raise refusal("is_anchor", "1 for references, or else 0")
    if said.get("patch_type") not in (None, *PATCH_TYPES):
        raise refusal("patch_type", f"one of {', '.join(PATCH_TYPES)}")
    if "scale" in said and not (isinstance(said["scale"], int | float) and 0 < said["scale"] < math.inf):
        raise refusal("scale", "the outer radius in blob sigmas")
    return said


def _described(part: Part, sequence: Group, said: dict[str, Any], with_board: bool) -> Part:
    """One of a sequence's arrays, with what the sequence says of it."""
    scale = float(said["scale"]) if "scale" in said else None
    part = replace(part, patch_type=PATCH_TYPES.get(said.get("patch_type", "")), scale=scale)
    _, underscore, uid = sequence.name.rpartition("_")  # references are named UID, and tracks MEDIA_UID
    if with_board and uid and (underscore or said.get("is_anchor")):
        part = replace(part, boards=Labels([composed(printable(uid))], np.broadcast_to(np.int32(0), part.rows)))
    tracks = sequence.members.get("tracks")
    if not isinstance(tracks, Group) or not part.key.startswith(f"{tracks.key}/"):
        return part
    return replace(part, is_reference=True) if said.get("is_anchor") else _with_angles(part, tracks)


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
