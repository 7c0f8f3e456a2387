"""The models of a report, as the command line names them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.corpus.manifest import is_corpus
from patchmill.tools.report.history import History


@dataclass(frozen=True)
class Entry:
    path: Path
    name: str
    colour: int
    history: History | None
    """Only a run has one."""
    notes: list[str]
    """What is missing or amiss."""


def entries_of(paths: Sequence[Path]) -> list[Entry]:
    """Models go by the names of their folders and files, or by their paths where those are alike."""
    names = [(path.resolve() if path.is_dir() else path).name for path in paths]
    return [
        _entry(path, name if names.count(name) == 1 else str(path), colour)
        for colour, (path, name) in enumerate(zip(paths, names, strict=True))
    ]


def _entry(path: Path, name: str, colour: int) -> Entry:
    if not path.is_dir():
        return Entry(path, name, colour, None, [])
    if is_corpus(path):
        raise PatchmillError(f"{path} is not a run but a corpus, which a report takes after --corpus")
    history = History.read(path)
    return Entry(path, name, colour, history, list(history.notes))
