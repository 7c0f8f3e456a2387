"""Sources to a corpus, and a corpus's samples back. Nothing here imports torch."""

from typing import TYPE_CHECKING

from patchmill.ingest.base.errors import DamagedCorpusError, PatchmillError
from patchmill.ingest.base.lazy import loader
from patchmill.ingest.corpus.pairs import pairs_of
from patchmill.ingest.corpus.reading import Corpus

__all__ = ["Corpus", "DamagedCorpusError", "PatchmillError", "ingest", "pairs_of"]

if TYPE_CHECKING:
    from patchmill.ingest.build.passes import ingest
else:  # so that reading a corpus loads neither the readers nor the builder
    __getattr__ = loader(__name__, ingest="ingest.build.passes")
