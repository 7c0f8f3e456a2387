"""`manifest.json`: what a corpus is, and the size and checksum of each of its files."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash

from patchmill.ingest.errors import DamagedCorpusError, PatchmillError

FORMAT = "patchmill-corpus"
VERSION = 1
MANIFEST = "manifest.json"
WORK_FOLDER = ".ingest"

CORPUS_FILE = re.compile(r"\w+(?:-confusers)?-g(\d{3,})(?:-\d{5,})?\.(?:tar|samples\.arrow|patches\.arrow|arrow|jsonl)")
"""The names that ingest gives its files. The group is the generation: the count of changes made before this one."""


def digest_of(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


@dataclass(frozen=True)
class FileEntry:
    size: int
    xxh3: str

    @classmethod
    def of(cls, data: Any) -> Self:
        return cls(len(data), xxhash.xxh3_64(data).hexdigest())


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


@dataclass(frozen=True, kw_only=True)
class SourceEntry:
    name: str
    format: str
    rows: int
    signature: str
    """A digest of the labels and the first patches, by which a source is known again under any name."""
    options: dict[str, Any]
    resized: bool


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """How every patch of a corpus is stored."""

    shape: tuple[int, int]
    channels: int
    log_polar: bool
    pixels: str
    codec: str | None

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

    @property
    def fingerprint(self) -> str:
        """Equal for corpora with equal shards, wherever they lie."""
        return digest_of([self.encoding.channels, [self.files[shard.tar].xxh3 for shard in self.shards]])

    @property
    def splits(self) -> dict[str, dict[str, int]]:
        return {split: self.counts(split) for split in dict.fromkeys(shard.split for shard in self.shards)}

    def counts(self, split: str | None = None) -> dict[str, int]:
        shards = [shard for shard in self.shards if split in (None, shard.split)]
        return {name: sum(getattr(shard, name) for shard in shards) for name in ("patches", "identities", "confusers")}

    def to_bytes(self) -> bytes:
        fields = asdict(self)
        fields = {
            "format": FORMAT,
            "version": VERSION,
            **fields.pop("encoding"),
            "counts": self.counts() | {"splits": self.splits},
            **fields,
        }
        return (json.dumps(fields | {"checksum": digest_of(fields)}, indent=1) + "\n").encode()

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            fields = json.loads(path.read_bytes())
            kind, version, checksum = fields["format"], fields["version"], fields.pop("checksum", None)
            # A version that was merely damaged still has the checksum of ours.
            if kind == FORMAT and version > VERSION and checksum != digest_of(fields | {"version": VERSION}):
                raise PatchmillError(
                    f"{path} has corpus format version {version}, which is newer than the {VERSION} that this "
                    "Patchmill reads; upgrade Patchmill"
                )
            if checksum != digest_of(fields):
                raise ValueError("its checksum differs")
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedCorpusError(
                f"{path} is damaged, or is no corpus's manifest ({error}); restore it from a copy, or ingest again"
            ) from error
        return cls(
            encoding=Encoding(
                shape=tuple(fields["shape"]), **{k: fields[k] for k in ("channels", "log_polar", "pixels", "codec")}
            ),
            sources=[SourceEntry(**source) for source in fields["sources"]],
            shards=[ShardEntry.from_json(shard) for shard in fields["shards"]],
            files={name: FileEntry(**entry) for name, entry in fields["files"].items()},
            **{name: fields[name] for name in ("generation", "ancestors", "next_key", "skipped")},
        )

    @classmethod
    def of_corpus(cls, folder: Path) -> Self:
        if (folder / MANIFEST).is_file():
            return cls.read(folder / MANIFEST)
        if (folder / WORK_FOLDER).exists():
            raise PatchmillError(
                f"{folder} is an unfinished corpus; run the same `patchmill ingest` again to finish it"
            )
        if not folder.exists():
            raise PatchmillError(f"{folder} does not exist; check the path")
        if corpus_files(folder):
            raise DamagedCorpusError(f"{folder / MANIFEST} is missing; restore it from a copy, or ingest again")
        raise PatchmillError(f"{folder} is not a corpus; make one with `patchmill ingest {folder} --out CORPUS`")


def corpus_files(folder: Path) -> dict[Path, int]:
    """The files in `folder` that are named as ingest names them, each with its generation."""
    matches = ((path, CORPUS_FILE.fullmatch(path.name)) for path in sorted(folder.glob("*")))
    return {path: int(match[1]) for path, match in matches if match}


def is_corpus(path: Path) -> bool:
    """Whether `path` is meant as a corpus, be it whole, damaged or unfinished."""
    return path.is_dir() and ((path / WORK_FOLDER).exists() or bool(corpus_files(path)))
