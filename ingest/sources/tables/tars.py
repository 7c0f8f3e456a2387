"""WebDataset tars with a sample a patch."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from io import BufferedIOBase
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import AmbiguousSourceError, PatchmillError
from patchmill.ingest.base.names import some_of
from patchmill.ingest.sources.images.cells import Cell, Layout, Preview, merged
from patchmill.ingest.sources.labels.unused import chooses_rows
from patchmill.ingest.sources.source import NAME_THE_LABELS, BadRows, Block, Part, ReadOptions, Source
from patchmill.ingest.sources.tables.columns import (
    MASK,
    PATCHES,
    Roles,
    choose_mask,
    choose_patches,
    choose_roles,
    has_telling_name,
    is_named,
    lies_in,
)
from patchmill.ingest.sources.tables.tar_index import (
    DAMAGE,
    PICKLES,
    TarIndex,
    index_tar,
    is_tar,
    read_member,
    unpacked,
)

_ABSENT = 0
"""No member's bytes start at offset 0, where the first header is."""

_ONLY_PATCHES = (
    "a tar is read as WebDataset, with each label in KEY.cls or KEY.json. "
    "If its folders are the identities, unpack it and give the folder"
)


@dataclass(frozen=True)
class _Members:
    """One member of each sample. Kinds that never meet in a sample, such as png and jpg, make one column."""

    kinds: list[str]
    spans: NDArray[np.int64]
    """For each sample: the member's offset, its size, and its kind's position in `kinds`."""

    @property
    def present(self) -> NDArray[np.bool_]:
        return np.not_equal(self.spans[:, 0], _ABSENT)


def recognises(path: Path) -> bool:
    return is_tar(path)


def outline(path: Path) -> list[str]:
    index = index_tar(path, lambda key: False)
    columns = _columns(index, apart=list(index.pixels))
    lines = [f"{len(index.keys):,} samples, such as {some_of(index.keys[:2])}"]
    for kind, count in index.kinds.most_common(20):
        fields = [key for key in index.fields if key.startswith(f"{kind}/")]
        content = _preview(path, columns[kind], Layout()) if kind in columns else some_of(fields, 20)
        lines.append(f"{kind}  {count:,} members" + (f": {content}" if content else ""))
    return lines


def open_source(path: Path, options: ReadOptions) -> Source:
    layout = Layout.given(path, options.axes)
    index = _index(path, options)
    columns = _columns(index, apart=[(options.patches_key or "").lower()])
    previews = {kind: _preview(path, column, Layout()) for kind, column in columns.items()}
    shaped = [kind for kind, preview in previews.items() if preview.patch_shaped]
    pickles = [kind for kind in index.kinds if kind.rpartition(".")[2] in PICKLES]
    dots = _dots_in_keys(index, columns)
    plain = any(is_named(kind, PATCHES) and column.present.all() for kind, column in columns.items())
    if dots and not plain and options.patches_key is None and sum(not is_named(kind, MASK) for kind in shaped) > 1:
        raise AmbiguousSourceError(f"{path}: {dots}, or if that is meant, choose one with --patches-key")
    kind = choose_patches(path, columns, shaped, options)
    if kind is None:
        never = ", and pickles are never loaded" if pickles else ""
        raise PatchmillError(
            f"{path}: none of its members ({some_of(list(index.kinds) or index.unnamed, 20)}) holds one patch as an "
            f"image or a .npy{never}; write each patch as KEY.png or KEY.npy, or name the member with --patches-key"
        )
    patches, mask = columns[kind], choose_mask(path, shaped, kind)
    roles = choose_roles(path, list(index.fields), options)
    taken = _samples_taken(path, index, patches, roles)
    samples, spans = np.flatnonzero(taken).tolist(), patches.spans[taken]
    names = [
        f"{index.keys[sample]}.{patches.kinds[n]}" for sample, n in zip(samples, spans[:, 2].tolist(), strict=True)
    ]
    preview = _preview(path, patches, layout) if layout.axes else previews[kind]
    preview.require_patches(f"{path}, {names[0]}")

    def cells(key: str) -> Iterator[Hashable]:
        return (dict(index.values[sample]).get(key) for sample in samples)

    rows = roles.read(len(names), cells, options, lambda row: f"{path}, row {row} ({names[row]})")
    part = Part(
        file=path,
        rows=len(names),
        shape=preview.shape,
        masked=preview.masked or mask is not None,
        read=partial(_read, path, spans, columns[mask].spans[taken] if mask else None, layout),
        names=names,
        remedy_unlabelled=dots or (NAME_THE_LABELS if index.fields else _ONLY_PATCHES),
    )
    reading = [f"patches: each sample's {' or '.join(patches.kinds)} member (--patches-key chooses another)"]
    if mask:
        reading.append(f"validity mask: the {mask} member; without one, every pixel is valid")
    left_out = [f"the {other} members ({previews[other]})" for other in shaped if other not in (kind, mask)]
    left_out += [f"the {pickle} members (pickles are never loaded)" for pickle in pickles]
    if strays := index.unnamed + [index.keys[sample] for sample in np.flatnonzero(~taken)]:
        left_out.append(f"{some_of(strays)} (neither a patch nor a label)")
    return Source(
        path=path,
        format="WebDataset tar",
        parts=[rows.applied_to(part)],
        reading=[*reading, *rows.reading, *preview.reading()],
        left_out=left_out,
    )


def _index(path: Path, options: ReadOptions) -> TarIndex:
    asked = [key for key in (*options.labels_key, options.confusers_key) if key]
    for key in (*asked, options.patches_key or ""):
        if key.partition("/")[0].rpartition(".")[2].lower() in PICKLES:
            raise PatchmillError(f"{path}: {key} is a pickle, and pickles are never loaded; write it as .npy or .json")

    @lru_cache(maxsize=4096)
    def wanted(key: str) -> bool:
        doubted = key.startswith("json/") and (chooses_rows(key) or key.lower().endswith("id"))
        return doubted or has_telling_name(key) or any(lies_in(key, name) for name in asked)

    index = index_tar(path, wanted)
    if "range.npy" in index.kinds and any(kind.startswith("pixels.") for kind in index.kinds):
        raise PatchmillError(f"{path} is a shard of a Patchmill corpus, not a source; give the corpus's folder")
    return index


def _columns(index: TarIndex, apart: Sequence[str]) -> dict[str, _Members]:
    """By their first kinds. A kind in `apart` is joined with no other."""
    columns: dict[str, _Members] = {}
    for kind, found in index.pixels.items():
        members = np.frombuffer(found, np.int64).reshape(-1, 3)
        samples = members[:, 0]
        alike = (name for name in columns if name.rpartition(".")[0] == kind.rpartition(".")[0])
        free = (name for name in alike if {name, kind}.isdisjoint(apart) and not columns[name].present[samples].any())
        name = next(free, kind)
        column = columns.setdefault(name, _Members([], np.full((len(index.keys), 3), _ABSENT, np.int64)))
        column.spans[samples, :2], column.spans[samples, 2] = members[:, 1:], len(column.kinds)
        column.kinds.append(kind)
    return columns


def _dots_in_keys(index: TarIndex, columns: dict[str, _Members]) -> str | None:
    """Of `x1.5.png` and `x1.5.cls`, WebDataset makes the members `5.png` and `5.cls` of the sample `x1`."""
    for kind, column in columns.items():
        stem = kind.rpartition(".")[0]
        if any(f"{stem}.{suffix}" in index.kinds for suffix in ("cls", "txt", "json")):
            return (
                f"a sample's key ends at the first dot, so {index.keys[column.present.argmax()]}.{kind} is read as "
                f"a member called {kind}; write the tar with no dots in its keys"
            )
    return None


def _samples_taken(path: Path, index: TarIndex, patches: _Members, roles: Roles) -> NDArray[np.bool_]:
    """Those with a patch, and those with a label whose patch is missing, which are bad rows."""
    taken = patches.present
    if not taken.all():
        with_patch = {index.keys[sample] for sample in np.flatnonzero(taken)}
        for sample in np.flatnonzero(~taken):
            if index.keys[sample] in with_patch:
                raise PatchmillError(
                    f"{path}: the members of {index.keys[sample]} do not lie together, as WebDataset requires; "
                    "write the tar again with `tar --sort=name`"
                )
            taken[sample] = any(key in roles.labels for key, _ in index.values[sample])
    return taken


def _cell(stream: BufferedIOBase, span: Sequence[int]) -> Cell:
    offset, size, _ = span
    if offset == _ABSENT:
        return BadRows("the sample has a label but no patch; write it again")
    try:
        return read_member(stream, offset, size)
    except ValueError as error:
        return BadRows(str(error))
    except DAMAGE as error:
        return BadRows(f"the tar is cut short or damaged ({error}); copy it again")


def _preview(path: Path, column: _Members, layout: Layout) -> Preview:
    with unpacked(path) as stream:
        return Preview.of((_cell(stream, span.tolist()) for span in column.spans[column.present]), layout)


def _read(
    path: Path, patches: NDArray[np.int64], masks: NDArray[np.int64] | None, layout: Layout, start: int
) -> Iterator[Block | BadRows]:
    def row_at(row: int) -> Block | BadRows:
        spans = [patches[row].tolist()]
        if masks is not None and masks[row, 0] != _ABSENT:
            spans.append(masks[row].tolist())
        # In the tar's order: seeking back in a compressed one would start it over.
        cells = {span[0]: _cell(stream, span) for span in sorted(spans)}
        return layout.row(*(cells[span[0]] for span in spans))

    with unpacked(path) as stream:
        yield from merged(map(row_at, range(start, len(patches))))
