"""Which of a table's columns, or a sample's members, hold the patches, the labels and the rest. Names decide."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.sources.folders import composed, some_of
from patchmill.ingest.sources.source import ReadOptions

KEY_FLAGS = ("--patches-key", "--labels-key", "--confusers-key")

PATCHES = re.compile(r"(patch(es)?|images?|img|pixels)?(file)?(path|name)?(?<=.)|png|jpe?g|tiff?|bmp|pgm|npy")
MASK = re.compile(r"(valid(ity)?)?masks?(file|path)?|valid(ity)?")

_LABEL = re.compile(r"(labels?|identity|identities|class|cls)(id|name)?")
_POINT = re.compile(r"(blob|point|track)(ids?)?")
_VAGUE = re.compile(r"ids?|target|txt")
_BOARD = re.compile(r"board(u?ids?)?")
_CONFUSER = re.compile(r"(is)?(confuser|distractor)s?")
_SPLIT = re.compile(r"split|subset|partition")
_VALUES = (_LABEL, _POINT, _VAGUE, _BOARD, _CONFUSER, _SPLIT)


def is_named(key: str, names: re.Pattern[str]) -> bool:
    """`Blob ID`, `json/blob_id` and `blob_id.txt` are all named `blobid`."""
    return bool(names.fullmatch(re.sub(r"[\W_]", "", key.rpartition("/")[2].partition(".")[0].casefold())))


def has_telling_name(key: str) -> bool:
    """Whether the key, or a struct that holds it, is named like a label, a confuser flag or a split."""
    return any(is_named(step, names) for step in key.split("/") for names in _VALUES)


def _folded(key: str) -> str:
    return composed(key).strip().strip("/").casefold()


def lies_in(key: str, wanted: str) -> bool:
    return f"{_folded(key)}/".startswith(f"{_folded(wanted)}/")


def find_keys(path: Path, keys: Collection[str], flag: str, wanted: str) -> list[str]:
    """The key that a flag names, in any case; for a struct, its fields."""
    found = [wanted] if wanted in keys else [key for key in keys if lies_in(key, wanted)]
    if not found:
        choice = f"choose among {some_of(list(keys), 20)}" if keys else "there is nothing for it to choose"
        raise PatchmillError(f"{path}: {flag} {wanted} names nothing that can be used so; {choice}")
    return found


def _at_most_one(path: Path, found: Sequence[str], what: str, remedy: str) -> str | None:
    if len(found) > 1:
        raise PatchmillError(f"{path}: {some_of(found, 20)} could each hold the {what}; {remedy}")
    return found[0] if found else None


def choose_patches(path: Path, keys: Collection[str], shaped: Sequence[str], options: ReadOptions) -> str | None:
    """One of `keys`. Unless the flag names it, it is the only patch-shaped one, or the only one so named."""
    if options.patches_key is not None:
        found = find_keys(path, keys, "--patches-key", options.patches_key)
    else:
        found = [key for key in shaped if not is_named(key, MASK)]
        found = [key for key in found if is_named(key, PATCHES)] or found
    return _at_most_one(path, found, "patches", "choose one with --patches-key")


def choose_mask(path: Path, shaped: Sequence[str], patches: str) -> str | None:
    found = [key for key in shaped if key != patches and is_named(key, MASK)]
    return _at_most_one(path, found, "validity mask", "rename all but one")


@dataclass(frozen=True)
class Roles:
    """The keys that say what a row is."""

    labels: tuple[str, ...]
    confuser: str | None
    split: str | None
    unused: tuple[str, ...]

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for key in (*self.labels, self.confuser, self.split) if key is not None))


def choose_roles(path: Path, keys: Sequence[str], options: ReadOptions) -> Roles:
    """`keys` hold one plain value a row."""
    if options.labels_key:
        labels = [key for wanted in options.labels_key for key in find_keys(path, keys, "--labels-key", wanted)]
    else:
        labels = _labels_by_name(path, keys)
    rest = [key for key in keys if key not in labels]
    if options.confusers_key is not None:
        flags = find_keys(path, keys, "--confusers-key", options.confusers_key)
    else:
        flags = [key for key in rest if is_named(key, _CONFUSER)]
    confuser = _at_most_one(path, flags, "confuser flag", "choose one with --confusers-key")
    split = _at_most_one(path, [key for key in rest if is_named(key, _SPLIT)], "split", "rename all but one")
    return Roles(tuple(labels), confuser, split, tuple(key for key in rest if key not in (confuser, split)))


def _labels_by_name(path: Path, keys: Sequence[str]) -> list[str]:
    remedy = "choose with --labels-key K, or --labels-key K,K for a label of several fields"
    fields = {key: _label_struct(key) or key for key in keys}
    named = [key for key in dict.fromkeys(fields.values()) if is_named(key, _LABEL) or is_named(key, _POINT)]
    label = _at_most_one(path, named or [key for key in keys if is_named(key, _VAGUE)], "labels", remedy)
    if label is None:
        return []
    if is_named(label, _LABEL):
        return sorted((key for key in keys if fields[key] == label), key=lambda key: not is_named(key, _BOARD))
    # A blob's number is its own only within its board.
    board = _at_most_one(path, [key for key in keys if is_named(key, _BOARD)], "board", remedy)
    return [label] if board is None else [board, label]


def _label_struct(key: str) -> str | None:
    steps = key.split("/")
    return next(("/".join(steps[: n + 1]) for n, step in enumerate(steps) if is_named(step, _LABEL)), None)


def unused_flags(options: ReadOptions, *applied: str) -> list[str]:
    """A line for each flag that was given and means nothing here. It may be meant for another source."""
    given = {
        "--patches-key": options.patches_key,
        "--labels-key": options.labels_key,
        "--confusers-key": options.confusers_key,
        "--track-ids": options.track_ids,
    }
    return [f"{flag} does not apply to this source" for flag, value in given.items() if value and flag not in applied]
