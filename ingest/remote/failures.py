"""How an attempt at a remote file fails: for now, or for good and with a remedy."""

import ssl
import time
from collections.abc import Iterator
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from http.client import IncompleteRead

from patchmill.ingest.base.environment import stall_seconds
from patchmill.ingest.base.errors import DamagedCorpusError, PatchmillError
from patchmill.ingest.base.url import Url

CUT = "the connection was cut"

PASSING_STATUSES = (408, 425, 429)
"""Beside the 500s, those that are worth another try."""


class TransferError(Exception):
    """A failure that may pass, though not within `seconds`, if the server has said so."""

    def __init__(self, reason: str, seconds: float = 0) -> None:
        super().__init__(reason)
        self.seconds = seconds


class NoLengthError(TransferError):
    """A reply that gave no length has ended. Only its bytes can tell whether it was cut."""


class WebPageError(PatchmillError):
    """A reply that called itself HTML has ended. Some servers call any file that."""


class MissingFileError(DamagedCorpusError):
    """The server answered, and has no such file."""


class NoRangesError(Exception):
    """The server sends only whole files."""


def of_status(url: Url, status: int, phrase: str, retry_after: str) -> Exception:
    answer = f"HTTP {status} {phrase}"
    if status >= 500 or status in PASSING_STATUSES:
        return TransferError(answer, _seconds_until(retry_after.strip()))
    return missing(url) if status in (404, 410) else refused(url, answer)


def missing(url: Url) -> MissingFileError:
    return MissingFileError(f"{url} is missing; upload it again")


def refused(url: Url, reason: str) -> PatchmillError:
    return PatchmillError(f"{url} was refused ({reason}); check the URL and your credentials, which may have expired")


def bad_certificate(url: Url, error: ssl.SSLCertVerificationError, authorities: str) -> PatchmillError:
    return PatchmillError(
        f"{url}: bad certificate ({error.verify_message}); it must be in date, bear the server's name, and come from "
        f"an authority that the system trusts or that {authorities} names"
    )


def reason(url: Url, error: object) -> str:
    if isinstance(error, TimeoutError):
        return f"stalled for {stall_seconds():g} s"
    if isinstance(error, IncompleteRead):
        return CUT
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    for secret in filter(None, [url.query, url.login.partition(":")[2]]):
        text = text.replace(secret, "…")
    return text


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__ or error.__cause__


def _seconds_until(retry_after: str) -> float:
    """The header holds seconds or a date."""
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(retry_after)
        return max(0, mktime_tz(date) - time.time() if date else float(int(retry_after)))
    return 0
