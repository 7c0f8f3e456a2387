"""Files that survive a kill or a power cut whole or not at all, and folders with one writer."""

import errno
import os
import re
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import BinaryIO

import filelock
import xxhash

from patchmill.ingest.base.errors import PatchmillError

NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)
"""What `flock` answers on a file system that has none. The last is the kernel's own ENOTSUPP, from Cray's DVS."""

CLAIM = re.compile(r".*\.(?P<node>[0-9a-f]{8})-(?P<pid>\d{1,7})-[0-9a-f]{8}\.(?:partial|held)(?:-\w+)?", re.DOTALL)
"""SQLite names its journals after their database, with an ending such as `-wal`."""

ABANDONED_SECONDS = 24 * 3600
"""Another node's process cannot be asked, so its file must lie untouched for longer than a job is suspended."""


def claim() -> str:
    """A part for a file's name, before `.partial` or `.held`, that no other process or thread will choose.

    Files belong to a process by their names, since locks do not reach from node to node on every file system.
    """
    return f"{_node()}-{os.getpid()}-{secrets.token_hex(4)}"


def remove_abandoned(folder: Path) -> None:
    """Clear away what killed processes have left, as far as we are allowed to."""
    for path in folder.glob("*.*-*-*.*"):
        if match := CLAIM.fullmatch(path.name):
            with suppress(OSError):
                has_ended = match["node"] == _node() and _has_ended(int(match["pid"]))
                if has_ended or time.time() - path.stat().st_ctime > ABANDONED_SECONDS:
                    path.unlink()


@cache
def _node() -> str:
    """What a process's number is good within. Containers may share a host's name, and so may nodes."""
    facts = [socket.gethostname()]
    with suppress(OSError):
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), str(Path("/proc/self/ns/pid").readlink())]
    return xxhash.xxh32_hexdigest(repr(facts).encode())


def _has_ended(pid: int) -> bool:
    import psutil  # slow to load, and needed only where a partial file is found

    try:
        os.kill(pid, 0)  # /proc may hide another user's
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    except (ProcessLookupError, psutil.NoSuchProcess):
        return True
    except (PermissionError, psutil.AccessDenied):
        return False


_tidy_once = lru_cache(remove_abandoned)


@contextmanager
def atomic_write(path: Path, *, keep_old_as: Path | None = None) -> Iterator[BinaryIO]:
    def rename(partial: Path, path: Path) -> None:
        if keep_old_as is not None and path.exists():
            path.replace(keep_old_as)
        partial.replace(path)

    with atomic_path(path, rename=rename) as partial, partial.open("xb") as file:
        yield file


@contextmanager
def atomic_path(path: Path, *, rename: Callable[[Path, Path], object] = Path.replace) -> Iterator[Path]:
    """Write beside `path`, sync, and only then take its name. Of several writers, the last to finish stays, whole."""
    _tidy_once(path.parent)
    partial = path.with_name(f".{path.name[:50]}.{claim()}.partial")  # a name has at most 255 bytes
    try:
        yield partial
        _sync(partial)
        rename(partial, path)
    except OSError as error:
        if error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)
    _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, data: bytes) -> None:
    with atomic_write(path) as file:
        file.write(data)


@contextmanager
def sole_writer(folder: Path, rival: str, has_fallback: bool = False) -> Iterator[None]:
    """Make `folder` and hold it. The kernel drops the lock with the process, so a killed job leaves none behind."""
    if folder.exists() and not folder.is_dir():
        raise PatchmillError(f"{folder} is a file; give a folder to write into")
    folder.mkdir(parents=True, exist_ok=True)
    # A soft lock, which is a mere file, would outlive a job that was killed on another node.
    lock = filelock.FileLock(path := folder / ".lock", blocking=False, fallback_to_soft=False)
    busy = f"another {rival} is writing to {folder}; wait for it, or choose another folder"
    try:
        lock.acquire()
    except filelock.Timeout:
        raise PatchmillError(busy) from None
    except OSError as error:
        if error.errno not in NO_LOCKS:
            raise
    mark = folder / f".writer.{claim()}.held"
    try:
        if not (lock.is_locked or has_fallback):
            # Each writer leaves its mark before it looks, so of two, at least one sees the other.
            remove_abandoned(folder)
            mark.touch()
            for other in set(folder.glob(".writer.*.held")) - {mark}:
                raise PatchmillError(f"{busy}. If it was killed on another node, delete {other}")
        yield
    finally:
        mark.unlink(missing_ok=True)
        path.unlink(missing_ok=True)  # while it is held, so that a rival who has opened it sees that it is gone
        lock.release()
