"""Downloads that outlast a bad network: carried on where they were cut, and begun again if their bytes are wrong."""

import os
import random
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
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
    transfer = _Transfer(url, into, size, is_right, start)
    for copy in range(min(WRONG_COPIES, 1 + retries())):
        if copy:
            _back_off(url, "wrong checksum", copy)
        into.seek(0)
        into.truncate()
        transfer.complete()
        if transfer.is_right():
            return True
    return False


@dataclass(frozen=True)
class _Transfer:
    url: Url
    into: BinaryIO
    size: int
    check: Callable[[BinaryIO], bool]
    start: int

    def is_right(self) -> bool:
        self.into.seek(0)
        return self.check(self.into)

    def complete(self) -> None:
        failures = 0
        while True:
            before = self._reached()
            try:
                return self._attempt(gently=failures > 0)
            except TransferError as error:
                failures = 1 if self._reached() - before >= HEADWAY_BYTES else failures + 1
                if error.seconds > LONGEST_ASKED_WAIT_SECONDS:
                    raise PatchmillError(
                        f"{self.url} could not be fetched ({error}); the server asks you to come back in "
                        f"{error.seconds / 60:,.0f} minutes"
                    ) from None
                if failures > retries():
                    raise PatchmillError(
                        f"{self.url} could not be fetched ({error}), with {retries()} retries; check the URL, the "
                        "server and the network, or raise PATCHMILL_RETRIES or PATCHMILL_TIMEOUT"
                    ) from None
                _back_off(self.url, str(error), failures, error.seconds)

    def _attempt(self, gently: bool) -> None:
        is_range, offset = self.start >= 0, max(self.start, 0)
        # One byte more shows up a file that is too long, without letting it fill the disk.
        start, stop = offset + self._reached(), offset + self.size + (not is_range)
        if start == stop:
            return
        on_web = self.url.scheme in WEB
        rest = web.pieces(self.url, start, stop, is_range) if on_web else stores.pieces(self.url, start, stop, gently)
        try:
            with closing(rest):
                self.into.writelines(rest)
        except NoLengthError:
            if self._reached() < self.size and not self.is_right():
                raise
        except WebPageError:
            if not self.is_right():
                raise

    def _reached(self) -> int:
        return self.into.seek(0, os.SEEK_END)


def _back_off(url: Url, reason: str, failures: int, asked_seconds: float = 0) -> None:
    # Ranks that failed together should not return together, though their seeds are equal.
    jitter = random.SystemRandom().uniform(0.75, 1.25)
    seconds = (
        max(0, asked_seconds) + min(FIRST_WAIT_SECONDS * 2 ** min(failures - 1, 16), LONGEST_WAIT_SECONDS) * jitter
    )
    log.warning(f"{url}: {reason}; trying again in {seconds:.1f} s")
    time.sleep(seconds)
