"""A run of patches that are an image file each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from patchmill.ingest.sources.images.cells import SAMPLE, Layout, Preview, merged
from patchmill.ingest.sources.source import BadRows, Block


def spread(count: int) -> range:
    """About SAMPLE rows, evenly from the first to the last."""
    return range(0, count, max(1, -(-count // SAMPLE)))


@dataclass(frozen=True)
class ImageFiles:
    names: Sequence[str]
    find: Callable[[str], Path | BadRows]
    layout: Layout

    def preview(self) -> Preview:
        return Preview.of((self.find(self.names[row]) for row in spread(len(self.names))), self.layout)

    def files(self) -> Iterator[Path]:
        return (file for file in map(self.find, self.names) if isinstance(file, Path))

    def read(self, start: int) -> Iterator[Block | BadRows]:
        return merged(self.layout.row(self.find(self.names[row])) for row in range(start, len(self.names)))
