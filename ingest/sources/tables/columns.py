"""Which of a table's columns, or a sample's members, hold the patches, the labels and the rest. Names decide."""

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from pathlib import Path

from patchmill.ingest.base.errors import AmbiguousSourceError, PatchmillError
from patchmill.ingest.base.text import composed, some_of
from patchmill.ingest.sources.labels.columns import Column
from patchmill.ingest.sources.labels.names import Role, choose_labels, folded, name_in, role_of
from patchmill.ingest.sources.labels.partitions import partition_of
from patchmill.ingest.sources.labels.values import NO_CONFUSERS, RowLabels, label_rows
from patchmill.ingest.sources.source import ReadOptions

PATCHES = re.compile(r"(patch(es)?|images?|img|pixels)?(file)?(path|name)?(?<=.)|png|jpe?g|tiff?|bmp|pgm|npy")
MASK = re.compile(r"(valid(ity)?)?masks?(file|path)?|valid(ity)?")


def is_named(key: str, names: re.Pattern[str]) -> bool:
    return bool(names.fullmatch(folded(name_in(key))))


def has_telling_name(key: str) -> bool:
    """Whether the key, or a struct that holds it, is named like a label, a confuser flag or a split."""
    return any(role_of(name_in(step)) for step in key.split("/"))


def _comparable(key: str) -> str:
    return composed(key).strip().strip("/").casefold()


def lies_in(key: str, wanted: str) -> bool:
    return f"{_comparable(key)}/".startswith(f"{_comparable(wanted)}/")


def _find_keys(path: Path, keys: Collection[str], flag: str, wanted: str) -> list[str]:
    """The key that a flag names, in any case; for a struct, its fields."""
    found = [wanted] if wanted in keys else [key for key in keys if lies_in(key, wanted)]
    if not found:
        choices = some_of(list(keys), 20) or "none"
        raise PatchmillError(f"{path}: {flag} {wanted} names nothing that can be used so; choose among {choices}")
    return found


def _at_most_one(path: Path, found: Sequence[str], what: str, remedy: str) -> str | None:
    if len(found) > 1:
        raise AmbiguousSourceError(f"{path}: {some_of(found, 20)} could each hold the {what}; {remedy}")
    return found[0] if found else None


def choose_patches(path: Path, keys: Collection[str], shaped: Sequence[str], options: ReadOptions) -> str | None:
    """One of `keys`: the one that the flag names, or else the only one that is named or shaped like patches."""
    if options.patches_key is not None:
        found = _find_keys(path, keys, "--patches-key", options.patches_key)
    else:
        named = [key for key in keys if is_named(key, PATCHES)]
        found = named or [key for key in shaped if not is_named(key, MASK)]
    return _at_most_one(path, found, "patches", "choose one with --patches-key")


def choose_mask(path: Path, shaped: Sequence[str], patches: str) -> str | None:
    found = [key for key in shaped if key != patches and is_named(key, MASK)]
    return _at_most_one(path, found, "validity mask", "rename all but one")


class Roles:
    """Which of the `keys`, each with one plain value a row, say what a row is. The folders above a file add more."""

    def __init__(self, path: Path, keys: Sequence[str], options: ReadOptions) -> None:
        self._options = options
        self._partition = {key: value for key, value in partition_of(path).items() if key not in keys}
        self._all = keys = [*self._partition, *keys]
        given = [key for wanted in options.labels_key for key in _find_keys(path, keys, "--labels-key", wanted)]
        self.labels = given or _labels_by_name(path, keys)

        def named(role: Role) -> list[str]:
            return [key for key in keys if key not in self.labels and role_of(name_in(key)) is role]

        self.flags = named(Role.CONFUSER) if options.confusers_key is None else []
        if options.confusers_key is not None and options.confusers_key != NO_CONFUSERS:
            self.flags = _find_keys(path, keys, "--confusers-key", options.confusers_key)
        self.split = _at_most_one(path, named(Role.SPLIT), "split", "rename all but one")

    @property
    def keys(self) -> set[str | None]:
        return {*self.labels, *self.flags, self.split}

    def read(self, rows: int, stored: Callable[[str], Iterable[Hashable]], locate: Callable[[int], str]) -> RowLabels:
        def cells(key: str) -> Iterable[Hashable]:
            return repeat(self._partition[key], rows) if key in self._partition else stored(key)

        labels, flags = ([Column.of(key, cells(key)) for key in keys] for keys in (self.labels, self.flags))
        split = None if self.split is None else Column.of(self.split, cells(self.split))
        unused = {key: partial(cells, key) for key in self._all if key not in self.keys}
        found = label_rows(rows, labels, flags, split, options=self._options, locate=locate, unused=unused)
        line = (
            f"labels: {', '.join(self.labels) or 'none'} (--labels-key); unused: {some_of(list(unused), 8) or 'none'}"
        )
        return replace(found, reading=[line, *found.reading])


def _labels_by_name(path: Path, keys: Sequence[str]) -> list[str]:
    """A struct that is named as the label gives all its fields, the board first."""
    fields: dict[str, list[str]] = {}
    for key in sorted(keys, key=lambda key: role_of(name_in(key)) not in (Role.BOARD, Role.BOARD_UID)):
        fields.setdefault(_label_struct(key) or key, []).append(key)
    chosen = choose_labels(path, "the patches", {key: name_in(key) for key in fields})
    return [field for key in chosen for field in fields[key]]


def _label_struct(key: str) -> str | None:
    steps = key.split("/")
    named = (n for n, step in enumerate(steps, 1) if role_of(name_in(step)) in (Role.LABEL, Role.CLASS))
    return next(("/".join(steps[:n]) for n in named), None)
