"""The files that `embed` writes: a .npy of descriptors, and a CSV that says what each row is.

A line after the .npy's last row says which model described which patches. NumPy and NPZ.jl read no further than the
header's shape tells them to, and both refuse a header with a further key.
"""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from patchmill.features.model import Model
from patchmill.ingest.base.checksums import FileEntry, map_file
from patchmill.ingest.base.handing_on import inner_path
from patchmill.ingest.base.outputs import FOREIGN, Output
from patchmill.ingest.corpus.reading import Corpus, Indices
from patchmill.train.export.places import check_place
from patchmill.train.run.fingerprints import RUN, WEIGHTS

FORMAT, VERSION = "patchmill-descriptors", 1
LONGEST_LINE = 512
LABELS_HEADER = b'"label","split","file","key","row"\n'


class Provenance:
    """`patches` are digests of what is described: as it is now, and then as it was before each append."""

    def __init__(self, model: Model, patches: Sequence[str]) -> None:
        self.model, self.patches = _fingerprints(model), patches

    def output(self, path: Path, overwrite: bool, inputs: Sequence[Path], labels: Output | None = None) -> Output:
        check_place(path)
        return Output(path, self._loss, overwrite, inputs, companion=labels)

    def append_to(self, table: Path) -> None:
        line = json.dumps({"format": FORMAT, "version": VERSION, "model": self.model, "patches": self.patches[0]})
        with table.open("a") as file:
            file.write(f"\n{line}\n")

    def _loss(self, table: Path) -> str | None:
        with table.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - LONGEST_LINE))
            said = json.loads(file.read().splitlines()[-1])
        if said["format"] != FORMAT:
            return FOREIGN
        if said["version"] > VERSION:
            return "was written by a newer Patchmill"
        if set(said["model"]).isdisjoint(self.model):
            return "holds the descriptors of another model"
        return None if said["patches"] in self.patches else "holds the descriptors of other patches"


def _fingerprints(model: Model) -> list[str]:
    """A run and its exported file are one model."""
    path = Path(model.name)
    facts = model.checkpoint.fingerprints(path) if model.checkpoint else model.metadata
    if recorded := [facts[name][:32] for name in (RUN, WEIGHTS) if name in facts]:
        return recorded
    return [FileEntry.of(map_file(path)).xxh3 if path.is_file() else model.name]


def labels_output(path: Path, labels: bytes, table: Path, overwrite: bool, inputs: Sequence[Path]) -> Output:
    """It replaces the same lines, or those of the `table` that is replaced with it."""
    check_place(path)
    replaces_table = table.is_file()

    def loss(old: Path) -> str | None:
        if not (lines := old.read_bytes()).startswith(LABELS_HEADER):
            return FOREIGN
        return None if replaces_table or lines == labels else "lists the rows of other descriptors"

    return Output(path, loss, overwrite, [table, *inputs])


def labels_csv(corpus: Corpus, patches: Indices) -> bytes:
    """A line for each of these rows of `patch_index`."""
    samples = corpus.index.select(["label", "split"]).take(corpus.locate(patches)[0])
    origins = corpus.patch_index.select(["file", "key", "row"]).take(patches)
    columns = [*samples.columns, _as_text(origins["file"]), _as_text(origins["key"]), origins["row"]]
    lines = pa.BufferOutputStream()
    pyarrow.csv.write_csv(pa.table(columns, samples.schema.names + origins.schema.names), lines)
    return bytes(lines.getvalue())


def _as_text(names: pa.ChunkedArray) -> pa.Array:
    """An apostrophe goes before what a spreadsheet would run as a formula. No JSON label starts like one."""
    coded = names.combine_chunks()
    paths = map(inner_path, coded.dictionary.to_pylist())
    texts = [f"'{path}" if re.match(r"\s*[-+=@]|['\t\r]", path) else path for path in paths]
    return pa.DictionaryArray.from_arrays(coded.indices, pa.array(texts, pa.string()))
