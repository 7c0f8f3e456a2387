"""Sources to a corpus, and a corpus's samples back. Nothing here imports torch."""

from typing import TYPE_CHECKING

from patchmill.ingest.base import loader
from patchmill.ingest.base.errors import DamagedCorpusError, PatchmillError
from patchmill.ingest.corpus.reading import Corpus

__all__ = ["Corpus", "DamagedCorpusError", "PatchmillError", "ingest", "pairs_of"]

if TYPE_CHECKING:
    from patchmill.ingest.build.passes import ingest
    from patchmill.ingest.corpus.source_order import pairs_of
else:  # so that reading a corpus loads neither the readers nor the builder
    __getattr__ = loader(__name__, ingest="ingest.build.passes", pairs_of="ingest.corpus.source_order")
