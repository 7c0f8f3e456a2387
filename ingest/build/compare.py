"""A corpus against one of its sources: every label, pixel, mask, reference and angle, and the geometry."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import AmbiguousSourceError, PatchmillError
from patchmill.ingest.base.labels import CONFUSER, Label, board_of, last_field, plain_label
from patchmill.ingest.base.progress import Progress
from patchmill.ingest.build.plan import SourceRows
from patchmill.ingest.build.quantise import largest_value, quantise
from patchmill.ingest.build.repeats import Digests, Flags, label_keys, stored_keys, stored_parts
from patchmill.ingest.corpus.index import patch_digests, printable
from patchmill.ingest.corpus.manifest import Encoding, SourceEntry, digest_of, same_radius
from patchmill.ingest.corpus.reading import Corpus, Indices, Rows, groups
from patchmill.ingest.corpus.sample import VALID, Origin, dequantise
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
    comparer = _Comparer(corpus, ordinal, source)
    result, rows = comparer.result, comparer.rows
    for difference in _other_geometry(source, comparer.entry, corpus.manifest.encoding):
        result.note(difference)
    with Progress("comparing", len(rows)) as progress:
        for start, part in zip(rows.starts, source.parts, strict=False):
            comparer.compare_part(part, start, progress)
    if (extra := len(comparer.patches) - result.compared) > 0:
        result.note(f"{source.path} lacks {extra:,} patches that the corpus took from it", extra)
    labels = map(corpus.label, sorted(comparer.affected))
    result.identities = [label for label in labels if label is not None]
    return result


class _Comparer:
    def __init__(self, corpus: Corpus, ordinal: int, source: Source) -> None:
        self.corpus, self.entry, self.rows = corpus, corpus.manifest.sources[ordinal], SourceRows([source], ordinal)
        self.result, self.affected = Comparison(), set[int]()
        self._labels = [corpus.label(sample) for sample in range(len(corpus))]
        index, rows = corpus.patch_index, corpus.patch_index["row"].to_numpy()
        patches = np.flatnonzero(index["source"].to_numpy() == ordinal)
        self.patches = patches = patches[np.argsort(rows[patches], kind="stable")]
        self._places = {}
        for _, among in groups(stored_parts(corpus)[patches]):
            held = patches[among]
            self._places[_place(str(index["file"][held[0]]), str(index["key"][held[0]]))] = rows[held], held

    def compare_part(self, part: Part, start: int, progress: Progress) -> None:
        assert part.labels is not None
        encoding, values = self.corpus.manifest.encoding, part.labels.values
        held, bad = np.zeros((2, part.rows), bool)
        for first, block in blocks_of(part):
            rows = first + np.arange(len(block))
            patches = prepare(block, encoding.shape, resize=self.entry.resized, largest=largest_value(encoding))
            labels = [None if code == CONFUSER else values[code] for code in part.labels.codes[rows].tolist()]
            found = np.concatenate([self._find(origin) for origin in self.rows.origins(start + rows)])
            held[rows] = found >= 0
            if (found >= 0).any():
                for row, what in self._differences(part, start + rows, patches, labels, found):
                    self.result.note(f"{part.locate(first + row)}: {what}")
            if (found < 0).any():
                repeated = (found < 0) & self._has_alike(patches, labels)
                held[rows] |= repeated
                self.result.repeats += int(repeated.sum())
            bad[rows[list(patches.bad)]] = True
            if isinstance(block, BadRows) and block.spoils_part:
                bad[:] = True
            progress.advance(len(block))
        self.result.skipped += int(np.count_nonzero(bad & ~held))
        for row in np.flatnonzero(~bad & ~held).tolist():
            self.result.note(f"{part.locate(row)}: the corpus does not hold it")

    def _differences(
        self, part: Part, positions: Indices, patches: Patches, labels: list[Label | None], found: Indices
    ) -> Iterator[tuple[int, str]]:
        corpus, rows = self.corpus, np.flatnonzero(found >= 0)
        samples, views = corpus.locate(found[rows])
        kept, values = corpus.gather(samples, views), patches.values[rows]
        error = np.abs(dequantise(kept.pixels, kept.range) - values).max((1, 2))
        allowed = _allowed_error(kept, values, patches.pixels.dtype == np.uint8)
        masks = VALID if kept.mask is None else kept.mask, VALID if patches.mask is None else patches.mask[rows]
        other_mask = np.broadcast_to(np.not_equal(*masks), values.shape).max((1, 2))
        angles, kept_angles = self.rows.angles[positions[rows]], corpus.angles_of(samples, views)
        other_angle = ~np.isclose(angles, kept_angles, rtol=0, atol=0, equal_nan=True)
        angles, kept_angles = np.degrees(angles), np.degrees(kept_angles)
        other_kind = self.rows.is_reference[positions[rows]] != corpus.is_reference(samples, views)
        self.result.compared += len(rows)
        self.result.largest_error = max(self.result.largest_error, float(error.max()))
        for n, row in enumerate(rows.tolist()):
            held = self._labels[samples[n]]
            if row in patches.bad:
                what = f"{patches.bad[row]}, but the corpus holds it"
            elif not _same_identity(labels[row], held, part, self.entry):
                what = f"its label is {json.dumps(labels[row], ensure_ascii=False)}, but the corpus holds it"
            elif error[n] > allowed[n]:
                what = f"a pixel differs by {error[n]:.3g} from the corpus's,"
            elif other_mask[n]:
                what = "the mask differs from the corpus's,"
            elif self.entry.annotated and other_kind[n]:
                what = "it is a reference in only one of the source and the corpus,"
            elif self.entry.annotated and other_angle[n]:
                what = f"its viewing angle is {angles[n]:.6g}°, but the corpus's is {kept_angles[n]:.6g}°,"
            else:
                continue
            self.affected.add(int(samples[n]))
            yield row, f"{what} under {json.dumps(held, ensure_ascii=False)}"

    def _find(self, origin: Origin) -> Indices:
        """Rows of `patch_index`; -1 for what the corpus lacks."""
        place = _place(origin.file, origin.key)
        if place not in self._places:
            return np.full(len(origin.rows), -1)
        held, patches = self._places[place]
        at = np.searchsorted(held, origin.rows).clip(max=len(held) - 1)
        return np.where(held[at] == origin.rows, patches[at], -1)

    def _has_alike(self, patches: Patches, labels: list[Label | None]) -> Flags:
        """Whether the corpus has each of these patches under its label, from whichever file."""
        records = quantise(patches, self.corpus.manifest.encoding)
        keys = label_keys(labels) ^ patch_digests(records["pixels"], records["range"])
        alike: Flags = self._keys[np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)] == keys
        alike[records["skipped"]] = False
        return alike

    @cached_property
    def _keys(self) -> Digests:
        return np.sort(stored_keys(self.corpus))


def _place(file: str, key: str) -> tuple[str, str]:
    """Without the source's own name, which may have changed since."""
    return printable(file).partition("/")[2], printable(key)


def _other_geometry(source: Source, entry: SourceEntry, encoding: Encoding) -> Iterator[str]:
    patch_types = {part.patch_type: part.place for part in source.parts if part.patch_type}
    for patch_type, place in patch_types.items():
        if (patch_type == "log-polar") != encoding.log_polar or entry.patch_type not in (None, patch_type):
            yield f"{place}: its patches are declared {patch_type}, unlike the corpus's"
    for scale, place in {part.scale: part.place for part in source.parts if part.scale}.items():
        if encoding.radii and not same_radius(scale, encoding.radii[1]):
            yield f"{place}: its scale is {scale:g}, but the corpus's outer radius is {encoding.radii[1]:g}"


def _same_identity(label: Label | None, held: Label | None, part: Part, entry: SourceEntry) -> bool:
    """A global track id may be held without its board, or with the one that another source gave it."""
    if label is None or held is None:
        return label is held
    if part.global_ids and not (entry.annotated and board_of(label) and board_of(held)):
        label, held = last_field(label), last_field(held)
    return plain_label(label) == plain_label(held)


def _allowed_error(kept: Rows, values: NDArray[np.float32], was_8_bit: bool) -> NDArray[np.floating]:
    """Half a step where patches were quantised, plus the rounding of the stored type."""
    rounding = np.finfo(np.float16 if kept.pixels.dtype == np.float16 else np.float32)
    allowed: NDArray[np.float32] = (
        2 * rounding.eps * np.abs(values).max((1, 2)) + 256 * np.finfo(np.float32).tiny + rounding.smallest_subnormal
    )
    return 2 * allowed + kept.range[:, 1] / 2 if kept.pixels.dtype == np.uint8 and not was_8_bit else allowed


def _reopen(corpus: Corpus, path: str | os.PathLike[str]) -> tuple[int, Source]:
    """Which of the corpus's sources `path` is, and `path` opened with the flags that ingest was given for it."""
    entries, failure = corpus.manifest.sources, None
    if all(entry.format == "photos" for entry in entries):
        raise PatchmillError(
            f"{corpus.path} was cut from photos, which hold no patches to compare; leave out --against"
        )
    candidates: list[tuple[bool, bool, int, Source]] = []
    for stored in {digest_of(entry.options): entry.options for entry in entries}.values():
        options = replace(ReadOptions(**stored), labels_key=tuple(stored["labels_key"]))
        try:
            try:
                sources = [open_source(path, options)]
            except AmbiguousSourceError:
                if "negative_labels" in stored:
                    raise
                # Earlier releases chose for themselves what labels below -1 are. The signature tells which it was.
                sources = [
                    open_source(path, replace(options, negative_labels="confusers")),
                    open_source(path, replace(options, negative_labels="identities")),
                ]
        except PatchmillError as error:
            failure = error
            continue
        for source in sources:
            signature, name = survey(source).signature, source.name_of(source.path)
            for n, entry in enumerate(entries):
                if entry.options == stored and all(part.labels for part in source.parts):
                    candidates.append((entry.signature == signature, entry.name == name, n, source))
    if not candidates and failure is not None:
        raise failure
    best = max(candidates, key=lambda candidate: candidate[:2], default=None)
    if best is None or not (best[0] or best[1] or len(entries) == 1):
        raise PatchmillError(f"{path} is none of the corpus's sources: {', '.join(entry.name for entry in entries)}")
    return best[2:]
