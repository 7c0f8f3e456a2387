"""The commands, given a URL."""

import numpy as np
import pytest
from corpora import everything_in, flip_bit
from looking import corpus_of, log_polar, patchmill, source
from track_files import CLIPS, REFERENCES, save_tracks

from patchmill.ingest import Corpus
from patchmill.pipeline import Batches


@pytest.fixture
def large(served):
    """One shard, of which the commands look at little."""
    patches = source(served.parent / "a.npz", log_polar(1600), np.arange(1600) // 4)
    return corpus_of(patches, geometry="log-polar")


def test_references_and_angles_come_without_the_shards(server, served):
    local = corpus_of(save_tracks(served.parent / "a.tracks", REFERENCES | CLIPS), val_boards="1e5")
    expected = Corpus(local).reference_view
    for tar in local.glob("*.tar"):
        tar.unlink()
    corpus = Corpus(f"{server.url}/corpus")
    samples, views = corpus.locate(np.arange(corpus.views.sum()))
    assert np.array_equal(corpus.reference_view, expected)
    assert (corpus.is_reference(samples, views).sum(), np.isfinite(corpus.angles_of(samples, views)).sum()) == (5, 5)


def test_inspect_says_what_it_says_of_the_folder(url, served):
    assert patchmill("inspect", url, "--json").json == patchmill("inspect", served, "--json").json | {"path": url}


@pytest.mark.parametrize("ranges", [True, False])
def test_a_glance_fetches_only_its_samples_if_the_server_can(server, large, tmp_path, ranges):
    (tar,), url, server.ranges = large.glob("*.tar"), f"{server.url}/corpus", ranges
    server.faults[tar.name] = ["corrupt", "cut"]
    for number, place in enumerate([large, url]):
        assert patchmill("show", place, "--identities", 5, "--out", tmp_path / f"{number}.png").status == 0
    assert (tmp_path / "0.png").read_bytes() == (tmp_path / "1.png").read_bytes()
    assert patchmill("inspect", url, "--json").json["hazards"] == patchmill("inspect", large, "--json").json["hazards"]
    assert (server.sent < tar.stat().st_size / 2) == ranges


@pytest.mark.parametrize(
    "harm",
    [
        lambda path: flip_bit(path, 1000),
        lambda path: path.write_bytes(path.read_bytes()[:-2000]),
        lambda path: path.write_bytes(path.read_bytes() * 2),
        lambda path: path.unlink(),
    ],
)
def test_verify_reads_the_server_and_not_the_cache(server, url, served, tar, harm):
    everything_in(Corpus(url))
    server.faults[tar] = ["corrupt", "cut"]
    assert patchmill("verify", url).status == 0
    harm(served / tar)
    status, out, _ = patchmill("verify", url)
    assert status == 1
    assert f"{url}/{tar}" in out
    assert out == patchmill("verify", served).out.replace(str(served), url)


def test_a_server_out_of_reach_is_not_damage(server, url, tar):
    server.faults[tar] = [503] * 7
    status, _, err = patchmill("verify", url)
    assert status == 2
    assert "could not be fetched" in err


def test_nothing_is_written_to_a_url(server, url, original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before, patches = set(tmp_path.iterdir()), original.path.parent / "a.npz"
    for command in (
        ("ingest", patches, "--out", url),
        ("ingest", f"{url}/a.npz", "--out", "new"),
        ("prune", url),
        ("verify", url, "--rebuild-index"),
    ):
        status, _, err = patchmill(*command)
        assert status == 2
        assert "is a URL" in err
    assert (server.asked, set(tmp_path.iterdir())) == ([], before)


@pytest.mark.parametrize("store", ["mapped", "resident", "streamed"])
def test_batches_are_those_of_the_folder(server, url, served, tar, store):
    server.faults[tar] = ["cut", "corrupt"]
    settings = {"identities": 6, "views": 2, "confusers": 2, "steps": 5, "device": "cpu", "store": store}
    with Batches(url, **settings) as found, Batches(served, **settings) as expected:
        for one, other in zip(found, expected, strict=True):
            assert one.patches.equal(other.patches)
            assert one.labels.equal(other.labels)
