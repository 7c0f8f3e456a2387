"""JLD2, MATLAB 7.3, plain HDF5 and the `.tracks` layout."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from patchmill.ingest.base.errors import DamagedSourceError
from patchmill.ingest.sources.arrays.columns import flat_column
from patchmill.ingest.sources.arrays.container import source_of
from patchmill.ingest.sources.arrays.keys import Keys
from patchmill.ingest.sources.arrays.tree import Array, Group, ReadError, outline_of, walk
from patchmill.ingest.sources.hdf5.objects import OpenFile
from patchmill.ingest.sources.hdf5.opening import format_of, opened
from patchmill.ingest.sources.hdf5.tracks import has_tracks, tracks_source
from patchmill.ingest.sources.hdf5.tree import read_tree
from patchmill.ingest.sources.labels.values import label_rows
from patchmill.ingest.sources.source import Part, ReadOptions, Source

_SIGNATURE = b"\x89HDF\r\n\x1a\n"

# The keys of a split, of a photo's or frame's file, and of a board's reference file.
_REFERENCE_KEYS = {"uid", "blob_ids"}
_BLOB_KEYS = ({"board_uid", "blob_id"}, {"board_uids", "blob_ids"}, _REFERENCE_KEYS)


def recognises(path: Path) -> bool:
    if format_of(path) == "JLD2":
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
    with _surveyed(path) as file:
        return outline_of(read_tree(file))


def open_source(path: Path, options: ReadOptions) -> Source:
    with _surveyed(path) as file:
        root, kind = read_tree(file), format_of(path)
        if has_tracks(root):
            return tracks_source(file, root, options)
    groups = (node for node in walk(root) if isinstance(node, Group))
    blobs = any(names <= group.members.keys() for group in groups for names in _BLOB_KEYS)
    keys = Keys(path, root, options)
    source = source_of(keys, keys.picks(), kind, julia=kind != "HDF5" or blobs, blobs=blobs)
    if not blobs:
        return source
    references = path.absolute().parent.name == "refs" or root.members.keys() >= _REFERENCE_KEYS
    return replace(source, parts=[replace(_with_boards(part, root), is_reference=references) for part in source.parts])


@contextmanager
def _surveyed(path: Path) -> Iterator[OpenFile]:
    try:
        with opened(path) as file, ExitStack() as restoring:
            if format_of(path) == "HDF5":
                # Left to grow, HDF5's cache keeps the headers and indexes of all the arrays in a large file.
                restoring.callback(file.id.set_mdc_config, file.id.get_mdc_config())  # the caller may share the cache
                config = file.id.get_mdc_config()
                config.max_size = config.initial_size
                file.id.set_mdc_config(config)
            yield file
    except ReadError as error:
        raise DamagedSourceError(f"{path} cannot be read: {error}; copy or save it again") from error


def _with_boards(part: Part, root: Group) -> Part:
    boards = root.members.get("confuser_board_uid")
    if part.key != "confusers" or not isinstance(boards, Array) or boards.shape != (part.rows,):
        return part
    options = ReadOptions(negative_labels="identities")
    found = label_rows(part.rows, [flat_column(boards)], [], None, options=options, locate=part.locate)
    return replace(part, boards=found.labels)
