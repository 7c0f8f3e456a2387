"""An object store: moto's S3 server, behind one of ours that spoils its answers."""

import os
import re
import sys

import boto3
import fsspec.config
import pytest
import s3fs
from corpora import everything_in
from moto.server import create_backend_app
from servers import PATIENCE, Server, running
from torch.utils.data import DataLoader
from werkzeug.serving import make_server

from patchmill.ingest import Corpus, DamagedCorpusError, PatchmillError
from patchmill.ingest.corpus.verify import verify
from patchmill.ingest.remote import protocols
from patchmill.pipeline import web_dataset

URL = "s3://patches/corpus"


@pytest.fixture(scope="module")
def store(original):
    with (
        pytest.MonkeyPatch.context() as patch,
        running(make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)) as moto,
        running(Server(upstream=moto.server_port)) as front,
    ):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        settings = {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy", "EC2_METADATA_DISABLED": "true"}
        settings |= {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull, "DEFAULT_REGION": "us-east-1"}
        for name, value in (settings | {"ENDPOINT_URL": front.url, "MAX_ATTEMPTS": "1"}).items():
            patch.setenv(f"AWS_{name}", value)
        patch.setenv("no_proxy", "*")
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": front.url})
        patch.setattr(s3fs.S3FileSystem, "retries", 1)  # so that the faults reach us
        patch.setattr(protocols, "RANGE_BYTES", 15_000)
        client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{moto.server_port}")
        client.create_bucket(Bucket="patches")
        for file in original.path.iterdir():
            client.put_object(Bucket="patches", Key=f"corpus/{file.name}", Body=file.read_bytes())
        client.put_object(Bucket="patches", Key="bare/manifest.json", Body=original.manifest.to_bytes())
        yield front
        s3fs.S3FileSystem.clear_instance_cache()


def test_a_corpus_in_a_bucket(store, original):
    assert everything_in(Corpus(URL)) == everything_in(original)
    assert verify(URL) == []


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
def test_forked_workers_read_a_bucket_that_their_parent_opened(store, original):
    loader = DataLoader(web_dataset(URL), None, num_workers=2, multiprocessing_context="fork", timeout=PATIENCE)
    found = {sample["__key__"]: sample["patches"].numpy().tobytes() for sample in loader}
    assert found == {sample.key: sample.patches.tobytes() for sample in original}


@pytest.mark.parametrize("fault", ["drop", "cut", "stall", "corrupt", 503])
def test_a_passing_fault_is_outlasted(store, original, tar, fault, notices, monkeypatch):
    # aiohttp itself asks a second time when a connection is dropped.
    corpus, store.faults[tar] = Corpus(URL), [None, *[fault] * (6 if fault == "drop" else 2)]
    if fault == "stall":
        monkeypatch.setenv("PATCHMILL_TIMEOUT", "0.5")
    assert corpus[0].pixels.tobytes() == original[0].pixels.tobytes()
    assert not store.faults[tar]
    assert re.search(f"{tar}: .*trying again", notices())


@pytest.mark.parametrize(("fault", "message"), [(403, "was refused"), (500, "could not be fetched")])
def test_a_lasting_fault_is_reported(store, fault, message, monkeypatch):
    monkeypatch.setitem(store.faults, "manifest.json", [fault] * 100)
    monkeypatch.setenv("PATCHMILL_RETRIES", "1")
    with pytest.raises(PatchmillError, match=message):
        Corpus(URL)


def test_what_is_not_there(store):
    for url in "s3://patches/elsewhere", "s3://no-such-bucket/corpus":
        with pytest.raises(PatchmillError, match=r"has no manifest\.json"):
            Corpus(url)
    with pytest.raises(DamagedCorpusError, match=r"samples\.arrow is missing"):
        Corpus("s3://patches/bare")


def test_the_extra_is_named(store, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec.core", None)
    with pytest.raises(PatchmillError, match=r"patchmill\[remote\]"):
        Corpus(URL)
