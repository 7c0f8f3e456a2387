"""Sources to a corpus, and a corpus's samples back. Nothing here imports torch."""

from patchmill.ingest.build import ingest
from patchmill.ingest.corpus import Corpus
from patchmill.ingest.errors import DamagedCorpusError, PatchmillError
from patchmill.ingest.pairs import pairs_of

__all__ = ["Corpus", "DamagedCorpusError", "PatchmillError", "ingest", "pairs_of"]
