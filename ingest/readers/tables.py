"""Parquet and Arrow tables with a patch a row."""

from pathlib import Path


def recognises(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(6).startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"))
