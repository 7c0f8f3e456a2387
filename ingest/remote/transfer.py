"""Downloads that outlast a bad network: carried on where they were cut, and begun again if their bytes are wrong."""

import random
import time
from collections.abc import Callable
from contextlib import closing
from typing import BinaryIO

from patchmill.ingest.base.environment import retries
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.ingest.remote.protocols import TransferError, pieces
from patchmill.ingest.remote.url import Url

FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 0.5, 30.0

WRONG_COPIES = 3
"""After this many, it is the server's file that is damaged, and not the transfer."""

HEADWAY_BYTES = 2**16
"""An attempt that brings this much has not failed in vain, so the count of retries starts again."""


def download(url: Url, into: BinaryIO, most: int, is_right: Callable[[BinaryIO], bool], start: int = -1) -> bool:
    """Fill `into` with up to `most` bytes: of the whole file, or of a range from `start`.

    Returns whether they are right. If not, `into` holds the last copy. A server out of reach is a PatchmillError.
    """
    for copy in range(min(WRONG_COPIES, 1 + retries())):
        if copy:
            _back_off(url, "wrong checksum", copy)
        into.seek(0)
        into.truncate()
        _complete(url, into, most, start)
        into.seek(0)
        if is_right(into):
            return True
    return False


def _complete(url: Url, into: BinaryIO, most: int, start: int) -> None:
    failures, gently, offset = 0, False, max(start, 0)
    while (before := into.tell()) < most:
        try:
            with closing(pieces(url, offset + before, offset + most, gently=gently, needs_ranges=start >= 0)) as rest:
                into.writelines(rest)
            return
        except TransferError as error:
            failures = 1 if into.tell() - before >= HEADWAY_BYTES else failures + 1
            if failures > retries():
                raise PatchmillError(
                    f"{url} could not be fetched ({error}), with {retries()} retries; check the URL, the server and "
                    "the network, or raise PATCHMILL_RETRIES or PATCHMILL_TIMEOUT"
                ) from None
            gently = True
            _back_off(url, str(error), failures)


def _back_off(url: Url, reason: str, failures: int) -> None:
    # Ranks that failed together should not return together, though their seeds are equal.
    jitter = random.SystemRandom().uniform(0.75, 1.25)
    seconds = min(FIRST_WAIT_SECONDS * 2 ** min(failures - 1, 16), LONGEST_WAIT_SECONDS) * jitter
    log.warning(f"{url}: {reason}; trying again in {seconds:.1f} s")
    time.sleep(seconds)
