"""The files that `embed` writes: a .npy of descriptors, and a CSV that says what each row is.

A line after the .npy's last row says which model described which patches. NumPy and NPZ.jl read no further than the
header's shape tells them to, and both refuse a header with a further key.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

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


class DescriptorFiles:
    """Make this before any work. It replaces only descriptors of the same patches by the same model.

    `patches` are digests of what is described: as it is now, and then as it was before each append. `labels` are a
    CSV's path and its lines.
    """

    def __init__(
        self,
        out: Path,
        model: Model,
        patches: Sequence[str],
        *,
        overwrite: bool,
        inputs: Sequence[Path],
        labels: tuple[Path, bytes] | None = None,
    ) -> None:
        self.out, self.model, self.patches = out, _fingerprints(model), patches
        self.labels, self.lines = None, b""
        check_place(out)
        if labels is not None:
            path, self.lines = labels
            check_place(path)
            self.labels = Output(path, self._loss_of_labels, overwrite, [out, *inputs])
        self.table = Output(out, self._loss_of_table, overwrite, inputs, companion=self.labels)

    @contextmanager
    def partial(self) -> Iterator[Path]:
        """A path for the block to write the .npy to."""
        with ExitStack() as stack:
            about = {"format": FORMAT, "version": VERSION, "model": self.model, "patches": self.patches[0]}
            if self.labels is not None:
                stack.enter_context(self.labels.partial()).write_bytes(self.lines)
                about["labels"] = FileEntry.of(self.lines).xxh3
            table = stack.enter_context(self.table.partial())
            yield table
            with table.open("a") as file:
                file.write(f"\n{json.dumps(about)}\n")

    def _loss_of_table(self, table: Path) -> str | None:
        about = _last_line(table)
        if about["format"] != FORMAT:
            return FOREIGN
        if about["version"] > VERSION:
            return "was written by a newer Patchmill"
        if set(about["model"]).isdisjoint(self.model):
            return "holds the descriptors of another model"
        return None if about["patches"] in self.patches else "holds the descriptors of other patches"

    def _loss_of_labels(self, path: Path) -> str | None:
        """None for the same lines, and for those that were written with the table that is being replaced."""
        if not (lines := path.read_bytes()).startswith(LABELS_HEADER):
            return FOREIGN
        with suppress(OSError, ValueError, LookupError, TypeError):
            if lines == self.lines or _last_line(self.out)["labels"] == FileEntry.of(lines).xxh3:
                return None
        return "has been edited, or lists the rows of other descriptors"


def _last_line(table: Path) -> Any:
    with table.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - LONGEST_LINE))
        return json.loads(file.read().splitlines()[-1])


def _fingerprints(model: Model) -> list[str]:
    """A run and its exported file are one model."""
    path = Path(model.name)
    facts = model.checkpoint.fingerprints(path) if model.checkpoint else model.metadata
    if recorded := [facts[name][:32] for name in (RUN, WEIGHTS) if name in facts]:
        return recorded
    return [FileEntry.of(map_file(path)).xxh3 if path.is_file() else model.name]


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
