"""A scene's patches, in a file of their own until the corpus is written. What is staged is never cut again."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from patchmill.ingest.base.durable import atomic_write
from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.corpus.manifest import digest_of
from patchmill.ingest.photos.cutter import Geometry, cut
from patchmill.ingest.photos.reading import BadPhotoError, Photo, check_photo
from patchmill.ingest.photos.scenes.scene import Scene, View
from patchmill.ingest.sources.source import BLOCK_BYTES, Block


@dataclass(frozen=True, kw_only=True)
class Cutting:
    """What decides a scene's patches, besides the scene."""

    geometry: Geometry
    identities: int
    """At most, for each of its photos."""
    seed: int


def content_of(scene: Scene) -> str:
    """A digest of its photos, whatever their names. Those with a bad header are noted in the scene."""
    digest = xxhash.xxh3_128()
    for file in scene.photos:
        try:
            check_photo(file)
            digest.update(file.read_bytes())
        except BadPhotoError as error:
            scene.bad[file] = error
    return digest.hexdigest()


@dataclass
class Job:
    """A scene on its way into the corpus. Its file holds a line of JSON, the labels as a .npy, and then the patches."""

    source: Path
    scene: Scene
    split: str
    content: str = ""

    @property
    def board(self) -> str:
        return self.scene.board(self.source)

    def stage(self, cutting: Cutting, folder: Path, workers: int) -> Self:
        scene, self.shape = self.scene, cutting.geometry.shape
        stamps = [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, scene.truth)]
        self.file = folder / digest_of([self.content, asdict(cutting), stamps])
        if not self.file.exists():
            _write(self.file, scene, cutting, np.random.default_rng([cutting.seed, int(self.content, 16)]), workers)
        with self.file.open("rb") as stream:
            for number, reason in json.loads(stream.readline()):
                scene.bad[scene.photos[number]] = BadPhotoError(scene.photos[number], reason)
            self.labels: NDArray[np.int32] = np.lib.format.read_array(stream)
            self.start = stream.tell()
        self.identities = int(self.labels.max(initial=-1)) + 1
        return self

    def read(self, first: int) -> Iterator[Block]:
        size = math.prod(self.shape)
        with self.file.open("rb") as stream:
            stream.seek(self.start + first * size)
            while data := stream.read(max(1, BLOCK_BYTES // size) * size):
                yield Block(np.frombuffer(data, np.uint8).reshape(-1, *self.shape))


def _write(file: Path, scene: Scene, cutting: Cutting, rng: np.random.Generator, workers: int) -> None:
    def patches(view: View) -> bytes:
        photo = view.photo if isinstance(view.photo, Photo) else scene.read(view.photo)
        return cut(photo.pixels, photo.to_upright(view.keypoints), cutting.geometry).tobytes()

    views = scene.views(cutting.geometry, cutting.identities * len(scene.photos), rng, workers)
    bad = [(number, scene.bad[photo].reason) for number, photo in enumerate(scene.photos) if photo in scene.bad]
    with atomic_write(file) as stream:
        stream.write(json.dumps(bad).encode() + b"\n")
        np.save(stream, np.concatenate([np.empty(0, int), *(view.labels for view in views)], dtype=np.int32))
        stream.writelines(ordered_map(patches, views, workers))
