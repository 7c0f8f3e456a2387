"""Sources to a corpus, and a corpus's samples back. Nothing here imports torch."""

from patchmill.ingest.build import ingest
from patchmill.ingest.corpus import Corpus
from patchmill.ingest.errors import DamagedCorpusError, PatchmillError

__all__ = ["Corpus", "DamagedCorpusError", "PatchmillError", "ingest"]
