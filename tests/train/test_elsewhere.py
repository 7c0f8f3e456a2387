"""The same training, on a corpus that is streamed or lives on a server."""

import pytest
from servers import Server, running
from training import TINY, assert_same_run, make_corpus, patchmill

from patchmill.train.run.checkpoint import Checkpoint

FLAGS = [*TINY, "--steps", 70, "--validate-every", 35]  # an epoch has 60 steps


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    source = {"views": (16,) * 400, "confusers": 640, "ingest_with": {"shard_size": 50_000}}
    return make_corpus(tmp_path_factory.mktemp("elsewhere"), **source).path


@pytest.mark.slow
def test_the_window_is_settled_once_and_every_store_then_trains_alike(corpus, tmp_path, capsys, monkeypatch):
    run = tmp_path / "moving"
    assert patchmill("train", corpus, "--out", run, *FLAGS, "--memory", "1MB", "--time-limit", "1s") == 75
    assert "chose streamed" in capsys.readouterr().err
    window = Checkpoint.load(run / "last.pt").settings.window
    assert 1 < window < 20
    assert patchmill("train", corpus, "--out", run, *FLAGS, "--window", window + 1) == 2
    assert f"--window was {window} and is now {window + 1}" in capsys.readouterr().err

    monkeypatch.setenv("PATCHMILL_CACHE", str(tmp_path / "cache"))
    with running(Server(corpus.parent)) as server:
        url = f"{server.url}/corpus"
        assert patchmill("train", url, "--out", run, *FLAGS, "--store", "streamed", "--memory", "2MB") == 0
        assert patchmill("eval", run, url, "--device", "cpu") == 0
        assert patchmill("report", run, "--out", tmp_path / "report.html", "--device", "cpu") == 0
    assert "data:image/png" in (tmp_path / "report.html").read_text()

    assert patchmill("train", corpus, "--out", tmp_path / "still", *FLAGS, "--store", "mapped", "--window", window) == 0
    assert_same_run(run, tmp_path / "still")
