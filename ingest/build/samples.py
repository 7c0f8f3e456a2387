"""Which rows make which sample. A corpus may have millions, so they are columns, and their labels are not copied."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.typing import NDArray

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.labels import CONFUSER, Label, labels_as_json, plain_label
from patchmill.ingest.base.limits import MAX_LABEL_CHARACTERS
from patchmill.ingest.corpus.reading import Corpus, Indices
from patchmill.ingest.sources.source import Part

CONFUSERS_A_BLOCK = 64
"""A block's checksum is verified whole on first use, so blocks are small."""

SHUFFLE_SEED = 0x5EED


@dataclass(frozen=True)
class Samples:
    """Identities, and blocks of confusers, which have no label."""

    labels: list[Label | None]
    splits: list[str]
    scopes: list[int | None]
    """The source within which alone a label names its identity; None where it does so in all."""

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, numbers: Indices) -> "Samples":
        some = numbers.tolist()
        return Samples([self.labels[n] for n in some], [self.splits[n] for n in some], [self.scopes[n] for n in some])

    def order(self) -> Indices:
        """Split by split: identities in a seeded shuffle that no row order or shard size changes, then confusers."""
        names = sorted(set(self.splits), key=lambda name: (name != "train", name))
        splits = np.fromiter(map(names.index, self.splits), np.int32)
        is_block = np.fromiter((label is None for label in self.labels), bool)
        texts = map("[{}, {}]".format, labels_as_json(self.labels), labels_as_json(self.scopes))
        shuffled = np.fromiter((xxhash.xxh3_64_intdigest(text.encode(), SHUFFLE_SEED) for text in texts), np.uint64)
        return np.lexsort((shuffled * ~is_block, is_block, splits))


class Numbering:
    """Numbers the samples as they are met, after the identities of the corpus that is appended to.

    Labels that read alike are one, spelled as the corpus first had it.
    """

    def __init__(self, base: Corpus | None, tracks: Mapping[Label, Label]) -> None:
        self.samples = Samples([], [], [])
        self.respelled: dict[Label, Label] = {}
        """Labels that join an identity whose label reads the same but has another type, each with that label."""
        self.namesakes: dict[int, int] = {}
        """Identities whose label another split has too, each with the first identity of that label."""
        self._tracks = tracks
        self._numbers: defaultdict[int | None, defaultdict[str, dict[Label, int]]]
        self._numbers = defaultdict(lambda: defaultdict(dict))
        """By scope, split and plain label."""
        self._confusers: Counter[str] = Counter()
        self._blocks: defaultdict[str, array[int]] = defaultdict(lambda: array("i"))
        if base is not None:
            splits, scopes = [shard.split for shard in base.manifest.shards], base.index["scope"].to_pylist()
            for sample in base.identities():
                label, split, scope = base.label(sample), splits[base.shard_of[sample]], scopes[sample]
                assert label is not None
                self._numbers[scope][split][plain_label(label)] = self._new(label, split, scope)
        self._stored = len(self.samples)

    def of_rows(
        self, part: Part, rows: Indices | slice, split: str, scope: int | None, follow: bool
    ) -> NDArray[np.int32]:
        """With `follow`, the views of an identity that the corpus holds in another split go there."""
        if part.labels is None:
            raise PatchmillError(f"{part.file} has patches but no labels; {part.remedy_unlabelled}")
        codes = part.labels.codes[rows]
        lookup = np.zeros(len(part.labels.values) + 1, np.int32)
        for code in np.flatnonzero(np.bincount(codes + 1)[1:]).tolist():
            label = part.labels.values[code]
            if len(str(label)) > MAX_LABEL_CHARACTERS:
                where = part.locate(int(np.argmax(part.labels.codes == code)))
                raise PatchmillError(f"{where}: the label is past the limit of {MAX_LABEL_CHARACTERS} characters")
            if part.global_ids and scope is None:
                label = self._tracks.get(label, label)
            lookup[code] = self._of_identity(label, split, scope, follow)
        numbers, loose = lookup[codes], np.flatnonzero(codes == CONFUSER)
        numbers[loose] = self._of_confusers(len(loose), split)
        return numbers

    def _of_identity(self, label: Label, split: str, scope: int | None, follow: bool) -> int:
        plain, by_split = plain_label(label), self._numbers[scope]
        if (number := by_split[split].get(plain)) is None:
            namesakes = [known[plain] for known in by_split.values() if plain in known]
            if not namesakes:
                number = by_split[split][plain] = self._new(label, split, scope)
                return number
            namesake = min(namesakes)
            if follow and namesake < self._stored:
                number = namesake
            else:
                number = by_split[split][plain] = self._new(self.samples.labels[namesake], split, scope)
                self.namesakes[number] = namesake
        if (spelled := self.samples.labels[number]) not in (label, None):
            self.respelled[label] = spelled
        return number

    def _of_confusers(self, count: int, split: str) -> NDArray[np.int32]:
        places, blocks = self._confusers[split] + np.arange(count), self._blocks[split]
        self._confusers[split] += count
        while len(blocks) * CONFUSERS_A_BLOCK < self._confusers[split]:
            blocks.append(self._new(None, split, None))
        return np.frombuffer(blocks, np.int32)[places // CONFUSERS_A_BLOCK]

    def _new(self, label: Label | None, split: str, scope: int | None) -> int:
        self.samples.labels.append(label)
        self.samples.splits.append(split)
        self.samples.scopes.append(scope)
        return len(self.samples.labels) - 1
