"""What a person sees while waiting: timed lines on stderr, and a bar where stderr is a terminal."""

import logging
import sys
import time
from datetime import timedelta
from typing import Self

log = logging.getLogger("patchmill")

LINE_SECONDS = 10.0

ERASE_LINE = "\r\x1b[K"
"""Clears a progress bar away. It is drawn again when it next advances."""


class _TimedLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = "warning: " if record.levelno >= logging.WARNING else ""
        line = f"[{record.relativeCreated / 1000:6.1f} s] {warning}{record.getMessage()}"
        sys.stderr.write(f"{ERASE_LINE}{line}\n" if sys.stderr.isatty() else f"{line}\n")


def log_to_stderr() -> None:
    """For commands. A program that imports Patchmill sees only warnings, unless it sets up logging itself."""
    log.handlers, log.propagate = [_TimedLines()], False
    log.setLevel(logging.INFO)


def format_bytes(count: float) -> str:
    for unit, size in ("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} bytes"


class Progress:
    def __init__(self, what: str, total: int, unit: str = "patches", done: int = 0) -> None:
        self.what, self.total, self.unit, self.done = what, total, unit, done
        self._start, self._began, self._next_line = done, time.monotonic(), time.monotonic() + LINE_SECONDS
        self._bar = None
        if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            from tqdm import tqdm  # slow to load, and a batch job has no use for it

            self._bar = tqdm(desc=what, total=total, initial=done, unit=f" {unit}", leave=False, dynamic_ncols=True)

    def advance(self, count: int = 1, note: str = "") -> None:
        self.done += count
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(count)
        elif count and (now := time.monotonic()) >= self._next_line:
            self._next_line = now + LINE_SECONDS
            rate = (self.done - self._start) / (now - self._began)
            left = timedelta(seconds=round((self.total - self.done) / rate))
            pace = f"{rate:,.0f}" if rate >= 100 else f"{rate:.2f}"
            line = f"{self.what}: {self.done:,} of {self.total:,} {self.unit}, {pace} a second, {left} left"
            log.info(f"{line}, {note}" if note else line)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
