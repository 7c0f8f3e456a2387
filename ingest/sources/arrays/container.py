"""From the arrays chosen in a container to a source, with an account of every decision."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import NoPatchesError, PatchmillError
from patchmill.ingest.base.labels import CONFUSER
from patchmill.ingest.base.names import some_of
from patchmill.ingest.sources.arrays.axes import LEGEND, Axes, axes_like, found_axes, given_axes, usual_axes
from patchmill.ingest.sources.arrays.blocks import Stack, read_blocks, read_pieces
from patchmill.ingest.sources.arrays.candidates import is_stack
from patchmill.ingest.sources.arrays.columns import RowCount, cells_of, columns_of, label_counts
from patchmill.ingest.sources.arrays.keys import Pick
from patchmill.ingest.sources.arrays.tree import Array, Group, Unreadable, leaves, listed, type_name
from patchmill.ingest.sources.labels.columns import Column
from patchmill.ingest.sources.labels.unused import chooses_rows
from patchmill.ingest.sources.labels.values import NO_CONFUSERS, RowLabels, label_rows
from patchmill.ingest.sources.pixels import CHANNELS
from patchmill.ingest.sources.source import NAME_THE_LABELS, Labels, Part, ReadOptions, Source


@dataclass(frozen=True, kw_only=True)
class Container:
    path: Path
    format: str
    root: Group
    julia: bool = False
    """Its arrays were written by Julia or MATLAB, or in their order, so their axes are stored reversed."""
    known_layout: bool = False
    """One of the layouts of log-polar blob patches, in which patches run along the first stored axis."""


def source_of(container: Container, picks: Sequence[Pick], options: ReadOptions) -> Source:
    for pick in picks:
        if not pick.pixels.size and any(array.shape and array.size for array in pick.labels):
            raise PatchmillError(
                f"{container.path}: {pick.pixels.key} holds 0 patches, but there are labels: "
                f"{listed(list(pick.labels))}; save the file again"
            )
    filled = [pick for pick in picks if pick.pixels.size]
    if not filled:
        raise NoPatchesError(
            f"{container.path} holds no patches: {listed([pick.pixels for pick in picks])}; check that it is the "
            "right file"
        )
    axes = _axes(container, filled, options)
    parts = [_part(container, pick, order, options) for pick, order in zip(filled, axes, strict=True)]
    return Source(
        path=container.path,
        format=container.format,
        parts=parts,
        reading=list(_account(container, filled, axes, parts)),
        left_out=_left_out(container.root, picks),
        log_polar=True if container.known_layout else None,
        local_labels=any(map(_is_positional, filled, axes)),
    )


def _axes(container: Container, picks: list[Pick], options: ReadOptions) -> list[Axes]:
    confusers = next((pick.pixels for pick in picks if pick.confusers), None)
    found: list[Axes] = []
    for pick in picks:
        if found and (pick.confusers or pick.identity is not None):
            found.append(axes_like(pick.pixels, found[0]))
        elif options.axes is not None:
            found.append(given_axes(pick.pixels, options.axes))
        elif container.known_layout and label_counts(pick.labels) <= {pick.pixels.shape[0]}:
            found.append(usual_axes(pick.pixels, container.julia))
        else:
            # Another split of the same file settles a doubt as well as the confusers do.
            others = (other.pixels for other in picks if other.pixels.shape != pick.pixels.shape)
            counts = label_counts(pick.labels) if pick.pixels.runs is None else set()
            found.append(found_axes(pick.pixels, container.julia, counts, next(others, confusers)))
    return found


def _runs(pick: Pick, axes: Axes) -> NDArray[np.int64] | None:
    if pick.pixels.runs is not None:
        return pick.pixels.runs * axes["v"]
    return np.full(axes["n"], axes["v"]) if "v" in axes.order else None


def _is_positional(pick: Pick, axes: Axes) -> bool:
    return not (pick.confusers or pick.labels or pick.identity is not None) and _runs(pick, axes) is not None


def _part(container: Container, pick: Pick, axes: Axes, options: ReadOptions) -> Part:
    rows = _labels(container, pick, axes, options)
    pixels = Stack(pick.pixels, axes)
    mask = None if pick.mask is None else _mask(pick.mask, pick.pixels, axes)
    companions = [array.file for array in (pick.pixels, pick.mask) if array and array.file != container.path]
    key = "" if pick.pixels.alias else pick.pixels.key  # a .npy file's own array has none
    if pick.pixels.file in companions:
        key = pick.pixels.file.name
    guessed = axes["c"] > 1 and "v" not in axes.order and not (options.axes or container.known_layout)
    views = _views_as_channels(axes, rows.labels) if guessed else None
    part = Part(
        file=container.path,
        key=key,
        rows=axes.rows,
        shape=axes.size,
        masked=mask is not None or axes["c"] == 2,
        read=lambda start: read_blocks(pixels, mask, start, axes.rows),
        pieces=partial(read_pieces, pixels, mask),
        split=pick.split,
        other_files=lambda: companions,
        warnings=[views] if views and rows.labels else [],
        remedy_unlabelled=views or NAME_THE_LABELS,
    )
    return rows.applied_to(part)


def _labels(container: Container, pick: Pick, axes: Axes, options: ReadOptions) -> RowLabels:
    rows = RowCount(pick.pixels.key, axes.rows, _runs(pick, axes))

    def columns(*arrays: Array) -> list[Column]:
        return [column for array in arrays for column in columns_of(array, rows)]

    def constant(value: str | bool) -> Column:
        return Column("", [value], np.zeros(rows.count, np.int32))

    def locate(row: int) -> str:
        return f"{container.path}, {pick.pixels.key}, row {row}"

    labels, flags = columns(*pick.labels), columns(*pick.flags)
    if pick.confusers:
        flags = [constant(True)]
    elif pick.identity is not None:
        labels = [constant(pick.identity)]
    elif not labels and rows.runs is not None:
        first, codes = int(container.julia), np.repeat(np.arange(len(rows.runs), dtype=np.int32), rows.runs)
        # Positions begin again in each array, so those of two splits must not meet.
        labels = [constant(pick.split)] if pick.split else []
        labels.append(Column("", range(first, first + len(rows.runs)), codes))
    split = None if pick.splits is None else columns(pick.splits)[0]
    lengths, used = (rows.count, axes["n"]), {array.key for array in (*pick.labels, *pick.flags)}
    others = [array for array in pick.others if array.shape[0] in lengths or chooses_rows(array.key)]
    unused = {array.key: partial(cells_of, array) for array in others if array.key not in used}
    return label_rows(rows.count, labels, flags, split, options=options, locate=locate, unused=unused)


def _views_as_channels(axes: Axes, labels: Labels | None) -> str | None:
    """A short axis is taken for channels. Labels that then pair up no patches say that it may hold views."""
    flag = f"--axes {axes.order.replace('c', 'v')}"
    taken = f"an axis of {axes['c']} is taken for {'pixels and mask' if axes['c'] == 2 else 'colours'}"
    if labels is None:
        return f"{taken}; if it holds the views of one identity, say {flag}, or else {NAME_THE_LABELS}"
    if axes["c"] == 2 and set(labels.values) in ({0, 1}, {1}):
        return f"{taken}; if it holds pairs and the labels flag the matches, save those alone, unlabelled, for {flag}"
    if 1 < len(labels.values) == np.count_nonzero(labels.codes != CONFUSER):
        return f"{taken}, which leaves every identity with one view; if it holds the views, say {flag}"
    return None


def _mask(mask: Array, pixels: Array, axes: Axes) -> Stack:
    own = axes_like(mask, axes)
    if (own["n"], own["v"], own["c"], own.size) != (axes["n"], axes["v"], 1, axes.size):
        raise PatchmillError(
            f"{mask.file}: {listed([mask])} does not give one mask for each patch of {listed([pixels])}; "
            "save them with the same count and size, or rename the masks to leave them out"
        )
    return Stack(mask, own)


def _account(container: Container, picks: list[Pick], axes: list[Axes], parts: list[Part]) -> Iterator[str]:
    """Counts are left out, so that the files of a folder give the same few lines."""
    patches = [pick for pick in picks if not pick.confusers]
    yield f"patches: {some_of([pick.pixels.key for pick in patches]) or 'none'} (--patches-key)"
    yield from _labels_account(picks, axes, parts)
    yield from _confusers_account(picks, parts)
    if splits := sorted({pick.split for pick in picks if pick.split}):
        yield f"splits: {', '.join(splits)}, by the names of the keys (--split)"
    if columns := [pick.splits.key for pick in picks if pick.splits is not None]:
        yield f"splits: from {some_of(columns)} (--split)"
    origin = "Julia's order, so each patch is transposed; " if container.julia and "wh" in axes[0].order else ""
    yield f"axes as stored: {_distinct(order.order for order in axes)} ({origin}{LEGEND}) (--axes)"
    colour = ", turned to gray by luma 601" if any(order["c"] > 2 for order in axes) else ""
    yield f"channels: {_distinct(CHANNELS[order['c']] for order in axes)}{colour}"
    if masks := [pick.mask.key for pick in picks if pick.mask is not None]:
        yield f"validity masks: {some_of(masks)}"
    kinds = (
        f"{part.shape[0]}×{part.shape[1]} {type_name(pick.pixels.dtype)}"
        for pick, part in zip(picks, parts, strict=True)
    )
    yield f"pixels: {_distinct(kinds)}"


def _labels_account(picks: list[Pick], axes: list[Axes], parts: list[Part]) -> Iterator[str]:
    keys = [",".join(array.key for array in pick.labels) for pick in picks if pick.labels]
    if keys:
        composite = "; an identity is the whole combination" if any(len(pick.labels) > 1 for pick in picks) else ""
        yield f"labels: {some_of(keys)}{composite} (--labels-key)"
    if any(pick.identity is not None for pick in picks):
        yield "labels: each array is one identity, named by its key"
    if any(map(_is_positional, picks, axes)):
        yield "labels: none stored; each group of views is one identity, named by its position (--labels-key)"
    if bare := [pick.pixels.key for pick, part in zip(picks, parts, strict=True) if part.labels is None]:
        yield f"labels: none found for {some_of(bare)}, which can be embedded but not ingested (--labels-key)"


def _confusers_account(picks: list[Pick], parts: list[Part]) -> Iterator[str]:
    ways = [some_of([pick.pixels.key for pick in picks if pick.confusers])]
    for pick, part in zip(picks, parts, strict=True):
        if pick.flags:
            ways.append(f"rows flagged in {some_of([flags.key for flags in pick.flags])} or marked by their label")
        elif pick.labels and part.labels is not None and part.labels.confuser_count:
            ways.append(f"rows marked by their label, such as -1, unless --confusers-key is {NO_CONFUSERS}")
    yield f"confusers: {_distinct(filter(None, ways)) or 'none'} (--confusers-key)"


def _distinct(phrases: Iterator[str]) -> str:
    return "; ".join(dict.fromkeys(phrases))


def _left_out(root: Group, picks: Sequence[Pick]) -> list[str]:
    taken = {array.names for pick in picks for array in (pick.pixels, pick.mask) if array is not None}
    others = [node for node in leaves(root) if node.names not in taken]
    filled = [node for node in others if not isinstance(node, Array) or node.size]
    return [listed([node]) for node in filled if is_stack(node) or isinstance(node, Unreadable)]
