import os
from pathlib import Path

import pytest

from patchmill.ingest import PatchmillError
from patchmill.ingest.base.outputs import Output, unless_signed

OURS = unless_signed(b"^ours")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("before", [None, b"", b"ours, earlier"])
def test_a_free_name_an_empty_file_and_an_own_one_are_written(tmp_path, before):
    if before is not None:
        (tmp_path / "out").write_bytes(before)
    Output(tmp_path / "out", OURS).write_bytes(b"ours")
    assert (tmp_path / "out").read_bytes() == b"ours"
    assert names(tmp_path) == ["out"]


def test_another_programs_file_is_replaced_only_when_asked(tmp_path):
    (path := tmp_path / "out").write_bytes(b"theirs")
    with pytest.raises(PatchmillError, match=r"out was not written by this command.*--overwrite"):
        Output(path, OURS)
    Output(path, OURS, overwrite=True).write_bytes(b"ours")
    assert path.read_bytes() == b"ours"


def test_a_file_that_breaks_the_reader_is_another_programs(tmp_path):
    (path := tmp_path / "out").write_bytes(b"\xff")
    with pytest.raises(PatchmillError, match="not written by"):
        Output(path, Path.read_text)


@pytest.mark.parametrize("has_links", [True, False])
def test_a_file_that_appears_meanwhile_is_kept(tmp_path, monkeypatch, has_links):
    def no_links(*_):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", no_links)
    output = Output(path := tmp_path / "out", OURS)
    with pytest.raises(PatchmillError, match="--overwrite"), output.partial() as partial:
        partial.write_bytes(b"ours")
        path.write_bytes(b"theirs")
    assert path.read_bytes() == b"theirs"
    assert names(tmp_path) == ["out"]


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_never_replaced_under_any_name(tmp_path, link):
    (source := tmp_path / "source").write_bytes(b"ours")
    link(source, tmp_path / "out")
    with pytest.raises(PatchmillError, match="given twice"):
        Output(tmp_path / "out", OURS, overwrite=True, others=[source])


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_what_is_no_file_is_never_replaced(tmp_path, make):
    make(tmp_path / "out")
    with pytest.raises(PatchmillError, match="folder or a device"):
        Output(tmp_path / "out", OURS, overwrite=True)


def test_a_link_leads_to_the_new_file(tmp_path):
    (tmp_path / "out").symlink_to("scratch/out")
    Output(tmp_path / "out", OURS).write_bytes(b"ours")
    assert (tmp_path / "out").is_symlink()
    assert (tmp_path / "scratch/out").read_bytes() == b"ours"
