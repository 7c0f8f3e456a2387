"""What web servers and proxies do, short of failing: redirects, login pages, missing lengths, and certificates."""

import ssl
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest
from corpora import everything_in, flip_bit
from servers import Reply, Server, running

from patchmill.ingest import Corpus, DamagedCorpusError, PatchmillError
from patchmill.ingest.corpus.verify import verify
from patchmill.ingest.remote import transfer, web

LOGIN = "Basic YWRhOnNlY3JldA=="
LOGIN_PAGE = Reply(200, {"Content-Type": "text/html; charset=utf-8"}, b"<!DOCTYPE html><form>Sign in</form>" * 200)


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(transfer, "time", SimpleNamespace(sleep=(waits := []).append))
    return waits


@pytest.fixture
def fresh_authorities():
    web._tls.cache_clear()
    yield
    web._tls.cache_clear()


def test_a_login_follows_a_redirect_only_within_its_origin(server, url, served, original):
    def moved_to(origin):
        return Reply(302, {"Location": f"{origin}/my%20corpus/manifest.json"})

    with running(Server(served.parent)) as other:
        server.faults["manifest.json"] = [moved_to(""), moved_to(other.url)]
        other.faults["manifest.json"] = [moved_to(server.url)]
        assert Corpus(url.replace("//", "//ada:secret@")).manifest == original.manifest
    logins = [asked.authorization for asked in server.asked if asked.name == "manifest.json"]
    assert logins == [LOGIN, LOGIN, None]
    assert [asked.authorization for asked in other.asked] == [None]


def test_a_login_that_the_url_lacks_is_never_sent(server, url, original, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login ada password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    server.faults["manifest.json"] = [Reply(302, {"Location": "/my%20corpus/manifest.json"})]
    assert Corpus(url).manifest == original.manifest
    assert {asked.authorization for asked in server.asked} == {None}


def test_a_login_never_goes_down_from_https(served, original, tmp_path, monkeypatch, fresh_authorities):
    monkeypatch.setenv("SSL_CERT_FILE", (secure := Server(served)).secure(tmp_path))
    with running(secure), running(Server(served)) as plain:
        secure.faults["manifest.json"] = [Reply(302, {"Location": f"{plain.url}/manifest.json"})]
        assert Corpus(secure.url.replace("//", "//ada:secret@") + "?token=secret").manifest == original.manifest
    assert {asked.authorization for asked in secure.asked} == {LOGIN}
    assert [(asked.authorization, asked.query) for asked in plain.asked] == [(None, "")]


@pytest.mark.parametrize(
    ("location", "message"), [("manifest.json", "redirects without end"), ("http://127.0.0.1:port/", "no valid host")]
)
def test_a_redirect_that_leads_nowhere_is_not_tried_again(server, url, location, message, logged):
    server.faults["manifest.json"] = [Reply(302, {"Location": location})] * 100
    with pytest.raises(PatchmillError, match=message):
        Corpus(url)
    assert not logged()


def test_a_proxy_carries_https_and_excuses_no_certificate(served, original, tmp_path, monkeypatch, fresh_authorities):
    authority = (server := Server(served)).secure(tmp_path)
    with running(server), running(Server(upstream=server.server_port)) as proxy:
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.delenv("NO_PROXY", raising=False)
        monkeypatch.setenv("https_proxy", proxy.url)
        with pytest.raises(PatchmillError, match=r"bad certificate.*SSL_CERT_FILE"):
            Corpus(server.url)
        monkeypatch.setenv("SSL_CERT_FILE", authority)
        web._tls.cache_clear()
        assert Corpus(server.url).manifest == original.manifest
    assert proxy.count("tunnel") == 1 + len(server.asked)


def test_a_login_page_is_not_damage(server, url, original, tar):
    for name in "manifest.json", original.manifest.shards[0].sample_index, tar:
        for use in lambda: Corpus(url)[0], lambda: verify(url):
            server.faults = {name: [Reply(302, {"Location": "/login"})], "login": [LOGIN_PAGE]}
            with pytest.raises(PatchmillError, match=f"{name} is answered with a web page.*credentials") as refusal:
                use()
            assert not isinstance(refusal.value, DamagedCorpusError)


def test_a_server_may_call_every_file_html(server, url, original):
    server.extra_headers["Content-Type"] = "text/html"
    assert everything_in(Corpus(url)) == everything_in(original)


@pytest.mark.parametrize("ranges", [True, False])
def test_a_reply_without_a_length_is_carried_on_where_it_was_cut(server, url, original, tar, ranges, logged):
    server.extra_headers["Content-Length"], server.ranges = None, ranges
    server.faults = {"manifest.json": ["cut"] * 4, tar: ["cut"] * 4}
    assert everything_in(Corpus(url)) == everything_in(original)
    assert (server.count(tar), server.count(original.manifest.shards[1].tar)) == (5, 1)
    assert "wrong checksum" not in logged()


@pytest.mark.parametrize("name", ["manifest.json", None])
def test_replies_that_are_always_cut_are_not_damage(server, url, tar, name):
    server.extra_headers["Content-Length"], server.ranges, server.faults[name or tar] = None, False, ["cut"] * 100
    with pytest.raises(PatchmillError, match=r"could not be fetched \(the reply gives no length"):
        Corpus(url)[0]


@pytest.mark.parametrize("harm", [lambda path: flip_bit(path, 1000), lambda path: path.write_bytes(b"short")])
def test_damage_is_still_found_without_lengths(server, url, served, tar, harm):
    server.extra_headers["Content-Length"] = None
    harm(served / tar)
    with pytest.raises(DamagedCorpusError, match="fails its checksum each time"):
        Corpus(url)[0]


def test_a_server_may_send_less_than_the_range_asked_for(server, url, original, tar, logged):
    server.longest_range, server.faults[tar] = original.shard_size(0) // 5, ["cut"]
    assert everything_in(Corpus(url)) == everything_in(original)
    assert "wrong checksum" not in logged()


def test_the_server_is_given_the_time_that_it_asks_for(server, url, waits):
    now = time.time()
    asked = "120", formatdate(now + 200, usegmt=True), formatdate(now - 200, usegmt=True), "soon", "nan"
    server.faults["manifest.json"] = [Reply(429, {"Retry-After": value}) for value in asked]
    Corpus(url)
    assert [int(seconds) for seconds in waits] == [120, pytest.approx(170, abs=30), 0, 0, 0]


def test_a_server_that_asks_for_hours_is_not_waited_for(server, url, waits):
    server.faults["manifest.json"] = [Reply(503, {"Retry-After": "7200"})]
    with pytest.raises(PatchmillError, match="come back in 120 minutes"):
        Corpus(url)
    assert not waits


def test_no_proxy_may_answer_from_its_own_cache(server, url):
    Corpus(url)[0]
    assert {asked.cache_control for asked in server.asked} == {"no-cache"}


def test_a_labs_own_authority_is_trusted_once_it_is_named(served, original, tmp_path, monkeypatch, fresh_authorities):
    def as_from_python_3_13(usual=ssl.create_default_context):
        (context := usual()).verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_from_python_3_13)
    authority = (server := Server(served)).secure(tmp_path)
    with running(server), running(Server(served)) as plain:
        with pytest.raises(PatchmillError, match=r"bad certificate.*SSL_CERT_FILE"):
            Corpus(server.url)
        monkeypatch.setenv("SSL_CERT_FILE", authority)
        web._tls.cache_clear()
        assert everything_in(Corpus(server.url)) == everything_in(original)
        plain.faults["manifest.json"] = [Reply(301, {"Location": f"{server.url}/manifest.json"})]
        assert Corpus(plain.url).manifest == original.manifest


@pytest.mark.parametrize(("flaw", "cause"), [({"days": -1}, "expired"), ({"address": "127.0.0.2"}, "mismatch")])
def test_a_trusted_authority_excuses_no_flaw(served, tmp_path, monkeypatch, fresh_authorities, flaw, cause, logged):
    monkeypatch.setenv("SSL_CERT_FILE", (server := Server(served)).secure(tmp_path, **flaw))
    with running(server), pytest.raises(PatchmillError, match=f"bad certificate.*{cause}"):
        Corpus(server.url)
    assert not logged()
