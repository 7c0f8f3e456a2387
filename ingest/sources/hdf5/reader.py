"""JLD2, plain HDF5 and the `.tracks` layout."""

from pathlib import Path

from patchmill.ingest.sources.arrays.container import Container, source_of
from patchmill.ingest.sources.arrays.keys import Keys
from patchmill.ingest.sources.arrays.tree import Group, outline_of, walk
from patchmill.ingest.sources.hdf5.tracks import has_tracks, tracks_source
from patchmill.ingest.sources.hdf5.tree import read_tree
from patchmill.ingest.sources.source import ReadOptions, Source

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_JULIA_HEADERS = (b"HDF5-based Julia Data Format", b"Julia data file (HDF5)")

# The keys of a split, of a photo's or frame's file, and of a board's reference file.
_BLOB_KEYS = ({"board_uid", "blob_id"}, {"board_uids", "blob_ids"}, {"uid", "blob_ids"})


def recognises(path: Path) -> bool:
    if _is_jld2(path):
        return True
    with path.open("rb") as file:
        # The signature is at the start, or behind a user block of 512 bytes times a power of two.
        for offset in (0, *(512 << doubling for doubling in range(12))):
            file.seek(offset)
            if file.read(len(_SIGNATURE)) == _SIGNATURE:
                # A tar's first member also begins at 512.
                file.seek(257)
                return offset == 0 or file.read(5) != b"ustar"
    return False


def outline(path: Path) -> list[str]:
    return outline_of(read_tree(path))


def open_source(path: Path, options: ReadOptions) -> Source:
    root, jld2 = read_tree(path), _is_jld2(path)
    if has_tracks(root):
        tracks = Container(path=path, format="HDF5 tracks", root=root, julia=True, known_layout=True)
        return tracks_source(tracks, options)
    blobs = any(
        isinstance(node, Group) and any(keys <= node.members.keys() for keys in _BLOB_KEYS) for node in walk(root)
    )
    container = Container(
        path=path, format="JLD2" if jld2 else "HDF5", root=root, julia=jld2 or blobs, known_layout=blobs
    )
    return source_of(container, Keys(path, root, options).picks(), options)


def _is_jld2(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(64).startswith(_JULIA_HEADERS)
