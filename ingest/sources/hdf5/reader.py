"""JLD2, MATLAB 7.3, plain HDF5 and the `.tracks` layout."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from patchmill.ingest.sources.arrays.columns import RowCount, columns_of
from patchmill.ingest.sources.arrays.container import Container, source_of
from patchmill.ingest.sources.arrays.keys import Keys
from patchmill.ingest.sources.arrays.tree import Array, Group, ReadError, outline_of, walk
from patchmill.ingest.sources.hdf5 import matlab
from patchmill.ingest.sources.hdf5.objects import opened
from patchmill.ingest.sources.hdf5.tracks import has_tracks, tracks_source
from patchmill.ingest.sources.hdf5.tree import read_tree
from patchmill.ingest.sources.labels.values import label_rows
from patchmill.ingest.sources.source import Part, ReadOptions, Source

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_JULIA_HEADERS = (b"HDF5-based Julia Data Format", b"Julia data file (HDF5)")

# The keys of a split, of a photo's or frame's file, and of a board's reference file.
_REFERENCE_KEYS = {"uid", "blob_ids"}
_BLOB_KEYS = ({"board_uid", "blob_id"}, {"board_uids", "blob_ids"}, _REFERENCE_KEYS)


def recognises(path: Path) -> bool:
    if _format(path) == "JLD2":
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
    with _small_cache(path):
        return outline_of(read_tree(path))


def open_source(path: Path, options: ReadOptions) -> Source:
    with _small_cache(path):
        return _source(path, options)


def _source(path: Path, options: ReadOptions) -> Source:
    root, kind = read_tree(path), _format(path)
    if has_tracks(root):
        tracks = Container(path=path, format="HDF5 tracks", root=root, julia=True, known_layout=True)
        return tracks_source(tracks, options)
    blobs = any(
        isinstance(node, Group) and any(keys <= node.members.keys() for keys in _BLOB_KEYS) for node in walk(root)
    )
    container = Container(path=path, format=kind, root=root, julia=kind != "HDF5" or blobs, known_layout=blobs)
    source = source_of(container, Keys(path, root, options).picks(), options)
    return _with_boards_of_confusers(_with_references(source, root), root) if blobs else source


@contextmanager
def _small_cache(path: Path) -> Iterator[None]:
    """HDF5's cache is held at its first size. Left to grow, it takes 250 MB for the chunk indexes of a large file."""
    with ExitStack() as stack:
        with suppress(ReadError):  # `read_tree` reports it
            if _format(path) == "HDF5":
                file = stack.enter_context(opened(path)).id  # every opening of a file shares one cache
                stack.callback(file.set_mdc_config, file.get_mdc_config())
                config = file.get_mdc_config()
                config.max_size = config.initial_size
                file.set_mdc_config(config)
        yield


def _with_references(source: Source, root: Group) -> Source:
    if source.path.absolute().parent.name != "refs" and not root.members.keys() >= _REFERENCE_KEYS:
        return source
    parts = [replace(part, is_reference=True) for part in source.parts]
    return replace(source, parts=parts, reading=[*source.reading, "references: all the labelled patches of the file"])


def _with_boards_of_confusers(source: Source, root: Group) -> Source:
    def with_boards(part: Part) -> Part:
        boards = root.members.get("confuser_board_uid")
        if part.key != "confusers" or not isinstance(boards, Array) or boards.shape != (part.rows,):
            return part
        columns = list(columns_of(boards, RowCount(part.key, part.rows)))
        found = label_rows(part.rows, columns, [], None, options=ReadOptions(), locate=part.locate)
        return replace(part, boards=found.labels)

    return replace(source, parts=[with_boards(part) for part in source.parts])


def _format(path: Path) -> str:
    with path.open("rb") as file:
        header = file.read(64)
    return "JLD2" if header.startswith(_JULIA_HEADERS) else "MATLAB" if header.startswith(matlab.HEADER) else "HDF5"
