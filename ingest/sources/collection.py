"""A folder of source files, read as one source: a file a video frame, a set of tars, the parts of a Parquet table."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from patchmill.ingest.base.errors import AmbiguousSourceError, DamagedSourceError, NoPatchesError, PatchmillError
from patchmill.ingest.base.labels import Label
from patchmill.ingest.base.names import natural_order, printable, some_of
from patchmill.ingest.sources.folders import walk
from patchmill.ingest.sources.formats import find_reader, remedy_for
from patchmill.ingest.sources.inventory import BOOKKEEPING, believed
from patchmill.ingest.sources.source import Part, Reader, ReadOptions, Source
from patchmill.ingest.sources.tables import listing

# A file with one of these suffixes that no reader recognises is a damaged source, and not a bystander.
_DATA_SUFFIXES = {".jld2", ".h5", ".hdf5", ".tracks", ".npy", ".npz", ".parquet", ".arrow", ".feather", ".tar", ".tgz"}
_NOTE_SUFFIXES = {".done", ".ok", ".lock", ".log", ".out", ".err", ".json", ".jsonl", ".md", ".toml", ".yaml", ".yml"}
_UNFINISHED_SUFFIXES = {".tmp", ".part", ".partial", ".crdownload", ".bak"}

_OUTLINED_FILES = 3
_LISTED_FILES = 20
_LINES_A_TOPIC = 4


@dataclass
class _Contents:
    """A folder's files, by their paths inside it."""

    files: list[str] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)
    unlisted: list[str] = field(default_factory=list)
    """In a folder that lists its own files, and not these."""
    images: int = 0
    image_folders: int = 0


def recognises(path: Path) -> bool:
    if _is_corpus(path):
        return True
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
    _refuse_corpus(path)
    names = [name for name in _contents(path).files if _has_data_suffix(path / name) or _reader_of(path / name)]
    lines = []
    for index, name in enumerate(names[:_LISTED_FILES]):
        lines.append(printable(name))
        if index < _OUTLINED_FILES:
            lines += [f"  {line}" for line in _outline_of(path / name)]
    if len(names) > _LISTED_FILES:
        lines.append(f"... and {len(names) - _LISTED_FILES:,} more files")
    return lines


def open_source(path: Path, options: ReadOptions) -> Source:
    _refuse_corpus(path)
    contents = _contents(path)
    sources: dict[str, Source] = {}
    without_patches, errors = [], {}
    unread: dict[str, list[str]] = {}
    for name in contents.files:
        try:
            if source := _open(path / name, options):
                sources[name] = source
            elif _is_binary(path / name):
                unread.setdefault(remedy_for(path / name) or "not in a format that Patchmill reads", []).append(name)
            else:
                without_patches.append(name)
        except NoPatchesError:
            without_patches.append(name)
        except AmbiguousSourceError:
            raise  # a flag settles it, so it is no bad file for --skip-bad to leave out
        except (PatchmillError, OSError) as error:
            errors[path / name] = error
    left_out = [f"{some_of(names)}: {why}" for why, names in unread.items()]
    if not sources:
        none = "; ".join(left_out) or f"{some_of(without_patches)} hold none; check the path"
        first = next(iter(errors.values()), PatchmillError(none))
        kind = type(first) if isinstance(first, PatchmillError) else DamagedSourceError
        raise kind(f"no file in {path} gives any patches: {first}")
    bad_files = [(file, str(error)) for file, error in errors.items()]
    source = _joined(path, sources, without_patches, bad_files, contents)
    return replace(source, left_out=[*source.left_out, *left_out])


def _joined(
    path: Path, sources: dict[str, Source], passed: list[str], bad_files: list[tuple[Path, str]], contents: _Contents
) -> Source:
    # A confusers.npy is a source on its own and also a part of the patches.npy beside it.
    arrays = (part for source in sources.values() for part in source.parts if part.names is None)
    borrowed = {file for part in arrays for file in part.other_files()}
    sources = {name: source for name, source in sources.items() if path / name not in borrowed}
    local = any(source.local_labels for source in sources.values())
    reading = [f"files: {len(sources):,} in natural order, {some_of(list(sources), 3)}", *_summarised(sources)]
    if passed:
        reading.append(f"passed over, holding no patches of their own: {some_of(passed)}")
    if local:
        reading.append("labels that are mere positions or counters are kept apart by the name of their file")
    elif len(sources) > 1:
        reading.append("equal labels in different files are one identity")
    left_out = [f"{printable(name)}: {item}" for name, source in sources.items() for item in source.left_out]
    left_out += [f"{printable(name)}: unfinished or a backup, by its name" for name in contents.unfinished]
    if contents.unlisted:
        left_out.append(f"{some_of(contents.unlisted)}: not in the folder's own list of its files")
    if contents.images and not any(source.format == listing.FORMAT for source in sources.values()):
        left_out.append(f"{contents.images:,} image files")
    log_polar = {source.log_polar for source in sources.values()}
    parts: list[Part] = []
    for name, source in sources.items():
        parts += [_apart(part, name) for part in source.parts] if source.local_labels else source.parts
    return Source(
        path=path,
        format=f"folder of {', '.join(sorted({source.format for source in sources.values()}))}",
        parts=parts,
        reading=reading,
        left_out=left_out,
        bad_files=[*bad_files, *(bad for source in sources.values() for bad in source.bad_files)],
        log_polar=log_polar.pop() if len(log_polar) == 1 else None,
        local_labels=local,
    )


def _summarised(sources: dict[str, Source]) -> Iterator[str]:
    """Each distinct line once, by topic, with the number of files that it holds for."""
    topics: dict[str, Counter[str]] = {}
    for source in sources.values():
        for line in dict.fromkeys(source.reading):
            topics.setdefault(line.split(":")[0] if ":" in line else "", Counter())[line] += 1
    for topic, lines in topics.items():
        for line, count in lines.most_common(_LINES_A_TOPIC if topic else 3 * _LINES_A_TOPIC):
            yield line if count == len(sources) else f"{line} [{count:,} of {len(sources):,} files]"
            del lines[line]
        if lines:
            yield f"{topic or 'more'}: {len(lines):,} other readings; inspect a file to see its own"


def _apart(part: Part, file: str) -> Part:
    if part.labels is None:
        return part
    values: list[Label] = []
    for label in part.labels.values:
        fields = label if isinstance(label, tuple) else (label,)
        values.append((printable(file), *fields))
    return replace(part, labels=replace(part.labels, values=values))


def _contents(root: Path) -> _Contents:
    contents = _Contents()
    corpora: list[tuple[str, ...]] = []
    folders = []
    for folder in walk(root):
        # A corpus inside its own source, perhaps being written now, is not more source.
        if folder.steps and _is_corpus(root.joinpath(*folder.steps)):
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
                contents.unfinished.append(folder.path_of(name))
            elif suffix not in _NOTE_SUFFIXES and name not in BOOKKEEPING:
                contents.files.append(folder.path_of(name))
    found, listed = contents.files, believed(root, folders, contents.files)
    contents.files, contents.unlisted = _in_order(listed), _in_order(set(found) - set(listed))
    return contents


def _in_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: [natural_order(step) for step in name.split("/")])


def _is_binary(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return b"\0" in stream.read(2**16)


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
    if not _has_data_suffix(file):
        return None
    if not file.is_file():
        raise DamagedSourceError(f"{file} is missing, a broken link, or not a regular file; restore or remove it")
    state = "is damaged, or is not what its name says" if file.stat().st_size else "is empty (0 bytes)"
    raise DamagedSourceError(f"{file} {state}; copy or save it again")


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


def _refuse_corpus(path: Path) -> None:
    if _is_corpus(path):
        raise PatchmillError(
            f"{path} is a Patchmill corpus already, and not a source; train on it as it is, or give the files that "
            "it was made from"
        )
