"""Where the commands on photos may write."""

from pathlib import Path

from patchmill.ingest.base.errors import PatchmillError


def check_output(out: Path, *inputs: Path | None) -> None:
    if out.is_dir() or not out.parent.is_dir():
        raise PatchmillError(f"{out} cannot be written; give a file in a folder that exists")
    if any(out.resolve() == path.resolve() for path in inputs if path):
        raise PatchmillError(f"{out} is given twice, and would be written over; choose another name")
