"""Each kind of source, all the way into a corpus and back."""

import io
import os
import shutil
import tarfile
import unicodedata

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from array_files import write_hdf5
from corpora import assert_faithful, files_of, floats, views_by_label
from image_sources import encoded, noise, npy, save

from patchmill.ingest import Corpus, PatchmillError, ingest, pairs_of
from patchmill.ingest.build.request import Request
from patchmill.ingest.sources import open_source
from patchmill.ingest.sources.survey import survey

PIXELS = noise(9, 12, 10)
LABELS = [4, 7, 4, -1, 7, 9, 4, -1, 9]


def as_hdf5(folder, pixels=PIXELS):
    return write_hdf5(folder / "a.h5", patches=pixels, labels=LABELS)


def as_npz(folder):
    np.savez_compressed(folder / "a.npz", patches=PIXELS, labels=LABELS)
    return folder / "a.npz"


def as_npy(folder):
    labels = np.array(LABELS)
    for name, array in {
        "a": PIXELS[labels > 0],
        "a_labels": labels[labels > 0],
        "a_confusers": PIXELS[labels < 0],
    }.items():
        np.save(folder / name, array)
    return folder / "a.npy"


def as_folder_of_npy(folder):
    return as_npy(folder).parent


def as_parquet(folder):
    pq.write_table(pa.table({"image": [encoded(patch) for patch in PIXELS], "label": LABELS}), folder / "a.parquet")
    return folder / "a.parquet"


def as_arrow(folder):
    table = pa.table({"patch": pa.FixedShapeTensorArray.from_numpy_ndarray(PIXELS), "label": LABELS})
    with pa.ipc.new_file(folder / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    return folder / "a.arrow"


def as_tar(folder, prefix=""):
    with tarfile.open(folder / "a.tar", "w") as tar:
        for row, (patch, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
            for suffix, data in ("npy", npy(patch)), ("cls", str(label).encode()):
                member = tarfile.TarInfo(f"{prefix}{row}.{suffix}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    return folder / "a.tar"


def as_images(folder):
    for row, (patch, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        save(folder / f"crops/{label}/{row}.png", patch)
    return folder / "crops"


def as_list(folder, root="crops/"):
    as_images(folder)
    lines = [f"{root}{label}/{row}.png,{label}" for row, label in enumerate(LABELS)]
    (folder / "a.csv").write_text("\n".join(["path,label", *lines]))
    return folder / "a.csv"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.mark.parametrize(
    "write", [as_hdf5, as_npz, as_npy, as_folder_of_npy, as_parquet, as_arrow, as_tar, as_images, as_list]
)
def test_every_kind_gives_the_same_samples(tmp_path, folder, write):
    source = write(folder)
    before = files_of(folder)
    corpus = ingest(source, tmp_path / "corpus")
    assert {str(sample.label or -1): sample.pixels.tolist() for sample in corpus} == {
        str(label): PIXELS[np.equal(LABELS, label)].tolist() for label in LABELS
    }
    assert_faithful(corpus, source)
    assert files_of(folder) == before
    assert not any(os.fsencode(tmp_path) in data for data in files_of(corpus.path).values())


@pytest.mark.parametrize(
    ("write", "origin"),
    [
        (as_hdf5, ("a.h5", "patches", [3, 7])),
        (as_npy, ("a.npy", "a_confusers.npy", [0, 1])),
        (as_folder_of_npy, ("in/a.npy", "a_confusers.npy", [0, 1])),
        (as_tar, ("a.tar", "3.npy", [3])),
        (as_images, ("crops/-1/3.png", "", [7])),
        (as_list, ("a.csv", "crops/-1/3.png", [3])),
        (lambda folder: as_list(folder, f"{folder}/crops/"), ("a.csv", "crops/-1/3.png", [3])),
    ],
)
def test_origins(tmp_path, folder, write, origin):
    corpus = ingest(write(folder), tmp_path / "corpus")
    assert corpus[corpus.confuser_blocks()[0]].origins[0] == (0, *origin)


def test_companions_follow_their_own_files_split(tmp_path, folder):
    for name, array in {"val": PIXELS, "labels": np.abs(LABELS), "confusers": PIXELS[:2]}.items():
        np.save(folder / name, array)
    assert ingest(folder, tmp_path / "corpus").splits == {"val": {"patches": 9, "identities": 4, "confusers": 2}}


@pytest.mark.parametrize(
    ("write", "file"),
    [
        (as_list, "crops/9/8.png"),
        (lambda folder: as_list(folder, "C:\\scans\\CROPS\\"), "crops/9/8.png"),
        (as_images, "crops/9/8.png"),
        (as_npy, "a_confusers.npy"),
    ],
)
def test_a_job_notices_any_changed_file(folder, write, file):
    surveys = [survey(open_source(write(folder)))]
    before = Request().job(surveys)
    assert Request().job(surveys) == before
    os.utime(folder / file, (0, 0))
    assert Request().job(surveys) != before


@pytest.mark.parametrize("write", [lambda folder: as_tar(folder, "val/"), lambda folder: as_list(folder, "val/")])
def test_entries_under_a_held_back_folder_need_a_split(tmp_path, folder, write):
    (folder / "val").symlink_to("crops")
    with pytest.raises(PatchmillError, match=r"'val' suggests.*--split"):
        ingest(write(folder), tmp_path / "corpus")


def test_a_messy_list_gives_the_clean_ones_corpus(tmp_path, folder):
    clean = ingest(as_list(folder), tmp_path / "clean")
    lines = [f"C:\\Users\\Zoë\\crops\\{label}\\{row}.png; {label} " for row, label in enumerate(LABELS)]
    (folder / "a.csv").write_text("\r\n".join(["My patches;", "", "Path;Label", *lines, ""]), "utf-8-sig")
    assert files_of(ingest(folder / "a.csv", tmp_path / "messy").path) == files_of(clean.path)


def test_a_messy_folder_gives_the_clean_ones_samples(tmp_path):
    for row, patch in enumerate(PIXELS):
        name = f"café {row % 3}"
        save(tmp_path / f"clean/{name}/{row}.png", patch)
        save(tmp_path / f"messy/{unicodedata.normalize('NFD', name)}/{row}.PNG", np.dstack([patch] * 3))
    for litter in ".DS_Store", "__MACOSX/x/._0.PNG", "Thumbs.db":
        save(tmp_path / "messy" / litter, PIXELS[0])
    clean, messy = (ingest(tmp_path / name, tmp_path / f"{name}-corpus") for name in ("clean", "messy"))
    assert [(s.label, s.patches.tolist()) for s in messy] == [(s.label, s.patches.tolist()) for s in clean]


def test_tracks_of_old_files_are_never_merged(tmp_path):
    with h5py.File(tmp_path / "a.tracks", "w") as file:
        for seed, name in enumerate("ab"):
            for kind, rows in ("tracks", 3), ("untracked", 1):
                for key in "patches", "masks":
                    file[f"sequences/{name}/{kind}/{key}"] = floats(rows, 8, 8, seed=seed)
            file[f"sequences/{name}/tracks/track_id"] = [1, 1, 2]
    corpus = ingest(tmp_path / "a.tracks", tmp_path / "corpus")
    assert views_by_label(corpus) == {("a", 1): 2, ("a", 2): 1, ("b", 1): 2, ("b", 2): 1}
    assert (corpus.channels, corpus.splits["train"]["confusers"]) == (2, 2)
    assert_faithful(corpus, tmp_path / "a.tracks")


def test_hpatches_resized(tmp_path):
    for seed, strip in enumerate(["ref", "e1", "h1"]):
        save(tmp_path / f"v_wall/{strip}.png", noise(2 * 65, 65, seed=seed))
    corpus = ingest(tmp_path / "v_wall", tmp_path / "corpus", size=32)
    assert (corpus.shape, corpus.log_polar) == ((32, 32), False)
    assert views_by_label(corpus) == {("v_wall", 0): 3, ("v_wall", 1): 3}
    assert_faithful(corpus, tmp_path / "v_wall")


def write_scene(folder, patches):
    tiles = np.zeros((-(-len(patches) // 256) * 256, 64, 64), np.uint8)
    tiles[: len(patches)] = patches
    for number, sheet in enumerate(tiles.reshape(-1, 16, 16, 64, 64)):
        save(folder / f"patches{number:04}.bmp", sheet.swapaxes(1, 2).reshape(1024, 1024), "BMP")
    (folder / "info.txt").write_text("".join(f"{row // 3} 0\n" for row in range(len(patches))))
    (folder / "m50_2_2_0.txt").write_text("0 0 0 2 0 0 0\n4 1 0 257 85 0 0\n")
    return folder


def test_phototour_keeps_its_pairs_and_its_scenes_apart(tmp_path):
    scenes = {name: noise(258, 64, 64, seed=seed) for seed, name in enumerate(["liberty", "yosemite"])}
    sources = [write_scene(tmp_path / name, patches) for name, patches in scenes.items()]
    ingest(sources[0], tmp_path / "corpus")
    corpus = ingest(sources[1], tmp_path / "corpus", append=True)
    assert corpus.manifest.counts() == {"patches": 516, "identities": 172, "confusers": 0}
    assert_faithful(corpus, *sources)
    pairs = pairs_of(corpus)
    assert list(pairs) == ["liberty/m50_2_2_0", "yosemite/m50_2_2_0"]
    for rows, patches in zip(pairs.values(), scenes.values(), strict=True):
        samples, views = corpus.locate(rows.ravel())
        np.testing.assert_array_equal(corpus.gather(samples, views).pixels, patches[[0, 2, 4, 257]])
        assert (samples[::2] == samples[1::2]).tolist() == [True, False]


def test_a_pair_with_a_skipped_patch_is_left_out(tmp_path):
    scene = write_scene(tmp_path / "liberty", noise(258, 64, 64))
    (scene / "patches0001.bmp").write_bytes(b"BM")
    assert pairs_of(ingest(scene, tmp_path / "corpus", skip_bad=True))["liberty/m50_2_2_0"].shape == (1, 2)


@pytest.mark.parametrize("append", [False, True])
def test_a_number_and_its_text_are_one_label(tmp_path, folder, caplog, append):
    sources, out = [as_images(folder), as_hdf5(folder, 255 - PIXELS)], tmp_path / "corpus"
    for some in ([sources[0]], [sources[1]]) if append else (sources,):
        ingest(some, out, append=out.exists())
    assert views_by_label(Corpus(out)) == {"4": 6, "7": 4, "9": 4}
    assert "3 labels join others that read the same, as 4 joins '4'" in caplog.text
    assert_faithful(Corpus(out), *sources)


def test_equal_labels_can_be_kept_apart(tmp_path, folder):
    corpus = ingest([as_images(folder), as_hdf5(folder, 255 - PIXELS)], tmp_path / "corpus", equal_labels="distinct")
    assert sorted(corpus.views[corpus.identities()]) == [2, 2, 2, 2, 3, 3]


def test_a_corpus_does_not_depend_on_where_its_source_lies(tmp_path, folder, monkeypatch):
    first = ingest(as_images(folder), tmp_path / "first")
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "moved") / "crops")
    assert files_of(ingest(".", tmp_path / "second").path) == files_of(first.path)
