"""UBC PhotoTour."""

from pathlib import Path


def recognises(path: Path) -> bool:
    return (path / "info.txt").is_file() and (path / "patches0000.bmp").is_file()
