"""One corpus has one geometry and one scale."""

import h5py
import numpy as np
import pytest
from corpora import files_of, floats, save_npz
from looking import log_polar, patchmill
from track_files import CLIPS, REFERENCES, references, save_tracks

from patchmill.ingest import Corpus, PatchmillError, ingest


@pytest.fixture
def plain(tmp_path):
    return save_npz(tmp_path / "a.npz", floats(4, 8, 6))


@pytest.mark.parametrize("patch_type", ["cartesian", "original"])
def test_square_patches_begin_at_the_centre(tmp_path, patch_type):
    corpus = ingest(save_tracks(tmp_path / "a.tracks", REFERENCES, patch_type=patch_type, scale=1.5), tmp_path / "c")
    assert (corpus.log_polar, corpus.radii) == (False, (0, 1.5))


@pytest.mark.parametrize("way", ["one file", "two files", "folder", "append"])
@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"scale": 32}, "has radii of 2 to 96 sigmas, but .*0b/tracks/patches has radii of 2 to 32"),
        ({}, {"patch_type": "cartesian"}, "(log-polar|cartesian) patches, but .* has (cartesian|log-polar) patches"),
        ({"patch_type": "cartesian"}, {"patch_type": "original"}, "original patches"),
    ],
)
def test_differing_sources_are_refused(tmp_path, way, first, second, message):
    a, b, out = {"0a": references([1], 0) | first}, {"0b": references([2], 1) | second}, tmp_path / "corpus"
    sources = [
        save_tracks(tmp_path / f"all/{n}.tracks", s) for n, s in enumerate([a | b] if way == "one file" else [a, b])
    ]
    if way == "append":
        ingest(sources.pop(0), out)
    before = files_of(out)
    with pytest.raises(PatchmillError, match=message):
        ingest(tmp_path / "all" if way == "folder" else sources, out, append=way == "append")
    assert files_of(out) == before


@pytest.mark.parametrize("flags", [{"radii": (2, 64)}, {"radii": (1, 96)}, {"geometry": "cartesian"}])
def test_a_flag_cannot_contradict_a_file(tmp_path, flags):
    with pytest.raises(PatchmillError, match=f"--{next(iter(flags))}"):
        ingest(save_tracks(tmp_path / "a.tracks", CLIPS), tmp_path / "corpus", **flags)


def test_the_flag_serves_where_a_source_does_not_say(tmp_path, plain):
    assert (
        patchmill("ingest", plain, "--out", tmp_path / "a", "--geometry", "log-polar", "--radii", "0.5,16").status == 0
    )
    told, untold = Corpus(tmp_path / "a"), ingest(plain, tmp_path / "b", geometry="log-polar")
    assert (told.radii, untold.radii) == ((0.5, 16), None)
    assert told.fingerprint != untold.fingerprint


@pytest.mark.parametrize("radii", ["8,2", "-1,2", "2,inf", "nan,2", "2,16"])
def test_radii_that_fit_no_cartesian_patch_are_refused(tmp_path, plain, radii):
    outcome = patchmill("ingest", plain, "--out", tmp_path / "a", "--geometry", "cartesian", f"--radii={radii}")
    assert (outcome.status, "--radii" in outcome.err) == (2, True)


@pytest.mark.parametrize("order", ["together", "known first", "unknown first"])
def test_unknown_radii_join_known_ones_only_when_confirmed(tmp_path, plain, order):
    sources, out = [plain, save_tracks(tmp_path / "a.tracks", CLIPS)], tmp_path / "corpus"
    append = order != "together"
    if append:
        ingest(sources.pop(order == "known first"), out, geometry="log-polar")
    with pytest.raises(PatchmillError, match=r"are unknown.*--radii 2,96"):
        ingest(sources, out, append=append)
    assert ingest(sources, out, append=append, radii=(2, 96)).radii == (2, 96)


def test_a_layout_that_its_patches_bear_out_counts_as_declared(tmp_path):
    with h5py.File(blobs := tmp_path / "b.h5", "w") as file:
        file.update(patches=log_polar(32).transpose(0, 2, 1), board_uid=["a"] * 32, blob_id=np.arange(32) // 2)
    ingest(save_npz(tmp_path / "a.npz", floats(4, 16, 16)), out := tmp_path / "corpus", geometry="cartesian")
    with pytest.raises(PatchmillError, match=r"has cartesian patches, but .* the layout of log-polar"):
        ingest(blobs, out, append=True)
    assert not ingest(blobs, out, append=True, geometry="cartesian").log_polar
