"""An object store: moto's S3 server, behind one of ours that spoils its answers."""

import os
import re
import sys
from types import SimpleNamespace

import boto3
import fsspec.config
import pytest
import s3fs
from corpora import everything_in
from moto.server import create_backend_app
from servers import PATIENCE, Reply, Server, running
from torch.utils.data import DataLoader
from werkzeug.serving import make_server

from patchmill.ingest import Corpus, DamagedCorpusError, PatchmillError
from patchmill.ingest.corpus.verify import verify
from patchmill.ingest.remote import stores, transfer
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
        patch.setenv("BOTO_CONFIG", os.devnull)
        for name, value in (settings | {"ENDPOINT_URL": front.url, "MAX_ATTEMPTS": "1"}).items():
            patch.setenv(f"AWS_{name}", value)
        patch.setenv("no_proxy", "*")
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": front.url})
        patch.setattr(s3fs.S3FileSystem, "retries", 1)  # so that the faults reach us
        patch.setattr(stores, "RANGE_BYTES", 15_000)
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
def test_a_passing_fault_is_outlasted(store, original, tar, fault, logged, monkeypatch):
    # aiohttp itself asks a second time when a connection is dropped.
    corpus, store.faults[tar] = Corpus(URL), [None, *[fault] * (6 if fault == "drop" else 2)]
    if fault == "stall":
        monkeypatch.setenv("PATCHMILL_TIMEOUT", "0.5")
    assert corpus[0].pixels.tobytes() == original[0].pixels.tobytes()
    assert not store.faults[tar]
    assert re.search(f"{tar}: .*trying again", logged())


@pytest.mark.parametrize(("fault", "message"), [(403, "was refused"), (500, "could not be fetched")])
def test_a_lasting_fault_is_reported(store, fault, message, monkeypatch):
    monkeypatch.setitem(store.faults, "manifest.json", [fault] * 100)
    monkeypatch.setenv("PATCHMILL_RETRIES", "1")
    with pytest.raises(PatchmillError, match=message):
        Corpus(URL)


def s3_error(status, code, **headers):
    return Reply(status, headers, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode())


@pytest.mark.parametrize(
    ("faults", "reply"),
    [
        ("head_faults", Reply(400, {})),
        ("faults", s3_error(400, "ExpiredToken")),
        ("faults", s3_error(400, "InvalidToken")),
    ],
)
def test_an_expired_token_is_not_tried_again(store, faults, reply, logged, monkeypatch):
    monkeypatch.setitem(getattr(store, faults), "manifest.json", [reply] * 100)
    with pytest.raises(PatchmillError, match=r"refused \(HTTP 400.*credentials, which may have expired"):
        Corpus(URL)
    assert not logged()


def test_a_busy_store_is_given_time(store, original, monkeypatch):
    monkeypatch.setattr(transfer, "time", SimpleNamespace(sleep=(waits := []).append))
    store.faults["manifest.json"] = [s3_error(400, "RequestTimeout"), s3_error(503, "Busy", **{"Retry-After": 40})]
    assert Corpus(URL).manifest == original.manifest
    assert [int(seconds) for seconds in waits] == [0, 40]


@pytest.fixture
def new_client(store):
    s3fs.S3FileSystem.clear_instance_cache()
    yield
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "Unable to locate credentials"),
        ({"AWS_SECRET_ACCESS_KEY": ""}, "Partial credentials"),
        ({"AWS_PROFILE": "nobody"}, r"profile \(nobody\) could not be found"),
    ],
)
def test_wrong_settings_are_not_tried_again(new_client, change, message, logged, monkeypatch):
    for name, value in change.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(PatchmillError, match=f"was refused.*{message}"):
        Corpus(URL)
    assert not logged()


def test_a_bad_certificate_is_not_tried_again(store, new_client, original, tmp_path, logged, monkeypatch):
    authority = (server := Server(upstream=store.upstream)).secure(tmp_path)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": server.url})
    with running(server):
        with pytest.raises(PatchmillError, match=r"bad certificate.*AWS_CA_BUNDLE"):
            Corpus(URL)
        assert not logged()
        monkeypatch.setenv("AWS_CA_BUNDLE", authority)
        s3fs.S3FileSystem.clear_instance_cache()
        try:
            assert Corpus(URL).manifest == original.manifest
        except PatchmillError as error:  # the client's own check, which is strict from Python 3.13 on
            assert sys.version_info >= (3, 13) and "issued again" in str(error)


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
