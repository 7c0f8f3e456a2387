"""Sources to a corpus, and a corpus's samples back. Nothing here imports torch."""

from patchmill.ingest.base.errors import DamagedCorpusError, PatchmillError
from patchmill.ingest.build.passes import ingest
from patchmill.ingest.corpus.pairs import pairs_of
from patchmill.ingest.corpus.reading import Corpus

__all__ = ["Corpus", "DamagedCorpusError", "PatchmillError", "ingest", "pairs_of"]
