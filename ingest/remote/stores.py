"""One attempt at reading a file from an object store, or from anywhere else that fsspec reaches."""

import os
import ssl
from collections.abc import Generator
from typing import Any

from patchmill.ingest.base.environment import stall_seconds
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.base.url import Url
from patchmill.ingest.remote import failures
from patchmill.ingest.remote.failures import TransferError

S3 = ("s3", "s3a")

PIECE_BYTES = 2**20
RANGE_BYTES, RANGES_AT_ONCE = 8 * 2**20, 4
"""One connection to an object store is slow, so several fetch a range each."""


def pieces(url: Url, start: int, stop: int, gently: bool) -> Generator[bytes, None, None]:
    """The file's bytes from `start` up to `stop` or its end. `gently` asks for little at a time, for a poor line."""
    store, path = _open(url)
    limits = {"timeout": stall_seconds()} if store.async_impl else {}  # the others keep their own
    size = PIECE_BYTES if gently else RANGE_BYTES
    workers = RANGES_AT_ONCE if store.async_impl and not gently else 1

    def fetch(at: int) -> bytes:
        piece: bytes = store.cat_file(path, start=at, end=min(at + size, stop), **limits)
        if len(piece) != min(size, stop - at):
            raise ConnectionError(failures.CUT)
        return piece

    try:
        stop = min(stop, store.info(path, **limits)["size"])
        yield from ordered_map(fetch, range(start, stop, size), workers)
    except Exception as error:  # each store has its own, with no common base
        raise _failure(url, error) from None


def _open(url: Url) -> tuple[Any, str]:
    try:
        from fsspec.core import url_to_fs

        store, path = url_to_fs(os.fspath(url), use_listings_cache=False)
    except ImportError as error:
        remedy = "run `pip install 'patchmill[remote]'`" if url.scheme in S3 else "install it"
        raise PatchmillError(f"{url.scheme}:// needs a package that is missing ({error}); {remedy}") from None
    except OSError as error:
        raise TransferError(failures.reason(url, error)) from None
    except Exception as error:
        raise PatchmillError(f"{url} cannot be opened ({failures.reason(url, error)}); check the URL") from None
    return store, path


def _failure(url: Url, error: Exception) -> Exception:
    for cause in failures.causes(error):
        # aiohttp's wrapper is of the same type, but lacks the code.
        if isinstance(cause, ssl.SSLCertVerificationError) and hasattr(cause, "verify_code"):
            return failures.bad_certificate(url, cause, "AWS_CA_BUNDLE" if url.scheme in S3 else "SSL_CERT_FILE")
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return failures.missing(url)
    if url.scheme in S3 and (failure := _s3_failure(url, error)):
        return failure
    if isinstance(error, PermissionError | ValueError):
        return failures.refused(url, failures.reason(url, error))
    return TransferError(failures.reason(url, error))


def _s3_failure(url: Url, error: Exception) -> Exception | None:
    """s3fs turns the server's answers into OSErrors that do not tell a lasting one from a passing one."""
    from botocore import exceptions as boto

    reason = failures.reason(url, error)
    if isinstance(error.__cause__, boto.ClientError):
        code, reply = error.__cause__.response["Error"].get("Code"), error.__cause__.response["ResponseMetadata"]
        if code == "RequestTimeout":  # the one 400 that passes. An answer to HEAD has no body, and so no code
            return TransferError(reason)
        status = reply["HTTPStatusCode"]
        return failures.of_status(url, status, reason, reply["HTTPHeaders"].get("retry-after", ""))
    in_transit = boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError, boto.FlexibleChecksumError
    if isinstance(error, boto.BotoCoreError) and not isinstance(error, in_transit):  # credentials, or other settings
        return failures.refused(url, reason)
    return None
