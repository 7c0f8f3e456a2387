"""A folder of images for each identity."""

from pathlib import Path

from patchmill.ingest.readers.image_tree import walk


def recognises(path: Path) -> bool:
    return any(folder.images for folder in walk(path))
