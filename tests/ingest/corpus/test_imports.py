import subprocess
import sys
from pathlib import Path

READER = """
import sys
from patchmill.ingest import Corpus, pairs_of
from patchmill.ingest.corpus import runs, source_order, verify

corpus = Corpus(sys.argv[1])
corpus.excerpt(corpus.identities())[0], pairs_of(corpus), verify.verify(sys.argv[1])
print(*sys.modules)
"""


def test_reading_a_local_corpus_loads_no_reader_builder_photo_or_remote_code():
    corpus = Path(__file__).parents[2] / "data" / "corpus-v2"
    modules = subprocess.check_output([sys.executable, "-c", READER, corpus], text=True).split()
    assert {name.split(".")[2] for name in modules if name.startswith("patchmill.ingest.")} == {"base", "corpus"}
