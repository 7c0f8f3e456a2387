"""Which of a table's columns, or a sample's members, hold the patches, the labels and the rest. Names decide."""

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from pathlib import Path

from patchmill.ingest.base.errors import AmbiguousSourceError, PatchmillError
from patchmill.ingest.base.names import composed, some_of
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


def find_keys(path: Path, keys: Collection[str], flag: str, wanted: str) -> list[str]:
    """The key that a flag names, in any case; for a struct, its fields."""
    found = [wanted] if wanted in keys else [key for key in keys if lies_in(key, wanted)]
    if not found:
        choice = f"choose among {some_of(list(keys), 20)}" if keys else "there is nothing for it to choose"
        raise PatchmillError(f"{path}: {flag} {wanted} names nothing that can be used so; {choice}")
    return found


def _at_most_one(path: Path, found: Sequence[str], what: str, remedy: str) -> str | None:
    if len(found) > 1:
        raise AmbiguousSourceError(f"{path}: {some_of(found, 20)} could each hold the {what}; {remedy}")
    return found[0] if found else None


def choose_patches(path: Path, keys: Collection[str], shaped: Sequence[str], options: ReadOptions) -> str | None:
    """One of `keys`: the one that the flag names, or else the only one that is named or shaped like patches."""
    if options.patches_key is not None:
        found = find_keys(path, keys, "--patches-key", options.patches_key)
    else:
        named = [key for key in keys if is_named(key, PATCHES)]
        found = named or [key for key in shaped if not is_named(key, MASK)]
    return _at_most_one(path, found, "patches", "choose one with --patches-key")


def choose_mask(path: Path, shaped: Sequence[str], patches: str) -> str | None:
    found = [key for key in shaped if key != patches and is_named(key, MASK)]
    return _at_most_one(path, found, "validity mask", "rename all but one")


@dataclass(frozen=True)
class Roles:
    """The keys that say what a row is."""

    labels: tuple[str, ...]
    flags: tuple[str, ...]
    split: str | None
    unused: tuple[str, ...]
    partition: dict[str, int | str | None]
    """The keys that the folders' names give, each with its value for the whole file."""

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for key in (*self.labels, *self.flags, self.split) if key is not None))

    def read(
        self, rows: int, stored: Callable[[str], Iterable[Hashable]], options: ReadOptions, locate: Callable[[int], str]
    ) -> RowLabels:
        def cells(key: str) -> Iterable[Hashable]:
            return repeat(self.partition[key], rows) if key in self.partition else stored(key)

        def column(key: str) -> Column:
            return Column.of(key, cells(key))

        labels, flags = list(map(column, self.labels)), list(map(column, self.flags))
        split = None if self.split is None else column(self.split)
        others = {key: partial(cells, key) for key in self.unused}
        found = label_rows(rows, labels, flags, split, options=options, locate=locate, unused=others)
        unused = f"; not used: {some_of(self.unused, 8)}" if self.unused else ""
        line = f"labels: {', '.join(self.labels) or 'none'} (--labels-key K[,K] chooses others){unused}"
        return replace(found, reading=[line, *found.reading])


def choose_roles(path: Path, keys: Sequence[str], options: ReadOptions) -> Roles:
    """`keys` hold one plain value a row."""
    partition = {key: value for key, value in partition_of(path).items() if key not in keys}
    keys = [*partition, *keys]
    given = [key for wanted in options.labels_key for key in find_keys(path, keys, "--labels-key", wanted)]
    labels = tuple(given or _labels_by_name(path, keys))
    rest = {key: role_of(name_in(key)) for key in keys if key not in labels}
    if options.confusers_key is None:
        flags = [key for key, role in rest.items() if role is Role.CONFUSER]
    elif options.confusers_key == NO_CONFUSERS:
        flags = []
    else:
        flags = find_keys(path, keys, "--confusers-key", options.confusers_key)
    split = _at_most_one(path, [key for key, role in rest.items() if role is Role.SPLIT], "split", "rename all but one")
    unused = tuple(key for key in rest if key not in (*flags, split))
    return Roles(labels, tuple(flags), split, unused, partition)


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
