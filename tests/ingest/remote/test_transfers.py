"""Over HTTP, a corpus is the same corpus, whatever the network does on the way."""

import base64
import json
import pickle
import re
import socket
import threading

import numpy as np
import pytest
from corpora import everything_in, floats, save_npz
from servers import PATIENCE

from patchmill.ingest import Corpus, DamagedCorpusError, PatchmillError, ingest
from patchmill.ingest.corpus.manifest import Manifest, digest_of
from patchmill.ingest.remote import transfer


def test_a_remote_corpus_equals_the_local_one(url, original):
    corpus = Corpus(url + "/")
    assert (corpus.remote, original.remote, corpus.location) == (True, False, url)
    assert corpus.manifest == original.manifest == Manifest.of_corpus(url)
    assert corpus.patch_index.equals(original.patch_index)
    assert everything_in(corpus) == everything_in(pickle.loads(pickle.dumps(corpus))) == everything_in(original)
    assert [sample.pixels.tobytes() for sample in corpus] == [sample.pixels.tobytes() for sample in original]
    corpus.read_shard(1, tar := np.empty(corpus.shard_size(1), np.uint8))
    assert tar.tobytes() == (original.path / original.manifest.shards[1].tar).read_bytes()


def test_opening_fetches_the_indexes_at_once_and_nothing_else(server, url, original):
    indexes = [shard.sample_index for shard in original.manifest.shards]
    together = threading.Barrier(len(indexes), timeout=PATIENCE)
    server.before_answering = lambda name: name in indexes and together.wait()
    Corpus(url)
    assert sorted(asked.name for asked in server.asked) == sorted(["manifest.json", *indexes])


def test_an_append_is_seen_and_only_its_files_are_fetched(server, url, served, tmp_path):
    everything_in(old := Corpus(url))
    grown = ingest(save_npz(tmp_path / "b.npz", floats(2, 16, 16, seed=1), [77, 77]), served, append=True)
    server.asked.clear()
    assert everything_in(Corpus(url)) == everything_in(grown)
    assert not {asked.name for asked in server.asked} & old.manifest.files.keys()


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        ("drop", "closed connection"),
        ("cut", "connection was cut"),
        ("stall", "stalled for 0.2 s"),
        ("corrupt", "wrong checksum"),
        (503, "HTTP 503"),
        (429, "HTTP 429"),
    ],
)
def test_a_passing_fault_is_outlasted(server, url, original, tar, fault, warning, ranges, logged, monkeypatch):
    if fault == "stall":
        monkeypatch.setenv("PATCHMILL_TIMEOUT", "0.2")
    server.ranges, server.faults = ranges, {"manifest.json": [fault], tar: [fault, "cut"]}
    assert everything_in(Corpus(url)) == everything_in(original)
    for name in server.faults:
        assert re.search(f"{name}: .*{warning}.*trying again", logged())


def test_a_cut_transfer_carries_on_for_as_long_as_it_makes_headway(server, url, original, tar, monkeypatch):
    monkeypatch.setenv("PATCHMILL_RETRIES", "1")
    monkeypatch.setattr(transfer, "HEADWAY_BYTES", 1000)
    server.faults[tar], size = ["cut"] * 3, original.shard_size(0)
    assert Corpus(url)[0].pixels.tobytes() == original[0].pixels.tobytes()
    ranges = [asked.range for asked in server.asked if asked.name == tar]
    assert ranges == [None, *(f"bytes={size - size // part}-{size}" for part in (2, 4, 8))]


@pytest.mark.parametrize(
    ("fault", "requests", "error", "message"),
    [
        (500, 7, PatchmillError, r"could not be fetched \(HTTP 500.*6 retries"),
        ("corrupt", 3, DamagedCorpusError, "fails its checksum each time"),
        (404, 1, DamagedCorpusError, "is missing"),
        (403, 1, PatchmillError, r"was refused \(HTTP 403.*credentials"),
    ],
)
def test_a_lasting_fault_is_reported(server, url, original, tar, cache, fault, requests, error, message):
    corpus, server.faults[tar] = Corpus(url), [fault] * requests
    before = set(cache.iterdir())
    with pytest.raises(error, match=f"{tar} {message}"):
        corpus[0]
    assert server.count(tar) == requests
    assert set(cache.iterdir()) == before
    assert everything_in(corpus) == everything_in(original)


def test_a_server_that_is_down_is_tried_ever_less_often(monkeypatch):
    monkeypatch.setattr(transfer.time, "sleep", (waits := []).append)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(PatchmillError, match=r"could not be fetched \(Connection refused\)"):
            Corpus(f"http://127.0.0.1:{deaf.getsockname()[1]}/corpus?token=secret")
    assert len(waits) == 6
    assert waits == sorted(waits)
    assert waits[-1] > 16 * waits[0]


def test_secrets_go_to_the_server_and_into_no_message(server, url, tar, logged):
    corpus = Corpus(url.replace("//", "//ada:s3%2Fcret@") + "?token=s3cret")
    server.faults[tar] = ["drop", "cut", 503, 403]
    with pytest.raises(PatchmillError) as refusal:
        corpus[0]
    login = "Basic " + base64.b64encode(b"ada:s3/cret").decode()
    assert {(asked.query, asked.authorization) for asked in server.asked} == {("token=s3cret", login)}
    for text in str(refusal.value), logged(), corpus.location, f"{corpus.path} {corpus.path!r}":
        assert url in text
        assert "cret" not in text


@pytest.mark.parametrize(
    "change",
    [
        lambda fields: fields["files"].update({"../outside.tar": {"size": 1, "xxh3": "0" * 16}}),
        lambda fields: fields["shards"][0].update(name="../outside"),
        lambda fields: next(iter(fields["files"].values())).update(xxh3="../../outside"),
        lambda fields: next(iter(fields["files"].values())).update(size="1/../../outside"),
        lambda fields: fields.pop("shards"),
    ],
)
def test_a_manifest_cannot_name_a_path(server, url, served, cache, change):
    fields = json.loads((served / "manifest.json").read_text())
    del fields["checksum"]
    change(fields)
    (served / "manifest.json").write_text(json.dumps(fields | {"checksum": digest_of(fields)}))
    for place in url, served:
        with pytest.raises(DamagedCorpusError, match=r"manifest\.json is damaged"):
            Corpus(place)
    assert {asked.name for asked in server.asked} == {"manifest.json"}
    assert not cache.parent.exists()


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ("{}/elsewhere", "has no manifest.json"),
        ("http:///corpus", "no valid host"),
        ("http://127.0.0.1:port/corpus", "no valid host"),
        ("nosuch://corpus", "cannot be opened"),
    ],
)
def test_a_wrong_url(server, wrong, message):
    with pytest.raises(PatchmillError, match=message):
        Corpus(wrong.format(server.url))


@pytest.mark.parametrize("name", ["PATCHMILL_CACHE_SIZE", "PATCHMILL_TIMEOUT", "PATCHMILL_RETRIES"])
def test_a_wrong_setting(url, name, monkeypatch):
    monkeypatch.setenv(name, "-1")
    with pytest.raises(PatchmillError, match=name):
        Corpus(url)


def test_a_file_url_goes_through_the_cache(original, cache):
    assert everything_in(Corpus(f"file://{original.path}")) == everything_in(original)
    assert len(list(cache.iterdir())) == 2 * len(original.manifest.shards)
