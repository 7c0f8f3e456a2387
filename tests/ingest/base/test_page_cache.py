import errno
import fcntl
import os
import resource

import numpy as np
import pytest

from patchmill.ingest.base.page_cache import RUN_BYTES, write_directly


def write(path, sizes):
    """Returns what the file should hold."""
    pieces = [np.random.default_rng(size).bytes(size) for size in sizes]
    with path.open("xb") as file:
        write_directly(file, pieces)
    return b"".join(pieces)


@pytest.mark.parametrize("sizes", [[], [1], [RUN_BYTES], [RUN_BYTES - 1, 0, 2], [100, 2 * RUN_BYTES + 512, 7]])
def test_pieces_of_any_size_are_written_whole(tmp_path, sizes):
    assert write(tmp_path / "file", sizes) == (tmp_path / "file").read_bytes()


def test_a_file_system_without_direct_writes(tmp_path, monkeypatch):
    def refusing(descriptor, command, flags=0, real=fcntl.fcntl):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "no direct writes")
        return real(descriptor, command, flags)

    monkeypatch.setattr(fcntl, "fcntl", refusing)
    assert write(tmp_path / "file", [RUN_BYTES, 5]) == (tmp_path / "file").read_bytes()


@pytest.mark.parametrize("room", [RUN_BYTES + 4096, RUN_BYTES + 100])
def test_running_out_of_room_within_a_run_is_reported_as_that(tmp_path, room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            write(tmp_path / "file", [3 * RUN_BYTES])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
