"""Names that no output may take."""

from pathlib import Path

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.corpus import manifest
from patchmill.train.run.checkpoint import BEST, LAST, PREVIOUS
from patchmill.train.run.folder import MANIFEST, RUN, SETTINGS, TIMING
from patchmill.train.run.metrics import METRICS

RUN_FILES = RUN, SETTINGS, MANIFEST, TIMING, METRICS, BEST, LAST, PREVIOUS


def check_place(out: Path) -> None:
    """An output may lie in a run or a corpus, but not as one of its files, be that written yet or not."""
    path = out.resolve()
    if path.name in RUN_FILES and (path.parent / RUN).is_file():
        raise PatchmillError(f"{out} is one of the files of a run; choose another name")
    is_named_so = path.name == manifest.MANIFEST or manifest.CORPUS_FILE.fullmatch(path.name)
    if is_named_so and manifest.is_corpus(path.parent):
        raise PatchmillError(f"{out} is one of the files of a corpus; choose another name")
