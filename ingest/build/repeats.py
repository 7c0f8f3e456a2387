"""Rows that another file has already given: stored twice, they would be each other's perfect positives.

A row is known by its pixels as stored and the last field of its label. Every corpus's indexes hold both, and neither
depends on a file's name or place.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from patchmill.ingest.base.errors import RefusedPatchesError
from patchmill.ingest.base.labels import Label, last_field
from patchmill.ingest.base.progress import log
from patchmill.ingest.base.text import some_of
from patchmill.ingest.build.plan import Plan
from patchmill.ingest.corpus.reading import Corpus, Indices

Digests = NDArray[np.uint64]
Flags = NDArray[np.bool_]


class Contents(NamedTuple):
    """What reading has shown of each row."""

    digests: Digests
    flat: Flags
    bad: Flags


def label_keys(labels: Iterable[Label | None]) -> Digests:
    """What a patch's digest is combined with. The fields before the last may be a file's name."""
    return _hashes(None if label is None else str(last_field(label)) for label in labels)


def stored_keys(corpus: Corpus) -> Digests:
    of_samples = label_keys(map(corpus.label, range(len(corpus))))
    keys: Digests = corpus.patch_index["digest"].to_numpy() ^ of_samples.repeat(corpus.views)
    return keys


def find_repeats(plan: Plan, contents: Contents) -> Flags:
    """The rows to leave out. Files that merely have some patches in common are kept whole."""
    rows, keys = plan.rows, _keys(plan, contents)
    old, repeats = len(keys) - len(rows), np.zeros(len(rows), bool)
    if np.diff(np.sort(keys)).all():
        return repeats
    _, firsts, kinds = np.unique(keys, return_index=True, return_inverse=True)
    first = firsts[kinds]
    del firsts, kinds
    part_of = np.concatenate([stored_parts(plan.base), old + np.arange(len(rows.parts)).repeat(np.diff(rows.starts))])
    sizes, distinct = np.bincount(part_of), np.bincount(part_of[first == np.arange(len(keys))], minlength=1)
    file_starts: dict[object, int] = {}
    examples: dict[str, None] = {}
    for (number, _, part), (start, stop) in zip(rows.parts, pairwise(rows.starts.tolist()), strict=True):
        originals, bad, flat = first[old + start : old + stop], contents.bad[start:stop], contents.flat[start:stop]
        known = (originals < old + file_starts.setdefault((number, part.file), start)) & ~bad
        if not known.any():
            continue
        earlier, shared = np.unique(part_of[np.unique(originals[known])], return_counts=True)
        # Blank patches are alike by chance, so they prove nothing, unless they are as many too.
        telling, original = part_of[originals[known & ~flat]], int(originals[np.argmax(known)])
        twins = [original - old, start + int(np.argmax(known))] if original >= old else []
        splits = sorted({plan.samples.splits[sample] for sample in plan.sample_of_row[twins]})
        if len(splits) > 1 and part.labels is not None and not part.labels.values:
            continue  # splits may be meant to share their confusers
        if (known | bad).all() and (len(telling) or part.rows in sizes[earlier]):
            repeats[start:stop] = True
            if len(splits) > 1:
                raise RefusedPatchesError(
                    f"{part.file} repeats the patches of {_file_of(plan, original, old)}, so they would be in both "
                    f"{' and '.join(splits)}; leave one of the two out"
                )
        elif np.isin(earlier[shared == distinct[earlier]], telling).any():  # it has grown from an earlier part
            repeats[start:stop] = known
        else:
            continue
        examples[f"{part.file} has the patches of {_file_of(plan, original, old)}"] = None
    _keep_own_references(plan, repeats)
    if repeats.any():
        if (repeats | contents.bad).all():
            raise RefusedPatchesError(f"there is nothing new to add: {next(iter(examples))}")
        log.warning(f"left out {repeats.sum():,} of {len(rows):,} patches as repeats: {some_of(list(examples), 3)}")
    return repeats


def _hashes(values: Iterable[str | None]) -> Digests:
    return np.fromiter((xxhash.xxh3_64_intdigest(ascii(value).encode()) for value in values), np.uint64)


def _keys(plan: Plan, contents: Contents) -> Digests:
    """The corpus's rows, then the sources'. A reference serves only its own split, so each split may have it."""
    keys = contents.digests ^ label_keys(plan.samples.labels)[plan.sample_of_row]
    keys[contents.bad] = np.flatnonzero(contents.bad)
    base, references = plan.base, np.flatnonzero(plan.rows.is_reference)
    stored = stored_keys(base) if base else keys[:0]
    if base and base.has_references:
        held = np.flatnonzero(base.patch_index["reference"].fill_null(False).to_numpy())
        stored[held] ^= _hashes(base.index["split"].to_pylist())[base.locate(held)[0]]
    references = references[~np.isin(keys[references], stored)]  # format version 1 holds references as plain views
    keys[references] ^= _hashes(plan.samples.splits)[plan.sample_of_row[references]]
    return np.concatenate([stored, keys])


def stored_parts(base: Corpus | None) -> Indices:
    """A number for each array, table or image that a corpus's patches came from."""
    if base is None:
        return np.empty(0, np.int64)
    parts: Indices = base.patch_index["source"].to_numpy().astype(np.int64)
    for name in "file", "key":
        names = base.patch_index[name].combine_chunks()
        parts = np.unique(parts * len(names.dictionary) + names.indices.to_numpy(), return_inverse=True)[1]
    return parts


def _file_of(plan: Plan, row: int, old: int) -> str:
    if plan.base is not None and row < old:
        return f"{plan.base.patch_index['file'][row]}, which the corpus already holds"
    return plan.rows.origins(np.array([row - old]))[0].file


def _keep_own_references(plan: Plan, repeats: Flags) -> None:
    """An identity that joins no other source's cannot borrow its reference."""
    alone = np.array([scope is not None for scope in plan.samples.scopes])
    alone &= np.bincount(plan.sample_of_row[~repeats], minlength=len(alone)) > 0
    repeats[plan.rows.is_reference & alone[plan.sample_of_row]] = False
