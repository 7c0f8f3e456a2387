"""Files that belong to one process by their names, since locks do not reach from node to node on every file system."""

import os
import re
import secrets
import socket
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import xxhash

CLAIM = re.compile(r".*\.(?P<node>[0-9a-f]{8})-(?P<pid>\d{1,7})-[0-9a-f]{8}\.(?:partial|held)", re.DOTALL)

ABANDONED_SECONDS = 24 * 3600
"""Another node's process cannot be asked, so its file must lie untouched for longer than a job is suspended."""


def claim() -> str:
    """A part for a file's name, before `.partial` or `.held`, that no other process or thread will choose."""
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
    try:
        os.kill(pid, 0)  # /proc may hide another user's
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    except (ProcessLookupError, psutil.NoSuchProcess):
        return True
    except (PermissionError, psutil.AccessDenied):
        return False
