import shutil

import pytest
from corpora import floats, save_npz
from servers import Server, running

from patchmill.ingest import ingest
from patchmill.ingest.remote import transfer


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """Several shards of identities and one of confusers, with one patch skipped."""
    folder, patches = tmp_path_factory.mktemp("original"), floats(100, 16, 16)
    patches[99, 0, 0] = float("nan")
    source = save_npz(folder / "a.npz", patches, [row // 4 if row < 96 else -1 for row in range(100)])
    return ingest(source, folder / "corpus", shard_size=40_000, skip_bad=True)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PATCHMILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    for name in "CACHE_SIZE", "TIMEOUT", "RETRIES":
        monkeypatch.delenv(f"PATCHMILL_{name}", raising=False)
    monkeypatch.setattr(transfer, "FIRST_WAIT_SECONDS", 0.001)
    return tmp_path / "cache" / "shards"


@pytest.fixture
def served(tmp_path, original):
    return shutil.copytree(original.path, tmp_path / "www" / "my corpus")


@pytest.fixture
def server(served):
    with running(Server(served.parent)) as server:
        yield server


@pytest.fixture
def url(server):
    return f"{server.url}/my corpus"


@pytest.fixture
def tar(original):
    return original.manifest.shards[0].tar
