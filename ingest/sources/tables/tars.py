"""WebDataset tars with a sample a patch."""

from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache, partial
from io import BufferedIOBase
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import AmbiguousSourceError, PatchmillError
from patchmill.ingest.base.limits import MAX_DECODED_BYTES
from patchmill.ingest.base.text import some_of
from patchmill.ingest.sources.images.cells import Cell, Layout, Preview, merged
from patchmill.ingest.sources.labels.unused import chooses_rows
from patchmill.ingest.sources.source import BadRows, Block, Part, ReadOptions, Source
from patchmill.ingest.sources.tables.columns import (
    MASK,
    PATCHES,
    Roles,
    choose_mask,
    choose_patches,
    has_telling_name,
    is_named,
    lies_in,
)
from patchmill.ingest.sources.tables.tar_index import DAMAGE, PICKLES, Members, TarIndex, unpacked

_ABSENT = 0
"""No member's bytes start at offset 0, where the first header is."""

_NO_DOTS = "a sample's key ends at the first dot of a name, so write the tar with no dots in its keys"
_UNLABELLED = (
    f"put each label in KEY.cls or KEY.json, or name it with --labels-key; {_NO_DOTS}. "
    "If its folders are the identities, unpack it and give the folder"
)


def recognises(path: Path) -> bool:
    try:
        with unpacked(path) as stream:
            return stream.read(262)[257:] == b"ustar"
    except DAMAGE:
        return False


def outline(path: Path) -> list[str]:
    index = TarIndex(path, lambda key: False)
    lines = [f"{len(index.samples):,} samples, such as {some_of(index.samples[:2])}"]
    for kind, count in index.kinds.most_common(20):
        fields = [key for key in index.fields if key.startswith(f"{kind}/")]
        content = _preview(path, index.pixels[kind], Layout()) if kind in index.pixels else some_of(fields, 20)
        lines.append(f"{kind}  {count:,} members  {content}".rstrip())
    return lines


def open_source(path: Path, options: ReadOptions) -> Source:
    asked = [key for key in (*options.labels_key, options.confusers_key) if key]

    @lru_cache(maxsize=4096)
    def wanted(key: str) -> bool:
        doubted = key.startswith("json/") and (chooses_rows(key) or key.lower().endswith("id"))
        return doubted or has_telling_name(key) or any(lies_in(key, name) for name in asked)

    layout, index = Layout(options.axes), TarIndex(path, wanted)
    if "range.npy" in index.kinds and any(kind.startswith("pixels.") for kind in index.kinds):
        raise PatchmillError(f"{path} is a shard of a Patchmill corpus, not a source; give the corpus's folder")
    columns = _columns(index, apart=(options.patches_key or "").lower())
    previews = {kind: _preview(path, members, Layout()) for kind, members in columns.items()}
    shaped = [kind for kind, preview in previews.items() if preview.patch_shaped]
    if options.patches_key is None and _has_dots_in_keys(index, columns, shaped):
        raise AmbiguousSourceError(f"{path}: {_NO_DOTS}, or choose among {some_of(shaped)} with --patches-key")
    kind = choose_patches(path, columns, shaped, options)
    if kind is None:
        raise PatchmillError(
            f"{path}: none of its members ({some_of(list(index.kinds) or index.unnamed, 20)}) holds one patch, and "
            "pickles are never loaded; write each patch as KEY.png or KEY.npy, or name the member with --patches-key"
        )
    patches, mask = columns[kind], choose_mask(path, shaped, kind)
    roles = Roles(path, list(index.fields), options)

    # A sample that has a label but no patch is a bad row.
    samples = sorted(set(patches).union(*(index.fields.get(key, ()) for key in roles.labels)))
    without = [name for sample, name in enumerate(index.samples) if sample not in patches]
    if scattered := set(without).intersection(index.samples[sample] for sample in patches):
        raise PatchmillError(f"{path}: the members of {min(scattered)} lie apart; write it with `tar --sort=name`")
    absent = _ABSENT, 0, kind
    names = [f"{index.samples[sample]}.{patches.get(sample, absent)[2]}" for sample in samples]
    taken = [patches, columns[mask]] if mask else [patches]
    spans = np.array([[members.get(sample, absent)[:2] for members in taken] for sample in samples])

    preview = _preview(path, patches, layout) if layout.axes else previews[kind]
    part = Part(
        file=path,
        rows=len(names),
        shape=preview.shape(f"{path}, {names[0]}"),
        masked=preview.masked or mask is not None,
        read=partial(_read, path, spans, layout),
        names=names,
        remedy_unlabelled=_UNLABELLED,
    )
    rows = roles.read(len(names), lambda key: map(index.fields[key].get, samples), part.locate)
    left_out = [f"the {other} members ({previews[other]})" for other in shaped if other not in (kind, mask)]
    pickles = [other for other in index.kinds if other.rpartition(".")[2] in PICKLES]
    left_out += [f"the {other} members (pickles are never loaded)" for other in pickles]
    if strays := index.unnamed + np.delete(np.array(index.samples, object), samples).tolist():
        left_out.append(f"{some_of(strays)} (neither a patch nor a label)")
    return Source(
        path=path,
        format="WebDataset tar",
        parts=[rows.applied_to(part)],
        reading=[f"patches: {kind} (--patches-key); mask: {mask or 'none'}", *rows.reading, *preview.reading()],
        left_out=left_out,
    )


def _columns(index: TarIndex, apart: str) -> dict[str, Members]:
    """Kinds that never meet in a sample, such as png and jpg, make one column. `apart` is joined with no other."""
    columns: dict[str, Members] = {}
    for kind, members in index.pixels.items():
        alike = (name for name in columns if name.rpartition(".")[0] == kind.rpartition(".")[0])
        free = (name for name in alike if apart not in (name, kind) and members.keys().isdisjoint(columns[name]))
        columns.setdefault(next(free, kind), {}).update(members)
    return columns


def _has_dots_in_keys(index: TarIndex, columns: dict[str, Members], shaped: Collection[str]) -> bool:
    """Of `x1.5.png` and `x1.5.cls`, WebDataset makes the members `5.png` and `5.cls` of the sample `x1`."""
    stems = [kind.rpartition(".")[0] for kind in columns]
    dots = any(f"{stem}.{suffix}" in index.kinds for stem in stems for suffix in ("cls", "txt", "json"))
    plain = any(is_named(kind, PATCHES) and len(members) == len(index.samples) for kind, members in columns.items())
    return dots and not plain and sum(not is_named(kind, MASK) for kind in shaped) > 1


def _cell(stream: BufferedIOBase, offset: int, size: int) -> Cell:
    if offset == _ABSENT:
        return BadRows("the sample has a label but no patch; write it again")
    if size < 0:
        return BadRows("it is a link, not a file; write the tar with --dereference --hard-dereference")
    if size > MAX_DECODED_BYTES:
        return BadRows(f"it exceeds {MAX_DECODED_BYTES >> 20} MB; store a patch a sample")
    try:
        stream.seek(offset)
        return stream.read(size)
    except DAMAGE as error:
        return BadRows(f"the tar is cut short or damaged ({error}); copy it again")


def _preview(path: Path, members: Members, layout: Layout) -> Preview:
    with unpacked(path) as stream:
        return Preview((_cell(stream, offset, size) for offset, size, _ in sorted(members.values())), layout)


def _read(path: Path, spans: NDArray[np.int64], layout: Layout, start: int) -> Iterator[Block | BadRows]:
    """For each row, `spans` has the offset and size of its patch, and then of its mask if there are masks."""

    def row_at(own: Sequence[list[int]]) -> Block | BadRows:
        # In the tar's order: seeking back in a compressed one would start it over.
        cells = {offset: _cell(stream, offset, size) for offset, size in sorted(own)}
        patch, *masks = (offset for offset, _ in own)
        return layout.row(cells[patch], *(cells[mask] for mask in masks if mask != _ABSENT))

    with unpacked(path) as stream:
        yield from merged(row_at(own.tolist()) for own in spans[start:])
