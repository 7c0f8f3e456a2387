"""What a `.tracks` file declares, all the way into a corpus."""

import h5py
import numpy as np
import pytest
from array_files import SAMPLES, SHARED
from corpora import assert_faithful, files_of, run_ingest, views_by_label
from track_files import CLIPS, REFERENCES, ROWS, clip, references, rows_of, save_tracks

from patchmill.ingest import Corpus, PatchmillError, ingest
from patchmill.ingest.build.compare import compare

OLD = {"is_anchor": None, "patch_type": None, "scale": None, "view_angles": None}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tracks"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "corpus"


def test_one_file_by_the_command(path, out):
    done = run_ingest(save_tracks(path, REFERENCES | CLIPS), "--val-boards", "1e5", "--out", out)
    assert done.returncode == 0, done.stderr
    corpus = Corpus(out)
    assert rows_of(corpus) == ROWS
    assert (corpus.log_polar, corpus.radii, corpus.has_references, corpus.has_angles) == (True, (2, 96), True, True)
    assert set(corpus.index["board"].to_pylist()) == {"007", "1e5", "7", None}
    assert_faithful(corpus, path)


@pytest.mark.parametrize("way", ["two sources", "folder", "append", "lz4 in many shards"])
def test_references_and_clips_in_two_files_are_one_identity(tmp_path, out, way):
    sources = [save_tracks(tmp_path / "all/a.tracks", CLIPS), save_tracks(tmp_path / "all/b.tracks", REFERENCES)]
    sources = [tmp_path / "all"] if way == "folder" else sources
    if way == "append":
        ingest(sources[0], out, val_boards="1e5")
        corpus = ingest(sources[1], out, append=True)
    else:
        corpus = ingest(
            sources, out, val_boards=["1e5"], **{"compress": "lz4", "shard_size": 1} if "lz4" in way else {}
        )
    assert rows_of(corpus) == ROWS
    firsts = [corpus[n].pixels[view, 0, 0] for n, view in enumerate(corpus.reference_view) if view >= 0]
    assert sorted(firsts) == [0, 1, 10, 11, 20]
    assert_faithful(corpus, *sources)


@pytest.mark.parametrize(
    "attributes",
    [
        {"patch_type": np.bytes_("logpolar"), "scale": np.float32(96)},  # HDF5.jl writes strings of fixed length
        {"patch_type": ["logpolar"], "scale": [96]},
    ],
)
def test_attributes_in_other_types(tmp_path, path, attributes):
    plain = ingest(save_tracks(path, REFERENCES), tmp_path / "plain")
    other = ingest(save_tracks(path, REFERENCES, is_anchor=True, **attributes), tmp_path / "other")
    assert files_of(other.path) == files_of(plain.path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"is_anchor": "yes"}, "is_anchor is 'yes'"),
        ({"patch_type": "polar"}, "patch_type is 'polar'; save it as one of logpolar"),
        ({"scale": np.nan}, "scale is nan"),
        ({"scale": [4, 8]}, r"scale is \(4, 8\)"),
        ({"scale": 2}, "the inner radius of log-polar patches is above 0 and below the outer one"),
        ({"view_angles": [10.0, 20, 30]}, "holds 10; save angles in radians"),
        ({"view_angles": [0.1, 0.2]}, "an angle for each frame"),
        ({"view_angles": ["a", "b", "c"]}, "should be a vector of numbers"),
        ({"frame_id": [0]}, "a frame for each of 2 patches"),
        ({"homography_frame_ids": [0, 30, 30]}, "lists a frame twice"),
    ],
)
def test_what_makes_no_sense_is_refused(path, out, changes, message):
    with pytest.raises(PatchmillError, match=message):
        ingest(save_tracks(path, {"x_0a": clip([1, 1], 0, [5, 15], **changes)}), out)


@pytest.mark.parametrize(
    ("changes", "tags", "warning"),
    [
        ({"frame_id": [31, 30]}, [None, 15], "name a frame that homography_frame_ids lacks"),
        ({"frame_id": None}, [None, None], "have view_angles but no frame_id"),
        ({"homography_frame_ids": np.int32([]), "view_angles": []}, [None, None], "name a frame"),
        ({"view_angles": [0, np.nan, np.pi / 2]}, [90, None], ""),
    ],
)
def test_angles_that_cannot_be_joined_are_unknown(path, out, logged, changes, tags, warning):
    corpus = ingest(save_tracks(path, {"x_0a": clip([1, 1], 0, [5, 15], **changes)}), out)
    assert [tag for _, _, tag in rows_of(corpus).values()] == tags
    assert warning in logged()


@pytest.mark.parametrize("header_version_2", [False, True])
def test_a_damaged_heap_of_attributes_is_refused_and_does_not_hang(path, out, header_version_2, monkeypatch):
    monkeypatch.setattr(h5py.get_config(), "track_order", header_version_2)
    data = bytearray(save_tracks(path, REFERENCES).read_bytes())
    heap = data.index(b"GCOL")
    data[heap + 16 : heap + 48] = bytes(32)
    path.write_bytes(data)
    done = run_ingest(path, "--out", out, timeout=60)
    assert (done.returncode, "the heap that holds its text is damaged" in done.stderr) == (2, True)


def test_an_id_on_two_boards_is_two_identities(path, out, logged):
    corpus = ingest(save_tracks(path, {"0a": references([1], 0), "0b": references([1], 1)}), out)
    assert views_by_label(corpus) == {("0a", 1): 1, ("0b", 1): 1}
    assert "1 on 0a and 0b" in logged()


def test_a_sequence_that_names_no_board_joins_its_references(path, out):
    corpus = ingest(save_tracks(path, REFERENCES | {"clip": clip([3, 9], 30)}), out, val_boards="1e5")
    assert (rows_of(corpus)[30], rows_of(corpus)[31]) == (("val", ("1e5", 3), None), ("train", 9, None))
    assert_faithful(corpus, path)


def test_an_old_file_gives_bare_ids(path, out):
    corpus = ingest(save_tracks(path, {"a_0a": clip([1, 2], 0, [5, 15]), "b_0a": clip([3], 2)}, **OLD), out)
    assert views_by_label(corpus) == {1: 1, 2: 1, 3: 1}
    assert (corpus.radii, corpus.has_references, corpus.has_angles) == (None, False, False)


def test_a_corpus_of_bare_global_ids_knows_its_source_and_joins_later_ones(tmp_path, path, out):
    """Version 1 read every file as an old one."""
    corpus = ingest(save_tracks(path, REFERENCES, **OLD), out, track_ids="global", radii=(2, 96))
    assert_faithful(corpus, save_tracks(path, REFERENCES))
    with pytest.raises(PatchmillError, match="already holds"):
        ingest(path, out, append=True)
    corpus = ingest(clips := save_tracks(tmp_path / "b.tracks", CLIPS), out, append=True)
    assert views_by_label(corpus) == {1: 3, 2: 2, 3: 2, 4: 3, 5: 1}
    assert_faithful(corpus, path, clips)


def test_ids_that_the_corpus_keeps_apart_are_pointed_out(tmp_path, path, out, logged):
    ingest(save_tracks(path, REFERENCES, **OLD), out, radii=(2, 96))
    ingest(save_tracks(tmp_path / "b.tracks", CLIPS), out, append=True)
    assert "4 track ids recur in the corpus" in logged()


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"view_angles": np.radians([89, 15, 6])}, "row 0: its viewing angle is 6°, but the corpus's is 5°"),
        ({"view_angles": None}, "row 0: its viewing angle is nan"),
        ({"is_anchor": 1}, "row 0: it is a reference in only one"),
        ({"scale": 32}, "its scale is 32, but the corpus's outer radius is 96"),
        ({"patch_type": "cartesian"}, "declared cartesian, unlike the corpus's"),
    ],
)
def test_comparing_finds_what_has_changed(path, out, changes, difference):
    corpus = ingest(save_tracks(path, {"x_0a": clip([1, 1], 0, [5, 15])}), out)
    save_tracks(path, {"x_0a": clip([1, 1], 0, [5, 15], **changes)})
    assert difference in compare(corpus, path).examples[0]


def test_the_references_of_frames(tmp_path, out):
    (tmp_path / "frames/refs").mkdir(parents=True)
    for name, keys in ("refs/07c", {"uid": "07c"}), ("photo", {"board_uids": ["07c"] * 2}):
        with h5py.File(tmp_path / f"frames/{name}.h5", "w") as file:
            file.update(keys, blob_ids=[1, 2], patches=np.full((2, 8, 8), "uid" in keys, np.float32))
    corpus = ingest(tmp_path / "frames", out)
    assert [sample.patches[sample.is_reference].mean((1, 2)).tolist() for sample in corpus] == [[1], [1]]
    assert not ingest(SAMPLES / "frames", tmp_path / "photos").has_references


@pytest.mark.skipif(not SHARED.exists(), reason="the full set of JLD2 samples is not in ../shared/jld2")
def test_the_references_of_frames_as_julia_writes_them(out):
    index = ingest(SHARED / "frames", out).patch_index
    assert index["reference"].fill_null(False).to_pylist() == ["/refs/" in file for file in index["file"].to_pylist()]
