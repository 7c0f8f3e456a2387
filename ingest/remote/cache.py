"""The files of remote corpora on a disk, named by their content, for any number of processes and nodes to share.

Nothing here rests on locks, which many clusters lack or keep within each node. Whoever writes or reads a file does so
under a name of their own, `NAME.CLAIM.held`, and `NAME` is one more hard link to it. So a file outlives its eviction
for as long as anyone holds it, even on NFS, where a mapped file that loses its last name ends its reader with SIGBUS.
A third link, `NAME.partial`, tells the others to wait for a download.

No library does this job: fsspec's caches have no cap on their size and no checksums, and filelock needs locks.
"""

import errno
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from patchmill.ingest.base.checksums import FileEntry
from patchmill.ingest.base.durable import claim, remove_abandoned
from patchmill.ingest.base.environment import cache_folder, cache_size, stall_seconds
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import format_bytes, log

NAME = re.compile(r"(?P<content>[0-9a-f]{16}-(?P<size>\d+))(\.partial|(?P<held>\..+\.held))?")
"""The checksum and the size. By its name, a download takes up its full room from the start."""

NO_LINK = (errno.EPERM, errno.EACCES, errno.EOPNOTSUPP, errno.ENOSYS)
"""What `link` answers on a file system that has none, and for a file or folder that we may only read."""

SHORTEST_POLL_SECONDS, LONGEST_POLL_SECONDS = 0.02, 1.0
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
        return {name["content"]: int(name["size"]) for name in self._names()}

    @contextmanager
    def open(self, entry: FileEntry, fetch: Callable[[BinaryIO], None]) -> Iterator[BinaryIO]:
        """The file, known to be right, and safe from eviction meanwhile.

        If nobody has it or is fetching it, `fetch` is to write it, and to raise unless it is right.
        """
        if entry.size > self.cap:
            raise PatchmillError(
                f"the corpus has a file of {format_bytes(entry.size)}, but the cache may hold only "
                f"{format_bytes(self.cap)}; raise PATCHMILL_CACHE_SIZE"
            )
        path, holder = self.path(entry), os.getpid()
        own = path.with_suffix(f".{claim()}.held")
        try:
            while (file := _stored(path, own, entry) or self._fetched(path, own, fetch)) is None:
                own.unlink(missing_ok=True)
                self._await(path.with_suffix(".partial"))
            with file:
                if self.folder in _overfull:
                    self._make_room()
                with suppress(PermissionError):  # another user's file
                    os.utime(file.fileno(), ns=(time.time_ns(), os.fstat(file.fileno()).st_mtime_ns))
                file.seek(0)
                yield file
        finally:
            if os.getpid() == holder:  # and not a forked child
                own.unlink(missing_ok=True)

    def _fetched(self, path: Path, own: Path, fetch: Callable[[BinaryIO], None]) -> BinaryIO | None:
        """None if another process is fetching it, or has just done so."""
        self.folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        try:
            with own.open("x+b") as into:  # closed before it is shown, which is when NFS sends it off
                _link(own, partial)
                if path.exists():
                    return None
                self._make_room()
                fetch(into)  # no sync: each process checksums what it finds here
            file = own.open("rb")
            with suppress(FileExistsError):  # this download was taken over
                if not _link(own, path):
                    own.replace(path)
                _found_right[path] = _state(os.fstat(file.fileno()))
            return file
        except FileExistsError:
            return None
        finally:
            with suppress(FileNotFoundError):
                if partial.samefile(own):
                    partial.unlink()

    def _await(self, partial: Path) -> None:
        """Until a download has ended, or its process has, or it has stood still, as in a suspended job."""
        seen, began, moved = None, time.monotonic(), time.monotonic()
        with suppress(FileNotFoundError):
            while (status := partial.stat()).st_nlink > 1:
                if _state(status) != seen:
                    seen, moved = _state(status), time.monotonic()
                elif time.monotonic() - moved > STALLS_BEFORE_TAKING_OVER * stall_seconds():
                    log.warning(f"another download of {partial.with_suffix('')} is not moving; taking it over")
                    break
                time.sleep(min(SHORTEST_POLL_SECONDS + (time.monotonic() - began) / 20, LONGEST_POLL_SECONDS))
                remove_abandoned(self.folder)
            partial.unlink()

    def _make_room(self) -> None:
        """Files in use stay, even over the cap: to wait for their readers could be to wait for ourselves."""
        _overfull.discard(self.folder)  # before looking: afterwards, it could undo what another thread has found since
        remove_abandoned(self.folder)
        for partial in self.folder.glob("*.partial"):
            with suppress(FileNotFoundError, PermissionError):
                if partial.stat().st_nlink == 1:  # its process was killed
                    partial.unlink()
        sizes = self.sizes()
        if (excess := sum(sizes.values()) - self.cap) > 0:
            held = {name["content"] for name in self._names() if name["held"]}
            for name in sorted(sizes.keys() - held, key=self._last_use):
                if excess > 0:
                    with suppress(PermissionError):
                        (self.folder / name).unlink(missing_ok=True)
                        excess -= sizes[name]
        if excess > 0:
            _overfull.add(self.folder)

    def _names(self) -> list[re.Match[str]]:
        names = os.listdir(self.folder) if self.folder.is_dir() else []  # noqa: PTH208
        return list(filter(None, map(NAME.fullmatch, names)))

    def _last_use(self, name: str) -> int:
        try:
            return (self.folder / name).stat().st_atime_ns
        except FileNotFoundError:
            return 0


def _stored(path: Path, own: Path, entry: FileEntry) -> BinaryIO | None:
    try:
        file = os.fdopen(os.open(own if _link(path, own) else path, os.O_RDONLY | os.O_NOFOLLOW), "rb")
    except FileNotFoundError:
        return None
    state = _state(os.fstat(file.fileno()))
    if _found_right.get(path) == state or entry.matches(file):
        _found_right[path] = state
        return file
    file.close()
    log.warning(f"the cached {path} is damaged; fetching it again")
    path.unlink(missing_ok=True)
    own.unlink(missing_ok=True)
    return None


def _state(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _link(file: Path, name: Path) -> bool:
    """Whether the file can have another name. One that is taken is never replaced, but a FileExistsError."""
    try:
        name.hardlink_to(file)
    except OSError as error:
        if error.errno not in NO_LINK:
            raise
        return False
    return True
