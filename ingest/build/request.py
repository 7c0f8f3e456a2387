"""What the user asked of an ingest, checked against the sources and the corpus before anything is written."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.limits import MAX_SIDE
from patchmill.ingest.base.progress import log
from patchmill.ingest.build.quantise import PIXEL_TYPES
from patchmill.ingest.corpus.manifest import Encoding, Manifest, digest_of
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
    """Everything that decides a corpus's bytes, but for the sources. `ingest` describes the fields."""

    options: ReadOptions = ReadOptions()  # noqa: RUF009 (frozen)
    split: str | Mapping[str, str] | None = None
    pixels: str | None = None
    compress: str | None = None
    shard_size: int = 256_000_000
    size: tuple[int, int] | None = None
    geometry: str | None = None
    equal_labels: str = "same"
    skip_bad: bool = False
    append: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise PatchmillError(f"{name} cannot be {value!r}; choose from {', '.join(choices)}")
        if self.size is not None and not all(1 <= side <= MAX_SIDE for side in self.size):
            raise PatchmillError(f"--size must be from 1 to {MAX_SIDE} pixels a side")
        if self.shard_size < 1:
            raise PatchmillError("--shard-size must be above 0")
        if self.append and self.overwrite:
            raise PatchmillError("--append and --overwrite exclude each other; give one")

    def job(self, surveys: Sequence[Survey]) -> str:
        """A digest that changes with the request, and with any file of any source."""
        parts = (part for survey in surveys for part in survey.source.parts)
        files = (file for part in parts for file in (part.file, *part.other_files()))
        stamps = [(s.st_size, s.st_mtime_ns) for file in files if file.is_file() and (s := file.stat())]
        sources = [(survey.source.name_of(survey.source.path), survey.signature) for survey in surveys]
        return digest_of([asdict(self), sources, stamps])

    def check(self, sources: Sequence[Source], out: Path) -> None:
        for source in sources:
            if out.resolve().is_relative_to(source.path.resolve()):
                raise PatchmillError(f"{out} lies inside the source {source.path}; write the corpus elsewhere")
            if source.bad_files and not self.skip_bad:
                more = f" ({len(source.bad_files) - 1} more files are bad)" if len(source.bad_files) > 1 else ""
                file, reason = source.bad_files[0]
                cause = reason if str(file) in reason else f"{file}: {reason}"
                raise PatchmillError(f"{cause}{more}. Mend it, or leave it out with --skip-bad")
            if not any(part.rows for part in source.parts):
                raise PatchmillError(f"{source.path} holds no patches; leave it out")
        for key in self.split if isinstance(self.split, Mapping) else ():
            if not any(names_source(key, source.path) for source in sources):
                raise PatchmillError(f"--split names {key}, which is not one of the sources")

    def encoding(self, surveys: Sequence[Survey], base: Manifest | None) -> Encoding:
        sources = [survey.source for survey in surveys]
        channels = 2 if any(part.masked for source in sources for part in source.parts) else 1
        log_polar = None if self.geometry is None else self.geometry == "log-polar"
        if base is None:
            shape = self.size or commonest_shape(sources)
            if not all(1 <= side <= MAX_SIDE for side in shape):
                raise PatchmillError(
                    f"{sources[0].path}: patches of {shape[0]}×{shape[1]} are past the limit of {MAX_SIDE}"
                )
            log_polar = _judge_geometry(surveys) if log_polar is None else log_polar
            pixels = self.pixels or "uint8"
            return Encoding(shape=shape, channels=channels, log_polar=log_polar, pixels=pixels, codec=self.compress)

        old = base.encoding
        for flag, asked, stored in (
            ("--size", self.size, old.shape),
            ("--pixels", self.pixels, old.pixels),
            ("--compress", self.compress, old.codec),
            ("--geometry", self.geometry, "log-polar" if old.log_polar else "cartesian"),
        ):
            if asked not in (None, stored):
                raise PatchmillError(f"{flag} {asked} differs from the corpus's {stored}; an append cannot change it")
        return replace(old, channels=max(channels, old.channels))


def check_each_source_is_new(surveys: Sequence[Survey], base: Manifest | None) -> None:
    """Patches ingested twice would be each other's perfect positives."""
    held = {entry.signature: entry.name for entry in base.sources} if base else {}
    paths = Counter(survey.source.path.resolve() for survey in surveys)
    for survey in surveys:
        path = survey.source.path
        if paths[path.resolve()] > 1:
            raise PatchmillError(f"{path} is given twice; give it once")
        if survey.signature in held:
            raise PatchmillError(
                f"{path} has the labels and the first patches of {held[survey.signature]}, which the corpus "
                "already holds; leave it out"
            )


def _judge_geometry(surveys: Sequence[Survey]) -> bool:
    votes: Counter[bool] = Counter()
    for survey in surveys:
        known = survey.source.log_polar
        votes[survey.look in ("log-polar", "transposed") if known is None else known] += survey.patches
    log_polar = votes.most_common(1)[0][0]
    log.info(f"the patches are taken as {'log-polar' if log_polar else 'Cartesian'} (--geometry changes it)")
    return log_polar
