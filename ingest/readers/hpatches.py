"""HPatches."""

from pathlib import Path


def recognises(path: Path) -> bool:
    return (path / "ref.png").is_file() or any(path.glob("*/ref.png"))
