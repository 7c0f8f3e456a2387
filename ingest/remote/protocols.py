"""One attempt at reading a remote file: from the web with the standard library, from anywhere else with fsspec."""

import base64
import os
import re
import ssl
from collections.abc import Generator
from contextlib import closing
from functools import cache
from http.client import HTTPException, HTTPResponse, InvalidURL
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import quote, unquote, urlsplit
from urllib.request import Request, urlopen

from patchmill.ingest.base.environment import stall_seconds
from patchmill.ingest.base.errors import DamagedCorpusError, PatchmillError
from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.remote.url import WEB, Url

Pieces = Generator[bytes, None, None]

PIECE_BYTES = 2**20
RANGE_BYTES, RANGES_AT_ONCE = 8 * 2**20, 4
"""One connection to an object store is slow, so several fetch a range each."""

PASSING_STATUSES = (408, 425, 429)
"""Beside the 500s, those that are worth another try."""


class TransferError(Exception):
    """A failure that may pass."""


class MissingFileError(DamagedCorpusError):
    """The server answered, and has no such file."""


class NoRangesError(Exception):
    """The server sends only whole files."""


def pieces(url: Url, start: int, stop: int, *, gently: bool, needs_ranges: bool) -> Pieces:
    """The file's bytes from `start` up to `stop` or its end. `gently` asks for little at a time, for a poor line."""
    if url.scheme in WEB:
        return _from_web(url, start, stop, needs_ranges)
    return _from_store(url, start, stop, gently)


def _from_web(url: Url, start: int, stop: int, needs_ranges: bool) -> Pieces:
    try:
        request = _request(url)
        if start or needs_ranges:
            request.add_header("Range", f"bytes={start}-{stop - 1}")
        with urlopen(request, timeout=stall_seconds(), context=_tls() if url.scheme == "https" else None) as response:
            if needs_ranges and response.status != 206:
                raise NoRangesError
            yield from _body(response, start, stop)
    except HTTPError as error:
        error.close()
        answer = f"HTTP {error.code} {error.reason}"
        if error.code == 416:  # the file ends before `start`
            return
        if error.code >= 500 or error.code in PASSING_STATUSES:
            raise TransferError(answer) from None
        raise (_missing(url) if error.code in (404, 410) else _refused(url, answer)) from None
    except (OSError, HTTPException) as error:
        cause = error.reason if isinstance(error, URLError) else error
        if isinstance(cause, ssl.SSLCertVerificationError):
            remedy = "if you trust the server, name its authority's certificate in SSL_CERT_FILE"
            raise PatchmillError(f"{url}: bad certificate ({cause.verify_message}); {remedy}") from None
        raise TransferError(_reason(url, cause)) from None


def _request(url: Url) -> Request:
    host, _, path = url.address.partition("/")
    try:
        parts = urlsplit(f"//{host}")
        if not parts.hostname or parts.port == 0 or re.search(r"\s", host) or not host.encode("idna"):
            raise InvalidURL
    except (ValueError, InvalidURL):  # not shown: a password may have been taken for the port
        raise PatchmillError("the URL has no valid host and port; in a password, write / ? # as %2F %3F %23") from None
    target = quote(f"{path}{url.query and '?'}{url.query}", safe="%/?&=:;,+@!$'()*[]")
    request = Request(f"{url.scheme}://{host}/{target}", headers={"User-Agent": "patchmill"})
    if url.login:
        user, _, password = map(unquote, url.login.partition(":"))
        secret = base64.b64encode(f"{user}:{password}".encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {secret}")
    return request


@cache
def _tls() -> ssl.SSLContext:
    """Loading the authorities' certificates takes longer than fetching an index."""
    return ssl.create_default_context()


def _body(response: HTTPResponse, start: int, stop: int) -> Pieces:
    at = start if response.status == 206 else 0  # a server may ignore the range
    while at < stop and (piece := response.read1(min(PIECE_BYTES, stop - at))):
        yield piece[max(0, start - at) :]
        at += len(piece)
    if at < stop and response.length:
        raise ConnectionError("the connection was cut")


def _from_store(url: Url, start: int, stop: int, gently: bool) -> Pieces:
    store, path = _open_store(url)
    try:
        if store.async_impl:
            yield from _ranges(store, path, start, stop, gently)
        else:
            with store.open(path) as file:
                file.seek(start)
                while piece := file.read(min(PIECE_BYTES, stop - file.tell())):
                    yield piece
    except (FileNotFoundError, NotADirectoryError):
        raise _missing(url) from None
    except Exception as error:  # each store has its own, with no common base
        if isinstance(error, PermissionError | ValueError) or re.search("Credential|Param", type(error).__name__):
            raise _refused(url, _reason(url, error)) from None
        raise TransferError(_reason(url, error)) from None


def _ranges(store: Any, path: str, start: int, stop: int, gently: bool) -> Pieces:
    timeout, (size, workers) = stall_seconds(), (PIECE_BYTES, 1) if gently else (RANGE_BYTES, RANGES_AT_ONCE)
    stop = min(stop, store.info(path, timeout=timeout)["size"])

    def fetch(at: int) -> bytes:
        piece: bytes = store.cat_file(path, start=at, end=min(at + size, stop), timeout=timeout)
        if len(piece) != min(size, stop - at):
            raise ConnectionError("the connection was cut")
        return piece

    with closing(ordered_map(fetch, range(start, stop, size), workers)) as fetched:
        yield from fetched


def _open_store(url: Url) -> tuple[Any, str]:
    try:
        from fsspec.core import url_to_fs

        store, path = url_to_fs(os.fspath(url), use_listings_cache=False)
    except ImportError as error:
        remedy = "run `pip install 'patchmill[remote]'`" if url.scheme in ("s3", "s3a") else "install it"
        raise PatchmillError(f"{url.scheme}:// needs a package that is missing ({error}); {remedy}") from None
    except OSError as error:
        raise TransferError(_reason(url, error)) from None
    except Exception as error:
        raise PatchmillError(f"{url} cannot be opened ({_reason(url, error)}); check the URL") from None
    return store, path


def _reason(url: Url, error: object) -> str:
    if isinstance(error, TimeoutError):
        return f"stalled for {stall_seconds():g} s"
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    for secret in filter(None, [url.query, url.login.partition(":")[2]]):
        text = text.replace(secret, "…")
    return text


def _missing(url: Url) -> MissingFileError:
    return MissingFileError(f"{url} is missing; upload it again")


def _refused(url: Url, reason: str) -> PatchmillError:
    return PatchmillError(f"{url} was refused ({reason}); check the URL and your credentials")
