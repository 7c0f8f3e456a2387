"""What the user asked of an ingest, checked against the sources and the corpus before anything is written."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.limits import MAX_SIDE
from patchmill.ingest.build.geometry import is_log_polar, radii_of
from patchmill.ingest.build.quantise import PIXEL_TYPES
from patchmill.ingest.corpus.manifest import Cut, Encoding, Manifest, Radii, digest_of
from patchmill.ingest.sources.source import ReadOptions, Source
from patchmill.ingest.sources.splits import names_source
from patchmill.ingest.sources.survey import Survey, commonest_shape

CHOICES = {
    "pixels": PIXEL_TYPES,
    "compress": ("lz4",),
    "geometry": ("log-polar", "cartesian"),
    "equal_labels": ("same", "distinct"),
}


@dataclass(frozen=True, kw_only=True)
class Request:
    """Everything that decides a corpus's bytes, apart from the sources. The fields are the flags of `ingest`."""

    options: ReadOptions = ReadOptions()  # noqa: RUF009 (frozen)
    split: str | Mapping[str, str] | None = None
    pixels: str | None = None
    compress: str | None = None
    shard_size: int = 256_000_000
    size: tuple[int, int] | None = None
    geometry: str | None = None
    radii: Radii | None = None
    val_boards: tuple[str, ...] = ()
    test_boards: tuple[str, ...] = ()
    equal_labels: str = "same"
    trust_identities: bool = False
    skip_bad: bool = False
    append: bool = False
    overwrite: bool = False
    cut: Cut | None = None
    """No flag: what `cut` has the manifest record."""

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise PatchmillError(f"{name} cannot be {value!r}; choose from {', '.join(choices)}")
        if self.size is not None and not all(1 <= side <= MAX_SIDE for side in self.size):
            raise PatchmillError(f"--size must be from 1 to {MAX_SIDE} pixels a side")
        if self.radii is not None and not 0 <= self.radii[0] < self.radii[1] < math.inf:
            raise PatchmillError("--radii must be an inner radius of 0 or more and a larger outer one, like 2,96")
        if both := [board for board in self.val_boards if board in self.test_boards]:
            raise PatchmillError(f"--val-boards and --test-boards both name {both[0]}; give it to one")
        if self.shard_size < 1:
            raise PatchmillError("--shard-size must be above 0")
        if self.append and self.overwrite:
            raise PatchmillError("--append and --overwrite exclude each other; give one")

    @property
    def held_boards(self) -> dict[str, str]:
        return dict.fromkeys(self.val_boards, "val") | dict.fromkeys(self.test_boards, "test")

    def job(self, surveys: Sequence[Survey]) -> str:
        """A digest that changes with the request, and with any file of any source."""
        parts = (part for survey in surveys for part in survey.source.parts)
        files = (file for part in parts for file in (part.file, *part.other_files()))
        statuses = (file.stat() for file in files if file.is_file())
        stamps = [(status.st_size, status.st_mtime_ns) for status in statuses]
        sources = [(survey.source.name_of(survey.source.path), survey.signature) for survey in surveys]
        return digest_of([asdict(self), sources, stamps])

    def check_paths(self, sources: Sequence[Path], out: Path) -> None:
        paths = Counter(source.resolve() for source in sources)
        for source in sources:
            if paths[source.resolve()] > 1:
                raise PatchmillError(f"{source} is given twice; give it once")
            if out.resolve().is_relative_to(source.resolve()):
                raise PatchmillError(f"{out} lies inside the source {source}; write the corpus elsewhere")
        for key in self.split if isinstance(self.split, Mapping) else ():
            if not any(names_source(key, source) for source in sources):
                raise PatchmillError(f"--split names {key}, which is not one of the sources")

    def check_sources(self, sources: Sequence[Source]) -> None:
        for source in sources:
            if source.bad_files and not self.skip_bad:
                file, reason = source.bad_files[0]
                cause = reason if str(file) in reason else f"{file}: {reason}"
                raise PatchmillError(f"{cause}. Mend it, or leave it out with --skip-bad")
            if not any(part.rows for part in source.parts):
                raise PatchmillError(f"{source.path} holds no patches; leave it out")

    def encoding(self, surveys: Sequence[Survey], base: Manifest | None) -> Encoding:
        sources = [survey.source for survey in surveys]
        channels = 2 if any(part.masked for source in sources for part in source.parts) else 1
        if base is None:
            shape = self.size or commonest_shape(sources)
            if not all(1 <= side <= MAX_SIDE for side in shape):
                raise PatchmillError(
                    f"{sources[0].path}: patches of {shape[0]}×{shape[1]} are past the limit of {MAX_SIDE}"
                )
            pixels, codec = self.pixels or "uint8", self.compress
        else:
            old = base.encoding
            self.check_append(old)
            shape, channels, pixels, codec = old.shape, max(channels, old.channels), old.pixels, old.codec
        log_polar = is_log_polar(surveys, self.geometry, base)
        for survey in surveys if log_polar else ():
            survey.check_axes(self.options)
        radii = radii_of(surveys, self.radii, base, log_polar)
        return Encoding(shape=shape, channels=channels, log_polar=log_polar, pixels=pixels, codec=codec, radii=radii)

    def check_append(self, old: Encoding) -> None:
        for flag, asked, stored in (
            ("--size", self.size, old.shape),
            ("--pixels", self.pixels, old.pixels),
            ("--compress", self.compress, old.codec),
            ("--geometry", self.geometry, "log-polar" if old.log_polar else "cartesian"),
        ):
            if asked not in (None, stored):
                raise PatchmillError(f"{flag} {asked} differs from the corpus's {stored}; an append cannot change it")
