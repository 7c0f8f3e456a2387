"""A corpus against one of its sources: every label, pixel, mask, reference and angle, and the geometry."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import AmbiguousSourceError, PatchmillError
from patchmill.ingest.base.labels import CONFUSER, Label, board_of, last_field, plain_label
from patchmill.ingest.base.progress import Progress
from patchmill.ingest.build.plan import SourceRows
from patchmill.ingest.build.quantise import largest_value, quantise
from patchmill.ingest.build.repeats import Digests, Flags, label_keys, stored_keys
from patchmill.ingest.corpus.index import patch_digests, printable
from patchmill.ingest.corpus.manifest import Encoding, SourceEntry, digest_of, same_radius
from patchmill.ingest.corpus.reading import Corpus, Indices, Rows, groups
from patchmill.ingest.corpus.sample import VALID, dequantise
from patchmill.ingest.sources import open_source
from patchmill.ingest.sources.patches import Patches, blocks_of, prepare
from patchmill.ingest.sources.source import BadRows, Part, ReadOptions, Source
from patchmill.ingest.sources.survey import survey

SHOWN = 20


@dataclass
class Comparison:
    compared: int = 0
    skipped: int = 0
    """Rows that are bad in the source, and that the corpus rightly lacks."""
    repeats: int = 0
    """Rows that the corpus holds from another file."""
    largest_error: float = 0.0
    differences: int = 0
    examples: list[str] = field(default_factory=list)
    identities: list[Label] = field(default_factory=list)
    """The labels under which the corpus holds a patch that differs."""

    def note(self, difference: str, count: int = 1) -> None:
        self.differences += count
        if len(self.examples) < SHOWN:
            self.examples.append(difference)


def compare(corpus: Corpus, path: str | os.PathLike[str]) -> Comparison:
    ordinal, source = _reopen(corpus, path)
    entry, encoding = corpus.manifest.sources[ordinal], corpus.manifest.encoding
    rows, stored, result = SourceRows([source], ordinal), _StoredRows(corpus, ordinal), Comparison()
    labels = [corpus.label(sample) for sample in range(len(corpus))]
    affected: set[int] = set()
    for difference in _other_geometry(source, entry, encoding):
        result.note(difference)
    with Progress("comparing", len(rows)) as progress:
        for start, part in zip(rows.starts, source.parts, strict=False):
            held, bad = np.zeros((2, part.rows), bool)
            for first, block in blocks_of(part):
                patches = prepare(block, encoding.shape, resize=entry.resized, largest=largest_value(encoding))
                origins = rows.origins(start + first + np.arange(len(block)))
                found = np.concatenate([stored.find(origin.file, origin.key, origin.rows) for origin in origins])
                held[first : first + len(block)] = found >= 0
                if (found < 0).any():
                    repeated = (found < 0) & stored.has_alike(patches, part, first)
                    held[first : first + len(block)] |= repeated
                    result.repeats += int(repeated.sum())
                bad[[first + row for row in patches.bad]] = True
                if isinstance(block, BadRows) and block.spoils_part:
                    bad[:] = True
                differences = dict(_differences(corpus, labels, part, first, patches, found, result, entry))
                if entry.annotated:
                    differences = dict(_other_annotations(corpus, rows, start + first, found)) | differences
                for row, what in sorted(differences.items()):
                    result.note(f"{part.locate(first + row)}: {what}")
                    affected.add(int(corpus.locate(found[row : row + 1])[0][0]))
                progress.advance(len(block))
            result.skipped += int(np.count_nonzero(bad & ~held))
            for row in np.flatnonzero(~bad & ~held).tolist():
                result.note(f"{part.locate(row)}: the corpus does not hold it")
    if (extra := stored.count - result.compared) > 0:
        result.note(f"{source.path} lacks {extra:,} patches that the corpus took from it", extra)
    affected_labels = (labels[sample] for sample in sorted(affected))
    result.identities = [label for label in affected_labels if label is not None]
    return result


def _quoted(label: Label | None) -> str:
    return json.dumps(label, ensure_ascii=False)


def _other_geometry(source: Source, entry: SourceEntry, encoding: Encoding) -> Iterator[str]:
    patch_types = {part.patch_type: part.place for part in source.parts if part.patch_type}
    for patch_type, place in patch_types.items():
        if (patch_type == "log-polar") != encoding.log_polar or entry.patch_type not in (None, patch_type):
            yield f"{place}: its patches are declared {patch_type}, unlike the corpus's"
    for scale, place in {part.scale: part.place for part in source.parts if part.scale}.items():
        if encoding.radii and not same_radius(scale, encoding.radii[1]):
            yield f"{place}: its scale is {scale:g}, but the corpus's outer radius is {encoding.radii[1]:g}"


def _other_annotations(corpus: Corpus, rows: SourceRows, start: int, found: Indices) -> Iterator[tuple[int, str]]:
    held = np.flatnonzero(found >= 0)
    samples, views = corpus.locate(found[held])
    angles, kept = rows.angles[start + held], corpus.angles_of(samples, views)
    for n in np.flatnonzero((angles != kept) & ~(np.isnan(angles) & np.isnan(kept))):
        yield int(held[n]), f"its viewing angle is {_degrees(angles[n])}, but the corpus's is {_degrees(kept[n])}"
    is_reference = rows.is_reference[start + held]
    for n in np.flatnonzero(is_reference != corpus.is_reference(samples, views)):
        yield int(held[n]), f"it is {'a' if is_reference[n] else 'not a'} reference, unlike the corpus's patch"


def _degrees(angle: float) -> str:
    return "unknown" if np.isnan(angle) else f"{np.degrees(angle):.6g}°"


def _same_identity(label: Label | None, held: Label | None, part: Part, entry: SourceEntry) -> bool:
    """A global track id may be held without its board, or with the one that another source gave it."""
    if label is None or held is None:
        return label is held
    if part.global_ids and not (entry.annotated and board_of(label) and board_of(held)):
        label, held = last_field(label), last_field(held)
    return plain_label(label) == plain_label(held)


def _allowed_error(kept: Rows, values: NDArray[np.float32], quantised: bool) -> NDArray[np.floating]:
    """Half a step where patches were quantised, plus the rounding of the stored type."""
    rounding = np.finfo(np.float16 if kept.pixels.dtype == np.float16 else np.float32)
    allowed: NDArray[np.float32] = (
        2 * rounding.eps * np.abs(values).max((1, 2)) + 256 * np.finfo(np.float32).tiny + rounding.smallest_subnormal
    )
    return 2 * allowed + kept.range[:, 1] / 2 if quantised else allowed


def _differences(
    corpus: Corpus,
    labels: list[Label | None],
    part: Part,
    first: int,
    patches: Patches,
    found: Indices,
    result: Comparison,
    entry: SourceEntry,
) -> Iterator[tuple[int, str]]:
    rows = np.flatnonzero(found >= 0)
    if not len(rows):
        return
    samples, views = corpus.locate(found[rows])
    kept, values = corpus.gather(samples, views), patches.values[rows]
    error = np.abs(dequantise(kept.pixels, kept.range) - values).max((1, 2))
    allowed = _allowed_error(kept, values, quantised=kept.pixels.dtype == np.uint8 and patches.pixels.dtype != np.uint8)
    masks = np.not_equal(
        VALID if kept.mask is None else kept.mask, VALID if patches.mask is None else patches.mask[rows]
    )
    other_mask = np.broadcast_to(masks, values.shape).max((1, 2))
    result.compared += len(rows)
    result.largest_error = max(result.largest_error, float(error.max()))

    assert part.labels is not None
    for n, (row, code) in enumerate(zip(rows.tolist(), part.labels.codes[first + rows].tolist(), strict=True)):
        label, held = None if code == CONFUSER else part.labels.values[code], labels[samples[n]]
        if row in patches.bad:
            yield row, f"{patches.bad[row]}, but the corpus holds it under {_quoted(held)}"
        elif not _same_identity(label, held, part, entry):
            yield row, f"its label is {_quoted(label)}, but the corpus holds it under {_quoted(held)}"
        elif error[n] > allowed[n]:
            yield row, f"a pixel differs by {error[n]:.3g} from the corpus's, under {_quoted(held)}"
        elif other_mask[n]:
            yield row, f"the mask differs from the corpus's, under {_quoted(held)}"


class _StoredRows:
    """From a source's file, key and row to the patch in the corpus."""

    def __init__(self, corpus: Corpus, source: int) -> None:
        patches = np.flatnonzero(corpus.patch_index["source"].to_numpy() == source)
        self.count, self._corpus = len(patches), corpus
        files, keys = (corpus.patch_index[name].combine_chunks() for name in ("file", "key"))
        rows = corpus.patch_index["row"].to_numpy()
        file_names, key_names = files.dictionary.to_pylist(), keys.dictionary.to_pylist()
        patches = patches[np.argsort(rows[patches], kind="stable")]
        places = files.indices.to_numpy().astype(np.int64) * len(key_names) + keys.indices.to_numpy()
        self._places = {}
        for place, among in groups(places[patches]):
            file, key = divmod(place, len(key_names))
            self._places[_within_source(file_names[file]), key_names[key]] = rows[patches[among]], patches[among]

    def find(self, file: str, key: str, rows: list[int]) -> Indices:
        """Rows of `patch_index`; -1 for what the corpus lacks."""
        place = _within_source(printable(file)), printable(key)
        if place not in self._places:
            return np.full(len(rows), -1)
        held, patches = self._places[place]
        at = np.searchsorted(held, rows).clip(max=len(held) - 1)
        return np.where(held[at] == rows, patches[at], -1)

    def has_alike(self, patches: Patches, part: Part, first: int) -> Flags:
        """Whether the corpus has each of these patches under its label, from whichever file."""
        assert part.labels is not None
        records = quantise(patches, self._corpus.manifest.encoding)
        codes = part.labels.codes[first : first + len(patches)].tolist()
        keys = label_keys(None if code == CONFUSER else part.labels.values[code] for code in codes)
        keys ^= patch_digests(records["pixels"], records["range"])
        alike: Flags = self._keys[np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)] == keys
        alike[records["skipped"]] = False
        return alike

    @cached_property
    def _keys(self) -> Digests:
        return np.sort(stored_keys(self._corpus))


def _within_source(file: str) -> str:
    """The source itself may have been renamed since."""
    return file.partition("/")[2]


def _reopen(corpus: Corpus, path: str | os.PathLike[str]) -> tuple[int, Source]:
    """Which of the corpus's sources `path` is, and `path` opened with the flags that ingest was given for it."""
    entries, failure = corpus.manifest.sources, None
    if all(entry.format == "photos" for entry in entries):
        raise PatchmillError(
            f"{corpus.path} was cut from photos, which hold no patches to compare; leave out --against"
        )
    candidates: list[tuple[bool, bool, int, Source]] = []
    for options in {digest_of(entry.options): entry.options for entry in entries}.values():
        try:
            sources = _opened(path, options)
        except PatchmillError as error:
            failure = error
            continue
        for source in sources:
            signature, name = survey(source).signature, source.name_of(source.path)
            candidates += [
                (entry.signature == signature, entry.name == name, n, source)
                for n, entry in enumerate(entries)
                if entry.options == options and all(part.labels for part in source.parts)
            ]
    if not candidates and failure is not None:
        raise failure
    best = max(candidates, key=lambda candidate: candidate[:2], default=None)
    if best is None or not (best[0] or best[1] or len(entries) == 1):
        raise PatchmillError(f"{path} is none of the corpus's sources: {', '.join(entry.name for entry in entries)}")
    return best[2:]


def _opened(path: str | os.PathLike[str], stored: dict[str, Any]) -> list[Source]:
    """Earlier releases chose for themselves what labels below -1 are. Of both readings, the signature tells which."""
    options = replace(ReadOptions(**stored), labels_key=tuple(stored["labels_key"]))
    try:
        return [open_source(path, options)]
    except AmbiguousSourceError:
        if "negative_labels" in stored:
            raise
    return [
        open_source(path, replace(options, negative_labels="confusers")),
        open_source(path, replace(options, negative_labels="identities")),
    ]
