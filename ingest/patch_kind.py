"""The one comparison of the patches that a model is for with those that it is given.

A geometry counts if it is declared, or if the pixels clearly show it. One that ingest merely assumed refuses nothing.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.corpus.manifest import Radii, same_radius
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.corpus.sample import dequantise

if TYPE_CHECKING:
    from patchmill.ingest.sources.survey import Survey

INNER_RADIUS = 2.0
"""In sigmas: where the columns of a log-polar patch begin, when its source declares only the outer radius."""
GLIMPSE = 256
"""How many of a corpus's patches are looked at."""
LOOKS = {"log-polar": True, "transposed": True, "cartesian": False}
ANOTHER_MODEL = "use a model of such patches, or cut them as this one's were"
BY_THEIR_LOOK = ". If they only look so, ingest them with --geometry"


class OtherPatchesError(PatchmillError):
    """A model was given patches of another kind than its own."""


@dataclass(frozen=True)
class PatchKind:
    """A fact is None where it is unknown, and then agrees with anything."""

    shape: tuple[int, int] | None = None
    log_polar: bool | None = None
    radii: Radii | None = None

    def __post_init__(self) -> None:
        if self.radii:  # they say how the patches were cut, whatever else is claimed
            object.__setattr__(self, "log_polar", self.radii[0] > 0)

    def __str__(self) -> str:
        geometry = {True: "log-polar patches", False: "Cartesian patches", None: "patches"}[self.log_polar]
        return geometry + (" of radii {:.7g},{:.7g}".format(*self.radii) if self.radii else "")

    def check(self, user: object, given: "PatchKind", source: object, remedy: str = ANOTHER_MODEL) -> None:
        """Refuse the `given` patches of `source`, unless they are of this kind, which `user` is for."""
        other_radii = self.radii and given.radii and not all(map(same_radius, self.radii, given.radii))
        if other_radii or {self.log_polar, given.log_polar} == {True, False}:
            raise OtherPatchesError(f"{user} is for {self}, but {source} has {given}; {remedy}")
        if self.shape and given.shape and self.shape != given.shape:
            ours, theirs = ("{}x{}".format(*shape) for shape in (self.shape, given.shape))
            raise OtherPatchesError(
                f"{user} takes {ours} patches, but those of {source} are {theirs}; read their source with --size {ours}"
            )

    def check_corpus(self, user: object, corpus: Corpus, remedy: str = ANOTHER_MODEL) -> None:
        log_polar: bool | None = corpus.log_polar
        if self.log_polar not in (None, log_polar) and not declares_geometry(corpus):
            if _look_of(corpus) == log_polar:
                remedy += BY_THEIR_LOOK
            else:
                log_polar = None
        self.check(user, PatchKind(corpus.shape, log_polar, corpus.radii), corpus.path, remedy)

    def check_source(self, user: object, found: "Survey", shape: tuple[int, int]) -> None:
        """`shape` is the size at which its patches are read."""
        source, look = found.source, LOOKS.get(found.look)
        for part in source.parts:
            if part.patch_type or part.scale:
                log_polar = part.patch_type == "log-polar" if part.patch_type else source.log_polar
                radii = (INNER_RADIUS if log_polar else 0.0, part.scale) if part.scale else None
                self.check(user, PatchKind(shape, log_polar, radii), part.place)
            else:
                shown = PatchKind(shape, look if source.log_polar in (None, look) else None)
                self.check(user, shown, source.path, ANOTHER_MODEL + BY_THEIR_LOOK)


def declares_geometry(corpus: Corpus) -> bool:
    return bool(corpus.radii) or any(source.patch_type for source in corpus.manifest.sources)


def _look_of(corpus: Corpus) -> bool | None:
    """Whether its pixels are log-polar, if that is clear. Ingest deals identities at random, so the first will do."""
    from patchmill.ingest.sources.geometry import look_of  # here, so that training need not load the readers

    samples = np.arange(min(GLIMPSE, len(corpus)))
    rows = corpus.excerpt(samples).gather(samples, np.zeros_like(samples))
    return LOOKS.get(look_of(dequantise(rows.pixels, rows.range)))
