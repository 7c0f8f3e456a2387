import errno
import fcntl

import pytest

from patchmill.ingest import PatchmillError
from patchmill.ingest.base.durable import NO_LOCKS, sole_writer


def test_a_folder_has_one_writer_and_keeps_no_lock_file(tmp_path):
    for _ in range(2):
        with sole_writer(tmp_path, "ingest"):
            with pytest.raises(PatchmillError, match="another ingest is writing"), sole_writer(tmp_path, "ingest"):
                pass
            assert (tmp_path / ".lock").exists()
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("code", NO_LOCKS, ids=errno.errorcode.get)
def test_a_file_system_without_locks_gets_a_notice(tmp_path, monkeypatch, notices, code):
    def flock(*_):
        raise OSError(code, "no locks")

    monkeypatch.setattr(fcntl, "flock", flock)
    with sole_writer(tmp_path, "ingest"):
        assert "has no locks" in notices()
    assert not list(tmp_path.iterdir())
