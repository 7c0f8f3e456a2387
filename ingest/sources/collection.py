"""A folder of source files, read as one source: a file a video frame, a set of tars, the parts of a Parquet table."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from patchmill.ingest.base.errors import AmbiguousSourceError, DamagedSourceError, NoPatchesError, PatchmillError
from patchmill.ingest.base.text import natural_order, printable, some_of
from patchmill.ingest.sources.folders import walk
from patchmill.ingest.sources.formats import find_reader, remedy_for
from patchmill.ingest.sources.inventory import BOOKKEEPING, believed
from patchmill.ingest.sources.labels.values import prefixed
from patchmill.ingest.sources.source import Part, Reader, ReadOptions, Source
from patchmill.ingest.sources.tables import listing

# A file with one of these suffixes that no reader recognises is a damaged source, and not a bystander.
_DATA_SUFFIXES = {".jld2", ".h5", ".hdf5", ".tracks", ".npy", ".npz", ".parquet", ".arrow", ".feather", ".tar", ".tgz"}
_NOTE_SUFFIXES = {".done", ".ok", ".lock", ".log", ".out", ".err", ".json", ".jsonl", ".md", ".toml", ".yaml", ".yml"}
_UNFINISHED_SUFFIXES = {".tmp", ".part", ".partial", ".crdownload", ".bak"}

_OUTLINED_FILES = 3
_READING_LINES = 20


@dataclass
class _Contents:
    files: list[str] = field(default_factory=list)
    """By their paths inside the folder."""
    left_out: list[str] = field(default_factory=list)
    images: int = 0
    image_folders: int = 0


def recognises(path: Path) -> bool:
    contents = _contents(path)
    files = (path / name for name in contents.files)
    if not contents.images:
        return any(_has_data_suffix(file) or remedy_for(file) or _reader_of(file) for file in files)
    # Images in several folders are patches filed by identity, unless a list labels them, or they are the photos
    # that the other files' patches were cut from. Then the patches outnumber them.
    enough = contents.images if contents.image_folders > 1 else 0
    for file in files:
        rows = _labelled_rows(file)
        enough -= rows or 0
        if enough < 0 or (rows != 0 and _reader_of(file) is listing):
            return True
    return False


def outline(path: Path) -> list[str]:
    names = [name for name in _contents(path).files if _has_data_suffix(path / name) or _reader_of(path / name)]
    lines = []
    for name in names[:_OUTLINED_FILES]:
        lines += [printable(name), *(f"  {line}" for line in _outline_of(path / name))]
    return [*lines, some_of(names[_OUTLINED_FILES:], 10)] if len(names) > _OUTLINED_FILES else lines


def open_source(path: Path, options: ReadOptions) -> Source:
    contents = _contents(path)
    sources: dict[str, Source] = {}
    passed, errors = [], {}
    unread: dict[str, list[str]] = {}
    for name in contents.files:
        try:
            if source := _open(path / name, options):
                sources[name] = source
            else:
                unread.setdefault(remedy_for(path / name) or "not in a format that Patchmill reads", []).append(name)
        except NoPatchesError:
            passed.append(name)
        except AmbiguousSourceError:
            raise  # a flag settles it, so it is no bad file for --skip-bad to leave out
        except (PatchmillError, OSError) as error:
            errors[path / name] = error
    left_out = contents.left_out + [f"{some_of(names)}: {why}" for why, names in unread.items()]
    if not sources:
        none = "; ".join(left_out) or f"{some_of(passed)} hold none; check the path"
        first = next(iter(errors.values()), PatchmillError(none))
        kind = type(first) if isinstance(first, PatchmillError) else DamagedSourceError
        raise kind(f"no file in {path} gives any patches: {first}")

    # A confusers.npy is a source on its own and also a part of the patches.npy beside it.
    arrays = (part for source in sources.values() for part in source.parts if part.names is None)
    borrowed = {file for part in arrays for file in part.other_files()}
    sources = {name: source for name, source in sources.items() if path / name not in borrowed}
    formats = sorted({source.format for source in sources.values()})
    if contents.images and listing.FORMAT not in formats:
        left_out.append(f"{contents.images:,} image files")
    parts: list[Part] = []
    bad_files = [(file, str(error)) for file, error in errors.items()]
    for name, source in sources.items():
        parts += [prefixed(part, printable(name)) for part in source.parts] if source.local_labels else source.parts
        left_out += [f"{printable(name)}: {item}" for item in source.left_out]
        bad_files += source.bad_files
    log_polar = {source.log_polar for source in sources.values()}
    return Source(
        path=path,
        format=f"folder of {', '.join(formats)}",
        parts=parts,
        reading=list(_account(sources, passed)),
        left_out=left_out,
        bad_files=bad_files,
        log_polar=log_polar.pop() if len(log_polar) == 1 else None,
        local_labels=any(source.local_labels for source in sources.values()),
    )


def _account(sources: dict[str, Source], passed: list[str]) -> Iterator[str]:
    yield f"files: {len(sources):,} in natural order, {some_of(list(sources), 3)}"
    yield "equal labels in different files are one identity, unless they are mere positions or counters"
    lines = Counter(line for source in sources.values() for line in dict.fromkeys(source.reading))
    for line, count in lines.most_common(_READING_LINES):
        yield line if count == len(sources) else f"{line} [{count:,} of {len(sources):,} files]"
    if len(lines) > _READING_LINES:
        yield f"{len(lines) - _READING_LINES:,} other readings; inspect a file to see its own"
    if passed:
        yield f"passed over, holding no patches of their own: {some_of(passed)}"


def _contents(root: Path) -> _Contents:
    if _is_corpus(root):
        raise PatchmillError(f"{root} is a Patchmill corpus already; train on it, or give the files it was made from")
    contents = _Contents()
    corpora: list[tuple[str, ...]] = []
    folders = []
    for folder in walk(root):
        # A corpus inside its own source, perhaps being written now, is not more source.
        if _is_corpus(root.joinpath(*folder.steps)):
            corpora.append(folder.steps)
        if any(folder.steps[: len(corpus)] == corpus for corpus in corpora) or BOOKKEEPING & {*folder.steps}:
            continue
        if folder.images:
            contents.images += len(folder.images)
            contents.image_folders += 1
        else:
            folders.append("/".join(folder.steps))
        for name in folder.others:
            suffix = Path(name).suffix.lower()
            if suffix in _UNFINISHED_SUFFIXES:
                contents.left_out.append(f"{printable(folder.path_of(name))}: unfinished or a backup, by its name")
            elif suffix not in _NOTE_SUFFIXES and name not in BOOKKEEPING:
                contents.files.append(folder.path_of(name))
    listed = believed(root, folders, contents.files)
    if unlisted := sorted(set(contents.files) - set(listed)):
        contents.left_out.append(f"{some_of(unlisted)}: not in the folder's own list of its files")
    contents.files = sorted(listed, key=lambda name: [natural_order(step) for step in name.split("/")])
    return contents


def _has_data_suffix(file: Path) -> bool:
    return file.suffix.lower() in _DATA_SUFFIXES


def _reader_of(file: Path) -> Reader | None:
    try:
        return find_reader(file) if file.is_file() else None
    except OSError:
        return None


def _open(file: Path, options: ReadOptions) -> Source | None:
    """None for a file that is no source and does not look like one."""
    if file.is_file() and (reader := find_reader(file)):
        return reader.open_source(file, options)
    if _has_data_suffix(file):
        state = "is empty, damaged, or not what its name says" if file.exists() else "is missing"
        raise DamagedSourceError(f"{file} {state}; copy or save it again")
    return None


def _labelled_rows(file: Path) -> int | None:
    """None for a file that cannot be read without flags."""
    try:
        source = _open(file, ReadOptions(negative_labels="identities"))
    except (PatchmillError, OSError):
        return None
    return sum(part.rows for part in source.parts if part.labels is not None) if source else 0


def _outline_of(file: Path) -> list[str]:
    try:
        reader = _reader_of(file)
        return reader.outline(file) if reader else ["empty or damaged"]
    except (PatchmillError, OSError) as error:
        return [str(error)]


def _is_corpus(folder: Path) -> bool:
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(manifest, dict) and manifest.get("format") == "patchmill-corpus"
