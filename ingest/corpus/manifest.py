"""`manifest.json`: what a corpus is, and the size and checksum of each of its files."""

import json
import math
import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash

from patchmill.ingest.base.checksums import FileEntry
from patchmill.ingest.base.errors import DamagedCorpusError, PatchmillError
from patchmill.ingest.base.url import Place, Url, place_of
from patchmill.ingest.corpus.files import remote_folder

FORMAT = "patchmill-corpus"
VERSION = 3
"""The newest. Version 2 lacks `cut`, and version 1 lacks all the fields that have defaults below."""
MANIFEST = "manifest.json"
STAGE_FOLDER = ".cutting"
WORK_FOLDER = ".ingest"

CORPUS_FILE = re.compile(r"\w+(?:-confusers)?-g(\d{3,})(?:-\d{5,})?\.(?:tar|idx|(?:samples\.|patches\.)?arrow|jsonl)")
"""The names that ingest gives its files. The group is the generation: the count of changes made before this one."""


Radii = tuple[float, float]
"""The inner and the outer radius of a patch, in blob sigmas."""


def same_radius(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6)  # one may have been saved in single precision


def digest_of(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


@dataclass(frozen=True, kw_only=True)
class Precision:
    """The values that some patches span, and the worst error of storing them: as it is, and over a patch's range."""

    low: float
    high: float
    error: float
    relative_error: float

    def __or__(self, other: "Precision") -> "Precision":
        return Precision(
            low=min(self.low, other.low),
            high=max(self.high, other.high),
            error=max(self.error, other.error),
            relative_error=max(self.relative_error, other.relative_error),
        )


@dataclass(frozen=True, kw_only=True)
class ShardEntry:
    name: str
    split: str
    identities: int
    patches: int
    confusers: int
    precision: Precision
    references: int = 0
    """How many of its patches are references."""
    angles: int = 0
    """How many of its patches have a viewing angle."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        fields = {**fields, "precision": Precision(**fields["precision"])}
        return cls(**fields)

    @property
    def tar(self) -> str:
        return f"{self.name}.tar"

    @property
    def sample_index(self) -> str:
        return f"{self.name}.samples.arrow"

    @property
    def patch_index(self) -> str:
        return f"{self.name}.patches.arrow"

    @property
    def dali_index(self) -> str:
        """The oldest corpora of version 1 have none."""
        return f"{self.name}.idx"

    @property
    def files(self) -> tuple[str, ...]:
        return self.tar, self.sample_index, self.patch_index, self.dali_index


@dataclass(frozen=True, kw_only=True)
class SourceEntry:
    name: str
    format: str
    rows: int
    signature: str
    """A digest of the labels and the first patches, by which a source is known again under any name."""
    options: dict[str, Any]
    resized: bool
    patch_type: str | None = None
    """As the source declared it."""
    annotated: bool = False
    """Whether references, angles or the boards of track ids were taken from it. Version 1 took none."""


@dataclass(frozen=True, kw_only=True)
class SceneEntry:
    content: str
    """A digest of its photos' bytes, which is also the key of its patches."""
    board: str
    split: str
    marks: str
    """By which it is known again, with spaces between them."""


@dataclass(frozen=True, kw_only=True)
class Cut:
    """What `cut` has made a corpus of, and how."""

    identities: int
    seed: int
    detector: str = "sift"
    scenes: list[SceneEntry]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        fields = {**fields, "scenes": [SceneEntry(**scene) for scene in fields["scenes"]]}
        return cls(**fields)


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """How every patch of a corpus is stored."""

    shape: tuple[int, int]
    channels: int
    log_polar: bool
    pixels: str
    codec: str | None
    radii: Radii | None = None

    @property
    def patch_bytes(self) -> int:
        return self.shape[0] * self.shape[1] * np.dtype(self.pixels).itemsize


@dataclass(frozen=True, kw_only=True)
class Manifest:
    encoding: Encoding
    generation: int
    ancestors: list[str]
    """The fingerprints that this corpus had before each append."""
    next_key: int
    skipped: int
    sources: list[SourceEntry]
    shards: list[ShardEntry]
    files: dict[str, FileEntry]
    held_boards: dict[str, str] = field(default_factory=dict)
    """The split of each board that `--val-boards` or `--test-boards` has named."""
    cut: Cut | None = None

    @property
    def fingerprint(self) -> str:
        """Equal for corpora with equal shards and radii, wherever they lie."""
        tars = [self.files[shard.tar].xxh3 for shard in self.shards]
        return digest_of([self.encoding.channels, tars, *(self.encoding.radii or ())])

    @property
    def detector(self) -> str | None:
        """Before `cut` was recorded, photos were cut at SIFT's keypoints."""
        if self.cut is not None:
            return self.cut.detector
        return "sift" if any(source.format == "photos" for source in self.sources) else None

    @property
    def splits(self) -> dict[str, dict[str, int]]:
        return {split: self.counts(split) for split in dict.fromkeys(shard.split for shard in self.shards)}

    def counts(self, split: str | None = None) -> dict[str, int]:
        shards = [shard for shard in self.shards if split in (None, shard.split)]
        return {name: sum(getattr(shard, name) for shard in shards) for name in ("patches", "identities", "confusers")}

    def to_bytes(self) -> bytes:
        fields = {name: value for name, value in asdict(self).items() if value is not None}
        fields = {
            "format": FORMAT,
            "version": VERSION if self.cut else 2,  # a reader of version 2 would overlook the detector
            **fields.pop("encoding"),
            "counts": self.counts() | {"splits": self.splits},
            **fields,
        }
        return manifest_text(fields | {"checksum": digest_of(fields)})

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(path.read_bytes(), path)

    @classmethod
    def parse(cls, data: bytes, path: Place) -> Self:
        try:
            fields = json.loads(data)
            kind, version, checksum = fields["format"], fields["version"], fields.pop("checksum", None)
            # A version that was merely damaged still has the checksum of one of ours.
            ours = (digest_of(fields | {"version": known}) for known in range(1, VERSION + 1))
            if kind == FORMAT and version > VERSION and checksum not in ours:
                raise PatchmillError(
                    f"{path} has corpus format version {version}, which is newer than the {VERSION} that this "
                    "Patchmill reads; upgrade Patchmill"
                )
            if checksum != digest_of(fields):
                raise ValueError("its checksum differs")
            return cls._from_json(fields)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedCorpusError(
                f"{path} is damaged, or is not a corpus's manifest ({error}); restore it from a copy, or ingest again"
            ) from error

    @classmethod
    def _from_json(cls, fields: dict[str, Any]) -> Self:
        manifest = cls(
            encoding=Encoding(
                shape=tuple(fields["shape"]),
                radii=tuple(fields["radii"]) if fields.get("radii") else None,
                **{name: fields[name] for name in ("channels", "log_polar", "pixels", "codec")},
            ),
            sources=[SourceEntry(**source) for source in fields["sources"]],
            shards=[ShardEntry.from_json(shard) for shard in fields["shards"]],
            files={name: FileEntry(**entry) for name, entry in fields["files"].items()},
            **{name: fields[name] for name in ("generation", "ancestors", "next_key", "skipped")},
            held_boards=dict(fields.get("held_boards", {})),
            cut=Cut.from_json(fields["cut"]) if "cut" in fields else None,
        )
        # A manifest may come from anywhere, and these become paths.
        for name, entry in manifest.files.items():
            if not (CORPUS_FILE.fullmatch(name) and re.fullmatch(r"[0-9a-f]{16} \d+", f"{entry.xxh3} {entry.size!r}")):
                raise ValueError(f"it lists {name!r} with a name, a checksum or a size that ingest does not give")
        for shard in manifest.shards:
            if not {shard.tar, shard.sample_index, shard.patch_index} <= manifest.files.keys():
                raise ValueError(f"it does not list the files of {shard.name!r}")
        return manifest

    @classmethod
    def of_corpus(cls, corpus: str | os.PathLike[str]) -> Self:
        """The current manifest of a folder or a URL."""
        folder = place_of(corpus)
        return cls.parse(manifest_bytes(folder), folder / MANIFEST)


def manifest_text(fields: dict[str, Any]) -> bytes:
    return (json.dumps(fields, indent=1) + "\n").encode()


def manifest_bytes(folder: Place) -> bytes:
    def is_right(data: bytes) -> bool:
        with suppress(DamagedCorpusError):
            return bool(Manifest.parse(data, folder / MANIFEST))
        return False

    if isinstance(folder, Url):
        return remote_folder(folder, {}).read_manifest(MANIFEST, is_right)
    if (folder / MANIFEST).is_file():
        return (folder / MANIFEST).read_bytes()
    for left, command in (STAGE_FOLDER, "cut"), (WORK_FOLDER, "ingest"):
        if (folder / left).exists():
            raise PatchmillError(
                f"{folder} is an unfinished corpus; run the same `patchmill {command}` again to finish it"
            )
    if not folder.exists():
        raise PatchmillError(f"{folder} does not exist; check the path")
    if corpus_files(folder):
        raise DamagedCorpusError(f"{folder / MANIFEST} is missing; restore it from a copy, or ingest again")
    raise PatchmillError(
        f"{folder} is not a corpus; make one with `patchmill ingest {folder} --out CORPUS`, "
        f"or, if it holds whole photos, with `patchmill cut {folder} --out CORPUS`"
    )


def corpus_files(folder: Path) -> dict[Path, int]:
    """The files in `folder` that are named as ingest names them, each with its generation."""
    matches = ((path, CORPUS_FILE.fullmatch(path.name)) for path in sorted(folder.glob("*")))
    return {path: int(match[1]) for path, match in matches if match}


def is_corpus(path: Place) -> bool:
    """Whether `path` is meant as a corpus, be it whole, damaged or unfinished."""
    if isinstance(path, Url):
        return True
    return path.is_dir() and ((path / WORK_FOLDER).exists() or bool(corpus_files(path)))
