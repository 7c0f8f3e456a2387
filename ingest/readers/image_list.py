"""Images listed in a CSV or TSV."""

from pathlib import Path


def recognises(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")
