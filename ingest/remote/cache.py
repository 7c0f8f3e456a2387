"""The files of remote corpora on a local disk, named by their content, for any number of processes to share.

All agreement is by `flock` on the files themselves, so a killed process leaves nothing locked. A downloader holds
`NAME.partial` exclusively, readers share `NAME`, and eviction takes only what it can hold exclusively.

No library does this job: fsspec's caches have no cap on their size and no checksums, and filelock can neither share
the lock of a data file among its readers nor turn a writer's lock into a reader's.
"""

import fcntl
import os
import re
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from patchmill.ingest.base.durable import NO_LOCKS
from patchmill.ingest.base.environment import cache_folder, cache_size, stall_seconds
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import format_bytes, log
from patchmill.ingest.corpus.manifest import FileEntry

NAME = re.compile(r"[0-9a-f]{16}-(\d+)(\.partial)?")
"""The checksum and the size. By its name, a download takes up its full room from the start."""

POLL_SECONDS = 0.05
STALLS_BEFORE_TAKING_OVER = 4

_found_right: dict[Path, tuple[int, int, int]] = {}
"""The files that this process has checksummed, as they were then."""
_overfull: set[Path] = set()
"""The caches that this process has had to leave over their cap, and goes on trying to trim."""


class Cache:
    def __init__(self) -> None:
        self.folder, self.cap = cache_folder() / "shards", cache_size()

    def path(self, entry: FileEntry) -> Path:
        return self.folder / f"{entry.xxh3}-{entry.size}"

    def sizes(self) -> dict[str, int]:
        """By name, downloads under way included."""
        names = os.listdir(self.folder) if self.folder.is_dir() else []  # noqa: PTH208
        return {name: int(match[1]) for name in names if (match := NAME.fullmatch(name))}

    def open(self, entry: FileEntry, fetch: Callable[[BinaryIO], None]) -> BinaryIO:
        """The file, known to be right, and safe from eviction while it is open or mapped.

        If nobody has it or is fetching it, `fetch` is to write it, and to raise unless it is right.
        """
        if entry.size > self.cap:
            raise PatchmillError(
                f"the corpus has a file of {format_bytes(entry.size)}, but the cache may hold only "
                f"{format_bytes(self.cap)}; raise PATCHMILL_CACHE_SIZE"
            )
        path = self.path(entry)
        partial, seen, since = path.with_suffix(".partial"), None, time.monotonic()
        while (file := self._stored(path, entry) or self._fetched(path, partial, fetch)) is None:
            time.sleep(POLL_SECONDS)
            with suppress(FileNotFoundError):
                if (state := _state(partial.stat())) != seen:
                    seen, since = state, time.monotonic()
                elif time.monotonic() - since > STALLS_BEFORE_TAKING_OVER * stall_seconds():  # as in a suspended job
                    log.warning(f"another download of {path} is not moving; taking it over")
                    partial.unlink()
        if self.folder in _overfull:
            self._make_room()
        with suppress(PermissionError):  # another user's file
            os.utime(file.fileno(), ns=(time.time_ns(), os.fstat(file.fileno()).st_mtime_ns))
        file.seek(0)
        return file

    def _stored(self, path: Path, entry: FileEntry) -> BinaryIO | None:
        if (file := _locked(path, os.O_RDONLY, fcntl.LOCK_SH)) is None:
            return None
        state = _state(os.fstat(file.fileno()))
        if _found_right.get(path) == state or FileEntry.of_file(file) == entry:
            _found_right[path] = state
            return file
        with file:
            log.warning(f"the cached {path} is damaged; fetching it again")
            _remove(path, file)
        return None

    def _fetched(self, path: Path, partial: Path, fetch: Callable[[BinaryIO], None]) -> BinaryIO | None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if (file := _locked(partial, os.O_RDWR | os.O_CREAT, fcntl.LOCK_EX)) is None:
            return None
        with ExitStack() as undo:
            undo.enter_context(file)
            undo.callback(_remove, partial, file)
            if path.exists():  # another process has just finished it
                return None
            self._make_room()
            fetch(file)
            file.flush()  # no sync: each process checksums what it finds here
            if _is_at(partial, file):
                partial.replace(path)
                _found_right[path] = _state(os.fstat(file.fileno()))
            fcntl.flock(file, fcntl.LOCK_SH)
            undo.pop_all()
        return file

    def _make_room(self) -> None:
        """Files in use stay, even over the cap: to wait for their readers could be to wait for ourselves."""
        sizes = self.sizes()
        for name in [name for name in sizes if name.endswith(".partial")]:
            if _evict(self.folder / name):  # its process was killed
                del sizes[name]
        if (excess := sum(sizes.values()) - self.cap) > 0:
            for name in sorted(sizes, key=self._last_use):
                if excess > 0 and _evict(self.folder / name):
                    excess -= sizes[name]
        if excess > 0:
            _overfull.add(self.folder)
        else:
            _overfull.discard(self.folder)

    def _last_use(self, name: str) -> int:
        try:
            return (self.folder / name).stat().st_atime_ns
        except FileNotFoundError:
            return 0


def _state(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _locked(path: Path, flags: int, lock: int) -> BinaryIO | None:
    """The file that is now at `path`, unless there is none or another's lock is in the way."""
    try:
        descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o666)
    except FileNotFoundError:
        return None
    file = os.fdopen(descriptor, "r+b") if flags & os.O_RDWR else os.fdopen(descriptor, "rb")
    try:
        fcntl.flock(file, lock | fcntl.LOCK_NB)
        if _is_at(path, file):
            return file
    except BlockingIOError:
        pass
    except OSError as error:
        file.close()
        if error.errno in NO_LOCKS:
            raise OSError(error.errno, "its file system has no locks") from error
        raise
    file.close()
    return None


def _is_at(path: Path, file: BinaryIO) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _remove(path: Path, file: BinaryIO) -> None:
    if _is_at(path, file):
        path.unlink(missing_ok=True)


def _evict(path: Path) -> bool:
    """Whether the file is gone."""
    with suppress(PermissionError):
        if (file := _locked(path, os.O_RDWR, fcntl.LOCK_EX)) is not None:  # NFS locks only for writers
            with file:
                path.unlink(missing_ok=True)
    return not path.exists()
