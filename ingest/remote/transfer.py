"""Downloads that outlast a bad network: carried on where they were cut, and begun again if their bytes are wrong."""

import os
import random
import time
from collections.abc import Callable
from contextlib import closing
from typing import BinaryIO

from patchmill.ingest.base.environment import retries
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.ingest.base.url import WEB, Url
from patchmill.ingest.remote import stores, web
from patchmill.ingest.remote.failures import NoLengthError, TransferError, WebPageError

FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 0.5, 30.0
LONGEST_ASKED_WAIT_SECONDS = 300

WRONG_COPIES = 3
"""After this many, it is the server's file that is damaged, and not the transfer."""

HEADWAY_BYTES = 2**16
"""An attempt that brings this much has not failed in vain, so the count of retries starts again."""


def download(url: Url, into: BinaryIO, size: int, is_right: Callable[[BinaryIO], bool], start: int = -1) -> bool:
    """Fill `into` with a whole file of at most `size` bytes, or with that many from `start`.

    Returns whether they are right. If not, `into` holds the last copy. A server out of reach is a PatchmillError.
    """
    is_range, offset = start >= 0, max(start, 0)
    # One byte more shows up a file that is too long, without letting it fill the disk.
    stop = offset + size if is_range else size + 1

    def checked() -> bool:
        into.seek(0)
        return is_right(into)

    def attempt(gently: bool) -> None:
        at = offset + _length(into)
        if at == stop:
            return
        rest = web.pieces(url, at, stop, is_range) if url.scheme in WEB else stores.pieces(url, at, stop, gently)
        try:
            with closing(rest):
                into.writelines(rest)
        except NoLengthError:
            if _length(into) < size and not checked():
                raise
        except WebPageError:
            if not checked():
                raise

    for copy in range(min(WRONG_COPIES, 1 + retries())):
        if copy:
            _back_off(url, "wrong checksum", copy)
        into.truncate(0)
        _until_complete(url, into, attempt)
        if checked():
            return True
    return False


def _until_complete(url: Url, into: BinaryIO, attempt: Callable[[bool], None]) -> None:
    """urllib3's `Retry` cannot do this: it stops at a reply's headers, and does not serve object stores."""
    failures = 0
    while True:
        before = _length(into)
        try:
            return attempt(failures > 0)
        except TransferError as error:
            failures = 1 if _length(into) - before >= HEADWAY_BYTES else failures + 1
            failed = f"{url} could not be fetched ({error})"
            if error.seconds > LONGEST_ASKED_WAIT_SECONDS:
                minutes = error.seconds / 60
                raise PatchmillError(f"{failed}; the server asks you to come back in {minutes:,.0f} minutes") from None
            if failures > retries():
                raise PatchmillError(
                    f"{failed}, with {retries()} retries; check the URL, the server and the network, or raise "
                    "PATCHMILL_RETRIES or PATCHMILL_TIMEOUT"
                ) from None
            _back_off(url, str(error), failures, error.seconds)


def _length(file: BinaryIO) -> int:
    return file.seek(0, os.SEEK_END)


def _back_off(url: Url, reason: str, failures: int, asked_seconds: float = 0) -> None:
    # Ranks that failed together should not return together, though their seeds are equal.
    jitter = random.SystemRandom().uniform(0.75, 1.25)
    seconds = asked_seconds + jitter * min(FIRST_WAIT_SECONDS * 2 ** min(failures - 1, 16), LONGEST_WAIT_SECONDS)
    log.warning(f"{url}: {reason}; trying again in {seconds:.1f} s")
    time.sleep(seconds)
