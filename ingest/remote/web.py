"""One attempt at reading a file over HTTP, with the standard library."""

import base64
import re
import ssl
from collections.abc import Generator
from functools import cache
from http.client import HTTPException, HTTPResponse, InvalidURL
from urllib.error import HTTPError, URLError
from urllib.parse import quote, unquote, urlsplit
from urllib.request import BaseHandler, HTTPSHandler, Request, build_opener

from patchmill.ingest.base.environment import stall_seconds
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.url import Url
from patchmill.ingest.remote import failures
from patchmill.ingest.remote.failures import NoLengthError, NoRangesError, TransferError, WebPageError

PIECE_BYTES = 2**20

HEADERS = {"User-Agent": "patchmill", "Cache-Control": "no-cache", "Pragma": "no-cache"}
"""A proxy must ask the server: an append replaces the manifest, and a damaged file is uploaded again."""

PORTS = {"http": 80, "https": 443}


def pieces(url: Url, start: int, stop: int, needs_ranges: bool) -> Generator[bytes, None, None]:
    """The file's bytes from `start` up to `stop` or its end."""
    request = Request(_address(url), headers=HEADERS)
    if start or needs_ranges:
        request.add_header("Range", f"bytes={start}-{stop - 1}")
    opener = build_opener(HTTPSHandler(context=_tls()), _Login(url.login, request.full_url))
    try:
        with opener.open(request, timeout=stall_seconds()) as response:
            if needs_ranges and response.status != 206:
                raise NoRangesError
            yield from _body(url, response, start, stop)
    except HTTPError as error:
        error.close()
        if error.code != 416:  # the file ends before `start`
            answer = f"HTTP {error.code} {error.reason}"
            raise failures.of_status(url, error.code, answer, error.headers.get("Retry-After", "")) from None
    except (OSError, HTTPException, ValueError) as error:  # the last for a redirect to no valid URL
        cause = error.reason if isinstance(error, URLError) else error
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise failures.bad_certificate(url, cause, "SSL_CERT_FILE") from None
        raise TransferError(failures.reason(url, cause)) from None


def _address(url: Url) -> str:
    host, _, path = url.address.partition("/")
    try:
        parts = urlsplit(f"//{host}")
        if not parts.hostname or parts.port == 0 or re.search(r"\s", host) or not host.encode("idna"):
            raise InvalidURL
    except (ValueError, InvalidURL):  # not shown: a password may have been taken for the port
        raise PatchmillError("the URL has no valid host and port; in a password, write / ? # as %2F %3F %23") from None
    target = quote(f"{path}{url.query and '?'}{url.query}", safe="%/?&=:;,+@!$'()*[]")
    return f"{url.scheme}://{host}/{target}"


class _Login(BaseHandler):
    """Follows redirects within one origin, and up to HTTPS. urllib's own would also follow one down to HTTP."""

    def __init__(self, login: str, address: str) -> None:
        self.login, self.origins = login, {origin := _origin(address)}
        if origin == ("http", origin[1], 80):
            self.origins.add(("https", origin[1], 443))

    def http_request(self, request: Request) -> Request:
        if self.login and _origin(request.full_url) in self.origins:
            user, _, password = map(unquote, self.login.partition(":"))
            secret = base64.b64encode(f"{user}:{password}".encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {secret}")
        return request

    https_request = http_request


def _origin(address: str) -> tuple[str, str | None, int]:
    parts = urlsplit(address)
    return parts.scheme, parts.hostname, parts.port or PORTS[parts.scheme]


@cache
def _tls() -> ssl.SSLContext:
    """Loading the authorities' certificates takes longer than fetching an index."""
    context = ssl.create_default_context()
    # From 3.13 on, Python demands extensions that a lab's own authority seldom has, and that curl does without.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def _body(url: Url, response: HTTPResponse, start: int, stop: int) -> Generator[bytes, None, None]:
    at, size = 0, response.length  # a server may ignore the range
    if response.status == 206:  # or send less of it
        sent = re.fullmatch(r"bytes (\d+)-\d+/(?:(\d+)|\*)", response.headers.get("Content-Range", "").strip())
        at, size = int(sent[1]) if sent else start, int(sent[2]) if sent and sent[2] else None
        if at > start:
            raise TransferError("the server sent another range than was asked for")
    while at < stop and (piece := response.read1(min(PIECE_BYTES, stop - at))):
        yield piece[max(0, start - at) :]
        at += len(piece)
    if size is not None and at < min(size, stop):
        raise TransferError("the connection was cut")
    if response.headers.get_content_type() in ("text/html", "application/xhtml+xml"):
        raise WebPageError(
            f"{url} is answered with a web page, such as a login's, and not with the file; "
            "check the URL and your credentials"
        )
    if size is None and at < stop and not response.chunked:  # there, a cut raises
        raise NoLengthError("the reply gives no length, and seems to be cut")
