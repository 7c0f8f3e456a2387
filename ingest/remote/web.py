"""One attempt at reading a file over HTTP. Proxies, redirects and logins are left to `requests`."""

import re
import ssl
from collections.abc import Generator
from functools import cache
from http.client import HTTPException
from typing import Any
from urllib.parse import unquote_to_bytes

import requests
import urllib3
from requests.adapters import HTTPAdapter

from patchmill.ingest.base.environment import stall_seconds
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.url import Url
from patchmill.ingest.remote import failures
from patchmill.ingest.remote.failures import NoLengthError, NoRangesError, TransferError, WebPageError

PIECE_BYTES = 2**20

HEADERS = {"User-Agent": "patchmill", "Accept-Encoding": "identity", "Cache-Control": "no-cache", "Pragma": "no-cache"}
"""A proxy must ask the server: an append replaces the manifest, and a damaged file is uploaded again."""


def pieces(url: Url, start: int, stop: int, needs_ranges: bool) -> Generator[bytes, None, None]:
    """The file's bytes from `start` up to `stop` or its end."""
    headers = HEADERS | {"Range": f"bytes={start}-{stop - 1}"} if start or needs_ranges else HEADERS
    user, _, password = url.login.partition(":")
    # Without any `auth`, requests would take one from ~/.netrc, whose default entry goes to every host.
    login: Any = (unquote_to_bytes(user), unquote_to_bytes(password)) if url.login else lambda request: request
    address = f"{url.scheme}://{url.address}?{url.query}"
    try:
        with _Session() as session:
            session.mount("https://", _SystemAuthorities())
            with session.get(address, headers=headers, auth=login, timeout=stall_seconds(), stream=True) as response:
                yield from _body(url, response.raw, start, stop, needs_ranges)
    except requests.TooManyRedirects:
        raise failures.refused(url, "it redirects without end") from None
    except ValueError:  # not shown, since a password may have been taken for the port
        raise PatchmillError(
            "the URL, a redirect or the proxy has no valid host and port; in a password, write / ? # as %2F %3F %23"
        ) from None
    except (OSError, urllib3.exceptions.HTTPError) as error:
        # The libraries' own messages hold the query, so the error that they wrap is reported.
        wrapped = (cause for cause in failures.causes(error) if not isinstance(cause, requests.RequestException))
        cause = next((cause for cause in wrapped if isinstance(cause, OSError | HTTPException)), type(error).__name__)
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise failures.bad_certificate(url, cause, "SSL_CERT_FILE") from None
        raise TransferError(failures.reason(url, cause)) from None


def _body(url: Url, reply: Any, start: int, stop: int, needs_ranges: bool) -> Generator[bytes, None, None]:
    if reply.status == 416:  # the file ends before `start`
        return
    if reply.status >= 300:
        raise failures.of_status(url, reply.status, reply.reason, reply.headers.get("Retry-After", ""))
    at, size = 0, reply.length_remaining  # a server may ignore the range
    if reply.status == 206:  # or send less of it
        sent = re.fullmatch(r"bytes (\d+)-\d+/(?:(\d+)|\*)", reply.headers.get("Content-Range", "").strip())
        at = int(sent[1]) if sent else start
        size = int(sent[2]) if sent and sent[2] else None
        if at > start:
            raise TransferError("the server sent another range than was asked for")
    elif needs_ranges:
        raise NoRangesError
    while at < stop and (piece := reply.read1(min(PIECE_BYTES, stop - at))):
        yield piece[max(0, start - at) :]
        at += len(piece)
    if size is not None and at < min(size, stop):
        raise TransferError(failures.CUT)
    if reply.headers.get("Content-Type", "").lower().startswith(("text/html", "application/xhtml+xml")):
        raise WebPageError(
            f"{url} is answered with a web page, such as a login's, and not with the file; "
            "check the URL and your credentials"
        )
    if size is None and at < stop and not reply.chunked:  # there, a cut raises
        raise NoLengthError("the reply gives no length, and seems to be cut")


class _Session(requests.Session):
    def rebuild_auth(self, prepared_request: Any, response: Any) -> None:
        """A redirect may drop the URL's login, but never adds one from ~/.netrc."""
        if self.should_strip_auth(response.request.url, prepared_request.url):
            prepared_request.headers.pop("Authorization", None)


class _SystemAuthorities(HTTPAdapter):
    """Trusts the system's authorities and SSL_CERT_FILE, where requests would trust a list of its own."""

    def build_connection_pool_key_attributes(self, *arguments: Any, **keywords: Any) -> Any:
        host, _ = super().build_connection_pool_key_attributes(*arguments, **keywords)
        return host, {"ssl_context": _tls()}

    def cert_verify(self, *arguments: Any, **keywords: Any) -> None:
        """The context verifies. This method would only load requests' list into it, for every connection."""


@cache
def _tls() -> ssl.SSLContext:
    """Loading the authorities' certificates takes longer than fetching an index."""
    context = ssl.create_default_context()
    # From 3.13 on, Python demands extensions that a lab's own authority seldom has, and that curl does without.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
