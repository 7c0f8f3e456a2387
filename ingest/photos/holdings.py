"""What a corpus holds already, and so what may still enter. A photo that was cut twice would give each of its
keypoints two identities, perhaps in two splits.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain, count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.ingest.base.text import composed, printable, some_of
from patchmill.ingest.build.boards import stored_boards
from patchmill.ingest.corpus.index import patch_digests
from patchmill.ingest.corpus.manifest import SceneEntry
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.corpus.scenes import is_among, stored_scenes
from patchmill.ingest.photos.staging import Job
from patchmill.ingest.sources.image_files import has_image_suffix

SHARED_PATCHES = 3
"""So many equal patches come from one photo."""
CUT_AGAIN = "cut all the sources again with --overwrite"


class Holdings:
    """`corpus` is the one that is appended to, and `found` are all the scenes of the sources."""

    def __init__(self, corpus: Corpus | None, found: Sequence[Job]) -> None:
        self.corpus, self._found = corpus, found
        self._stored = {scene.content: scene for scene in stored_scenes(corpus)} if corpus else {}
        self._given = [self._stored[job.content] for job in found if job.content in self._stored]
        self._copies: list[Job] = []
        self.unseen: list[Job] = []
        """Those that are worth cutting, as far as their bytes tell."""
        contents = set(self._stored)
        for job in found:
            if job.content not in contents and len(job.scene.bad) < len(job.scene.photos):
                contents.add(job.content)
                self.unseen.append(job)
            elif job.content in contents:
                self._copies.append(job)

    @property
    def are_given(self) -> bool:
        """Whether the sources have a scene that the corpus holds."""
        return bool(self._given)

    def admit(self, staged: Sequence[Job]) -> list[Job]:
        """Those that share no photo with the corpus or each other. The most photos, then the largest, come first."""
        taken = [int(mark, 16) for scene in self._given for mark in scene.marks.split()]
        taken += [
            int(digest, 16) for job in self._copies if job.content in self._stored for digest in job.scene.digests
        ]
        stored = [int(mark, 16) for scene in self._stored.values() for mark in scene.marks.split()]
        admitted = set()
        for job in sorted(staged, key=lambda job: (-len(job.scene.photos), -job.pixels)):
            marks = [*job.marks, *job.scene.digests] if self._stored else job.marks
            if any(is_among(mark, taken) for mark in marks):
                self._copies.append(job)
            elif any(is_among(mark, stored) for mark in marks) or self._repeats_an_unmarked_scene(job):
                if job.scene.truth and not all(is_among(mark, stored) for mark in job.marks):
                    raise PatchmillError(
                        f"the corpus already holds a part of the {job.scene.kind} {job.scene.path}, so an append would "
                        f"store its points twice; {CUT_AGAIN}"
                    )
                self._copies.append(job)
            else:
                admitted.add(job.content)
                taken += [int(mark, 16) for mark in job.marks]
        if admitted and self._copies:
            copies = some_of([str(job.scene.path) for job in self._copies], 3)
            log.warning(f"left out as copies of other photos, or as already in the corpus: {copies}")
        return [job for job in staged if job.content in admitted]

    def nothing_to_add(self, sources: Sequence[Path]) -> PatchmillError:
        if self._copies and self.corpus and all(job in self._copies for job in self.unseen):
            return PatchmillError("there is nothing new to add: the corpus already holds these photos")
        return PatchmillError(f"there are no patches to add from {some_of(list(map(str, sources)))}")

    def name_boards(self, jobs: Sequence[Job], keep_splits: bool) -> None:
        """The models of one project share a board and its split. Photos that merely have one name do not."""
        known = (job for job in self._found if job.content in self._stored and job.scene.truth)
        joined = {job.scene.path: self._stored[job.content] for job in known}
        names = {path: scene.board for path, scene in joined.items()}
        taken = {board for board, _ in stored_boards(self.corpus)}
        for job in jobs:
            path = job.scene.path
            if path not in names:
                folder = job.source.resolve().parent if path == job.source else job.source.resolve()
                longer = f"{composed(printable(folder.name))}/{job.board}"
                choices = chain([job.board, longer], (f"{longer} ({number})" for number in count(2)))
                names[path] = next(name for name in choices if name not in taken)
                taken.add(names[path])
            job.board = names[path]
            if path in joined and not keep_splits:
                job.split = joined[path].split

    def entries(self, jobs: Sequence[Job], held_boards: Mapping[str, str]) -> list[SceneEntry]:
        """The corpus's scenes, once these have entered."""
        held = {**(self.corpus.manifest.held_boards if self.corpus else {}), **held_boards}
        new = (
            SceneEntry(
                content=job.content, board=job.board, split=held.get(job.board, job.split), marks=" ".join(job.marks)
            )
            for job in jobs
        )
        return [*self._stored.values(), *new]

    def _repeats_an_unmarked_scene(self, job: Job) -> bool:
        """A corpus that has no marks of a scene's photos still has its name, and its patches."""
        if not self._unmarked:
            return False
        if job.scene.truth and any(scene.board == job.board for scene in self._unmarked):
            return True
        as_stored = np.array([0, 1 / 255], np.float32)
        digests = [patch_digests(block.pixels, np.tile(as_stored, (len(block), 1))) for block in job.blocks()]
        return len(self._unmarked_patches.intersection(np.concatenate(digests).tolist())) >= SHARED_PATCHES

    @cached_property
    def _unmarked(self) -> list[SceneEntry]:
        scenes = self._stored.values()
        return [scene for scene in scenes if scene.marks == scene.content and not has_image_suffix(scene.board)]

    @cached_property
    def _unmarked_patches(self) -> set[int]:
        assert self.corpus is not None
        index, contents = self.corpus.patch_index, pa.array([scene.content for scene in self._unmarked])
        return set(index.filter(pc.field("key").isin(contents) & ~pc.field("flat"))["digest"].to_pylist())
