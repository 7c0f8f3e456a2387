"""From the arrays chosen in a container to a source, with an account of every decision."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from patchmill.ingest.base.errors import NoPatchesError, PatchmillError
from patchmill.ingest.base.labels import CONFUSER
from patchmill.ingest.base.text import some_of
from patchmill.ingest.sources.arrays import axes
from patchmill.ingest.sources.arrays.axes import LEGEND, Stack
from patchmill.ingest.sources.arrays.blocks import read_blocks, read_pieces
from patchmill.ingest.sources.arrays.candidates import is_stack
from patchmill.ingest.sources.arrays.columns import columns_of, label_counts, values_in
from patchmill.ingest.sources.arrays.keys import Keys, Pick
from patchmill.ingest.sources.arrays.tree import Array, Unreadable, leaves, listed
from patchmill.ingest.sources.labels.columns import Column
from patchmill.ingest.sources.labels.unused import chooses_rows
from patchmill.ingest.sources.labels.values import RowLabels, label_rows
from patchmill.ingest.sources.pixels import CHANNELS
from patchmill.ingest.sources.source import NAME_THE_LABELS, Labels, Part, Source


def source_of(keys: Keys, picks: Sequence[Pick], kind: str, *, julia: bool = False, blobs: bool = False) -> Source:
    """`julia`: the axes are stored reversed. `blobs`: it is a layout of log-polar patches along the first axis."""
    for pick in picks:
        if not pick.pixels.size and any(array.shape and array.size for array in pick.labels):
            raise PatchmillError(
                f"{keys.path}: {pick.pixels.key} holds 0 patches, but there are labels: {listed(pick.labels)}; "
                "save the file again"
            )
    filled = [pick for pick in picks if pick.pixels.size]
    if not filled:
        raise NoPatchesError(f"{keys.path} holds no patches: {listed(leaves(keys.root))}; is it the right file?")
    stacks = _stacks(filled, keys.options.axes, julia, blobs)
    parts = [_part(keys, pick, stack, julia, blobs) for pick, stack in zip(filled, stacks, strict=True)]
    positional = any(map(_is_positional, filled, stacks))
    taken = {array.names for pick in picks for array in (pick.pixels, pick.mask) if array is not None}
    others = [node for node in leaves(keys.root) if node.names not in taken]
    return Source(
        path=keys.path,
        format=kind,
        parts=parts,
        reading=_account(filled, stacks, positional),
        left_out=[listed([node]) for node in others if isinstance(node, Unreadable) or (is_stack(node) and node.size)],
        log_polar=True if blobs else None,
        local_labels=positional,
    )


def _stacks(picks: list[Pick], order: str | None, julia: bool, blobs: bool) -> list[Stack]:
    confusers = next((pick.pixels for pick in picks if pick.confusers), None)
    found: list[Stack] = []
    for pick in picks:
        if found and (pick.confusers or pick.identity is not None):
            found.append(axes.axes_like(pick.pixels, found[0]))
        elif order is not None:
            found.append(axes.given_axes(pick.pixels, order.lower()))
        elif blobs and label_counts(pick.labels) <= {pick.pixels.shape[0]}:
            found.append(axes.usual_axes(pick.pixels, julia))
        else:
            # Another split of the same file settles a doubt as well as the confusers do.
            others = (other.pixels for other in picks if other.pixels.shape != pick.pixels.shape)
            counts = label_counts(pick.labels) if pick.pixels.runs is None else set()
            found.append(axes.found_axes(pick.pixels, julia, counts, next(others, confusers)))
        axes.check_limits(found[-1])
    return found


def _is_positional(pick: Pick, pixels: Stack) -> bool:
    return not (pick.confusers or pick.labels or pick.identity is not None) and pixels.runs is not None


def _part(keys: Keys, pick: Pick, pixels: Stack, julia: bool, blobs: bool) -> Part:
    rows = _labels(keys, pick, pixels, first_position=int(julia))
    stacks = [pixels] if pick.mask is None else [pixels, _mask(pick.mask, pixels)]
    companions = [stack.array.file for stack in stacks if stack.array.file != keys.path]
    key = "" if pick.pixels.alias else pick.pixels.key  # a .npy file's own array has none
    if pick.pixels.file in companions:
        key = pick.pixels.file.name
    guessed = pixels["c"] > 1 and "v" not in pixels.order and not (keys.options.axes or blobs)
    views = (
        f"an axis of {pixels['c']} is taken for channels; if it holds the views of one identity, say --axes "
        f"{pixels.order.replace('c', 'v')} (of pairs with a flag for the matches, save only the matches, unlabelled)"
    )
    part = Part(
        file=keys.path,
        key=key,
        rows=pixels.rows,
        shape=pixels.size,
        masked=pick.mask is not None or pixels["c"] == 2,
        read=lambda start: read_blocks(stacks, start, pixels.rows),
        pieces=partial(read_pieces, stacks),
        split=pick.split,
        other_files=lambda: companions,
        warnings=[views] if guessed and rows.labels and _suggest_views(rows.labels, pixels["c"]) else [],
        remedy_unlabelled=f"{NAME_THE_LABELS}. Also, {views}" if guessed else NAME_THE_LABELS,
    )
    return rows.applied_to(part)


def _labels(keys: Keys, pick: Pick, pixels: Stack, first_position: int) -> RowLabels:
    def columns(*arrays: Array) -> list[Column]:
        return [column for array in arrays for column in columns_of(array, pixels)]

    def constant(value: str | bool) -> Column:
        return Column("", [value], np.zeros(pixels.rows, np.int32))

    def locate(row: int) -> str:
        return f"{keys.path}, {pick.pixels.key}, row {row}"

    labels, flags, runs = columns(*pick.labels), columns(*pick.flags), pixels.runs
    if pick.confusers:
        flags = [constant(True)]
    elif pick.identity is not None:
        labels = [constant(pick.identity)]
    elif not labels and runs is not None:
        # Positions begin again in each array, so those of two splits must not meet.
        labels = [constant(pick.split)] if pick.split else []
        codes = np.repeat(np.arange(len(runs), dtype=np.int32), runs)
        labels.append(Column("", range(first_position, first_position + len(runs)), codes))
    split = None if pick.splits is None else columns(pick.splits)[0]
    lengths, used = (pixels.rows, pixels["n"]), {array.key for array in (*pick.labels, *pick.flags)}
    others = [array for array in pick.others if array.shape[0] in lengths or chooses_rows(array.key)]
    unused = {array.key: partial(values_in, array) for array in others if array.key not in used}
    return label_rows(pixels.rows, labels, flags, split, options=keys.options, locate=locate, unused=unused)


def _suggest_views(labels: Labels, channels: int) -> bool:
    """Whether the labels look like a flag of matching pairs, or leave every identity with one view."""
    flag = channels == 2 and set(labels.values) in ({0, 1}, {1})
    return flag or 1 < len(labels.values) == np.count_nonzero(labels.codes != CONFUSER)


def _mask(array: Array, pixels: Stack) -> Stack:
    mask = axes.axes_like(array, pixels)
    if (mask["n"], mask["v"], mask["c"], mask.size) != (pixels["n"], pixels["v"], 1, pixels.size):
        raise PatchmillError(
            f"{array.file}: {listed([array])} does not give one mask for each patch of {listed([pixels.array])}; "
            "save them with the same count and size, or rename the masks to leave them out"
        )
    axes.check_limits(mask)
    return mask


def _account(picks: list[Pick], stacks: list[Stack], positional: bool) -> list[str]:
    """Counts are left out, so that the files of a folder give the same few lines."""

    def line(topic: str, phrases: Iterable[str | None], note: str, absent: str = "none") -> str:
        return f"{topic}: {some_of(list(dict.fromkeys(filter(None, phrases)))) or absent} ({note})"

    labels = [pick.identity or ",".join(array.key for array in pick.labels) for pick in picks]
    confusers = [array.key for pick in picks for array in ((pick.pixels,) if pick.confusers else pick.flags)]
    masks = [pick.mask.key for pick in picks if pick.mask]
    return [
        line("patches", (pick.pixels.key for pick in picks if not pick.confusers), "--patches-key"),
        line("labels", labels, "--labels-key", "the position of each group of views" if positional else "none"),
        line("confusers", confusers, "--confusers-key", "only rows that their label marks, such as -1"),
        line("splits", (pick.splits.key if pick.splits else pick.split for pick in picks), "--split", "none named"),
        line("axes as stored", (stack.order for stack in stacks), f"--axes: {LEGEND}"),
        line("channels", (CHANNELS[stack["c"]] for stack in stacks), "--axes"),
        f"masks stored apart: {some_of(masks) or 'none'}",
    ]
