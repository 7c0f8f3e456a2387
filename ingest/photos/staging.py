"""A scene's patches, in a file of their own until the corpus is written. What is staged is never cut again."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from patchmill.ingest.base.durable import atomic_write
from patchmill.ingest.corpus.manifest import digest_of
from patchmill.ingest.photos.keypoints import Gray
from patchmill.ingest.photos.linking import UNUSED
from patchmill.ingest.photos.reading import BadPhotoError, check_photo
from patchmill.ingest.photos.scenes.scene import Cutting, Scene
from patchmill.ingest.sources.source import BLOCK_BYTES, Block

STAGE_VERSION = 3
"""Files that were staged in another layout are cut again."""


def content_of(scene: Scene) -> str:
    """A digest of its photos, whatever their names. Each one's own is noted in the scene, as is a bad header."""
    digest = xxhash.xxh3_128()
    for file in scene.photos:
        try:
            check_photo(file)
            digest.update(data := file.read_bytes())
            scene.digests.append(xxhash.xxh3_128_hexdigest(data))
            if scene.masks:
                scene.masks.check(file)
        except BadPhotoError as error:
            scene.bad[file] = error
    return digest.hexdigest()


@dataclass(eq=False)
class Job:
    """A scene on its way into the corpus. Its file holds a line of JSON, the labels as a .npy, and then the patches."""

    source: Path
    scene: Scene
    split: str
    board: str
    content: str = ""
    overlaps: bool = False
    """Another scene shows some of the same things."""
    held_out: Sequence[int] = ()
    """The identities that go to val, while the others train."""

    def stage(self, cutting: Cutting, folder: Path, workers: int) -> Self:
        scene, self.shape = self.scene, cutting.geometry.shape
        stamps = [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, scene.truth)]
        masks = map(scene.masks.files.get, scene.photos) if scene.masks else ()
        hidden = [mask and xxhash.xxh3_128_hexdigest(mask.read_bytes()) for mask in masks]
        self.file = folder / digest_of([STAGE_VERSION, self.content, asdict(cutting), stamps, hidden])
        if not self.file.exists():
            _write(self.file, scene, cutting, np.random.default_rng([cutting.seed, int(self.content, 16)]), workers)
        with self.file.open("rb") as stream:
            facts = json.loads(stream.readline())
            self.labels: NDArray[np.intp] = np.lib.format.read_array(stream)
            """Each staged patch's. Those that are set to UNUSED do not enter the corpus."""
            self._start = stream.tell()
        for number, reason in facts["bad"]:
            scene.bad[scene.photos[number]] = BadPhotoError(scene.photos[number], reason)
        self.counts: list[int] = facts["counts"]
        self.marks: list[str] = facts["marks"]
        self.pixels: int = facts["pixels"]
        self.spare: list[int] = facts["spare"]
        return self

    @property
    def identities(self) -> int:
        return len(np.unique(self.labels[self.labels >= 0]))

    def patches(self, rows: NDArray[np.integer]) -> Gray:
        return np.asarray(np.memmap(self.file, np.uint8, "r", self._start, (len(self.labels), *self.shape))[rows])

    def blocks(self, first: int = 0) -> Iterator[Block]:
        """The patches that enter the corpus, from this one on."""
        rows, step = np.flatnonzero(self.labels != UNUSED), max(1, BLOCK_BYTES // math.prod(self.shape))
        return (Block(self.patches(rows[start : start + step])) for start in range(first, len(rows), step))


def _write(file: Path, scene: Scene, cutting: Cutting, rng: np.random.Generator, workers: int) -> None:
    views = scene.views(cutting, rng, workers)
    facts = {
        "bad": [(number, scene.bad[photo].reason) for number, photo in enumerate(scene.photos) if photo in scene.bad],
        "counts": [len(view.labels) for view in views],
        "marks": sorted(scene.marks.values()),
        "pixels": sum(frame.pixels.size for frame in scene.frames.values()),
        "spare": scene.spare,
    }
    with atomic_write(file) as stream:
        stream.write(json.dumps(facts).encode() + b"\n")
        np.save(stream, np.concatenate([np.empty(0, int), *(view.labels for view in views)], dtype=np.int32))
        stream.writelines(patches.tobytes() for patches in scene.patches(views, cutting.geometry, workers))
