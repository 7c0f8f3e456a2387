"""Which split a name asks for."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.sources.source import Part

_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
_HELD_BACK = re.compile(
    r"(val|valid|validate|validation|test|testing|eval|evaluation|dev|holdout|heldout)(set|data|split)?"
)


def split_named(name: str) -> str | None:
    """The split that a file, folder, group or cell is plainly named after: `val`, `Validation.h5`, `val-00012.tar`."""
    stem = re.sub(r"[-_]\d+([-_]of[-_]\d+([-_][0-9a-f]+)?)?$", "", name.strip().lower().split(".")[0])
    return _NAMES.get(stem)


def hints_held_back(name: str) -> bool:
    """Whether a word of the name, as in `blob_val` or `blobTestSet2`, suggests data that must not be trained on."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    return any(_HELD_BACK.fullmatch(word.lower()) for word in words)


def checked_split(name: str) -> str:
    """A split's name goes into file names, so it is kept plain."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_]{0,39}", name):
        raise PatchmillError(f"{name!r} cannot name a split; use train, val, test, or up to 40 letters, digits and _")
    return _NAMES.get(name.lower(), name.lower())


def chosen_split(source: Path, choice: str | Mapping[str, str] | None) -> str | None:
    """What `--split` says of one source: it names a split for all sources, or for some by path or name."""
    if isinstance(choice, Mapping):
        choice = next((split for key, split in choice.items() if names_source(key, source)), None)
    return None if choice is None else checked_split(choice)


def names_source(key: str, source: Path) -> bool:
    return key == source.name or Path(key).resolve() == source.resolve()


def split_by_path(source: Path, file: Path) -> str:
    """The split of `file`, which is `source` or lies inside it. The innermost telling name decides."""
    whole = source.absolute()
    for name in reversed((whole.name, *file.relative_to(source).parts)):
        split = split_named(name)
        if split in (None, "train") and hints_held_back(name):
            break
        if split:
            return split
    else:
        name = whole.parent.name
        if _NAMES.get(name.lower(), "train") == "train":
            return "train"
    raise _in_doubt(file, name)


def split_of_part(source: Path, part: Part, choice: str | Mapping[str, str] | None) -> str | Sequence[str]:
    """The split of all of a part's rows, or of each. The user's word counts first, then the source's, then names."""
    if chosen := chosen_split(source, choice):
        return chosen
    split = part.split or split_by_path(source, part.file)
    if split == "train" and (name := next(filter(hints_held_back, _inner_names(part)), None)):
        raise _in_doubt(part.file, name)
    if split == "train" and part.held_back:
        raise PatchmillError(
            f"{part.file}: {part.held_back} suggests rows that should not be trained on. Give each row's split in a "
            f"column named split, or put all the rows into one with --split {source}=train"
        )
    return split


def _inner_names(part: Part) -> list[str]:
    """The groups that hold a part within its file, and the top folders of a list's or a tar's entries."""
    if part.global_ids and part.boards is not None:  # its group is named after a photo, and splits go by board
        return []
    entries = part.names if part.names and not part.file.is_dir() else ()
    return [*part.key.split("/"), *dict.fromkeys(name.partition("/")[0] for name in entries if "/" in name)]


def _in_doubt(file: Path, name: str) -> PatchmillError:
    return PatchmillError(
        f"{file}: the name {name!r} suggests data that should not be trained on. Rename it train, val or test, or "
        "give the splits as separate sources, each with --split PATH=NAME, such as =val"
    )
