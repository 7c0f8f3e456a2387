import errno
import fcntl
import subprocess
import sys
from contextlib import contextmanager

import pytest

from patchmill.ingest import PatchmillError
from patchmill.ingest.base import durable
from patchmill.ingest.base.durable import sole_writer, write_atomically

WRITER = """
import pathlib, socket, sys
from patchmill.ingest.base.durable import atomic_write
if sys.argv[2]:
    socket.gethostname = lambda: sys.argv[2]
with atomic_write(pathlib.Path(sys.argv[1])) as file:
    file.write(b"theirs, ")
    file.flush()
    print(flush=True)
    file.write(sys.stdin.buffer.read())
"""


@contextmanager
def halfway_through(path, node=""):
    """Another process, which finishes the file with what it is sent."""
    command = [sys.executable, "-c", WRITER, path, node]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process


@pytest.mark.parametrize("node", ["", "another"])
def test_each_of_two_writers_leaves_its_own_whole_file(tmp_path, node):
    with halfway_through(path := tmp_path / "out", node) as other:
        write_atomically(path, b"ours, which is the longer")
        assert path.read_bytes() == b"ours, which is the longer"
        other.communicate(b"whole")
    assert (other.returncode, path.read_bytes(), list(tmp_path.iterdir())) == (0, b"theirs, whole", [path])


@pytest.mark.parametrize(("node", "seconds", "files"), [("", 3600, 2), ("another", 3600, 3), ("another", -1, 2)])
def test_what_a_killed_writer_left_is_cleared_once_that_is_sure(tmp_path, monkeypatch, node, seconds, files):
    monkeypatch.setattr(durable, "ABANDONED_SECONDS", seconds)
    (tmp_path / ".the.users-own-file.partial").touch()
    with halfway_through(tmp_path / "out", node) as other:
        other.kill()
    write_atomically(tmp_path / "out", b"ours")
    assert len(list(tmp_path.iterdir())) == files


def test_a_file_may_have_the_longest_name(tmp_path):
    write_atomically(path := tmp_path / ("\N{GRINNING FACE}" * 63), b"ours")
    assert path.read_bytes() == b"ours"


def test_a_folder_has_one_writer_and_keeps_no_lock_file(tmp_path):
    for _ in range(2):
        with sole_writer(tmp_path, "ingest"):
            with pytest.raises(PatchmillError, match="another ingest is writing"), sole_writer(tmp_path, "ingest"):
                pass
            assert (tmp_path / ".lock").exists()
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524])
def test_a_file_system_without_locks_still_has_one_writer(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, "no locks")

    monkeypatch.setattr(fcntl, "flock", flock)
    with sole_writer(tmp_path, "ingest"):
        with pytest.raises(PatchmillError, match=r"another ingest.*delete .*held"), sole_writer(tmp_path, "ingest"):
            pass
        assert len(list(tmp_path.glob("*.held"))) == 1
    assert not list(tmp_path.iterdir())
