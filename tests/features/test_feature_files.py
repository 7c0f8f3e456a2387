"""Writing, replacing and damaging the files of `describe` and `match`."""

import json
import os
import shutil
import sqlite3
import struct
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest
from photo_scenes import painting, pycolmap, save
from PIL import Image
from training import patchmill

from patchmill.features import describe_photos, match_photos, open_model
from patchmill.features.jobs import matcher
from patchmill.features.model import Model
from patchmill.ingest import PatchmillError

DATA = Path(__file__).parents[1] / "data"
MODEL = open_model(DATA / "shipped-v1/model.onnx")
COLMAP = {"colmap": "database.db", "photos": "photos"}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for n, name in enumerate("abc"):
        save(Path(f"photos/{name}.png"), painting(0)[8 * n :][:150, 5 * n :][:, :200])
    describe_photos(MODEL, "photos", "features.h5", max_keypoints=200)


def describe(photos="photos", model=MODEL, out="features.h5", max_keypoints=200, **options):
    return describe_photos(model, photos, out, max_keypoints=max_keypoints, **options)


def match(features="features.h5", out="matches.h5", **options):
    return match_photos(features, out, workers=1, **options)


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def assert_refused(told, call, *arguments, **options):
    before = files()
    with pytest.raises(PatchmillError, match=told):
        call(*arguments, **options)
    assert files() == before


def rows(query, path="database.db"):
    with closing(sqlite3.connect(path)) as database:
        return database.execute(query).fetchall()


# Describing


def test_several_sources_are_named_from_the_folder_that_holds_them_all():
    save(Path("more/a.png"), painting(1))
    assert list(describe(["photos/b.png", Path("photos/a.png").absolute()], out="1.h5")) == ["b.png", "a.png"]
    assert list(describe(["photos/a.png", "more", "more/a.png"], out="2.h5")) == ["photos/a.png", "more/a.png"]
    assert patchmill("describe", MODEL.name, "photos/a.png", "photos/c.png", "--out", "3.h5") == 0
    assert match("3.h5", **COLMAP).pairs_matched == 1


def test_masks_are_described_only_if_they_are_named():
    mask = save(Path("photos/masks/a.png"), np.uint8(painting(0)[:150, :200] > 128) * 255)
    assert list(describe()) == ["a.png", "b.png", "c.png"]
    assert list(describe(mask, out="mask.h5")) == ["a.png"]


def test_damage_that_shows_only_in_decoding_costs_no_other_photo():
    whole = Path("photos/c.png").read_bytes()
    Path("photos/c.png").write_bytes(whole[:500] + bytes(500) + whole[1000:])
    assert_refused("other photos: c.png", describe, skip_bad=True)
    with pytest.raises(PatchmillError, match=r"c\.png cannot be read, so new\.h5 holds only the other 2 photos"):
        describe(out="new.h5")
    assert match("new.h5").pairs_matched == 1
    Path("photos/c.png").write_bytes(whole)
    assert len(describe(out="new.h5")) == 3


def test_keypoints_are_as_uncertain_as_a_pixel_of_the_copy_that_they_come_from():
    describe(out="half.h5", max_side=100)
    describe(out="given.h5", keypoints="half.h5")
    for name, wanted in ("features.h5", 1), ("half.h5", 2), ("given.h5", 2):
        with h5py.File(name) as file:
            assert file["a.png/keypoints"].attrs["uncertainty"] == wanted


def test_half_precision_may_round_a_keypoint_beyond_the_edge():
    save(Path("wide.png"), np.tile(painting(0)[:20], 35)[:, :8197])
    with h5py.File("given.h5", "w") as file:
        file["wide.png/keypoints"] = np.float16([[8196.1, 9]])
    assert describe("wide.png", out="new.h5", keypoints="given.h5", scale=2) == {"wide.png": 1}


@pytest.mark.parametrize("command", ["describe photos --out new.h5", "draw photos/a.png photos/b.png --out new.png"])
def test_opencv_keeps_to_the_threads_that_are_asked_for(command):
    cv2.setNumThreads(3)
    name, *words = command.split()
    assert patchmill(name, MODEL.name, *words, "--threads", 1) == 0 and cv2.getNumThreads() == 1


# Replacing


def test_features_are_replaced_by_the_same_or_by_more():
    save(Path("photos/d.png"), painting(1))
    save(Path("more/e.png"), painting(2))
    assert len(describe()) == len(describe(max_keypoints=210)) == 4
    assert len(describe(["photos", "more"], max_keypoints=210)) == 5


def test_features_that_would_not_be_made_again_are_kept():
    for name in "abc":
        save(Path(f"namesakes/{name}.png"), painting(5)[:150, :200])
    other = Model(name="other", function=lambda patches: -MODEL(patches), shape=MODEL.shape, radii=MODEL.radii)
    assert_refused("other photos: b.png, c.png", describe, "photos/a.png")
    assert_refused("other photos of the same names", describe, "namesakes")
    assert_refused("another model", describe, model=other)
    assert_refused("--max-keypoints 200", describe, max_keypoints=20)
    assert_refused("given twice", describe, out="photos/a.png", overwrite=True)
    with h5py.File("features.h5", "r+") as file:
        file["a.png/scores"] = np.ones(200)
    assert_refused("another program", describe)
    assert describe("photos/a.png", overwrite=True) == {"a.png": 200}


def test_matches_that_would_not_be_made_again_are_kept():
    Path("pairs.txt").write_text("b.png a.png")
    assert [match(pairs="pairs.txt").pairs_tried, match().pairs_tried] == [1, 3]
    assert_refused("other pairs: a.png/c.png", match, pairs="pairs.txt")
    assert_refused("--ratio 0.9", match, ratio=0.5)
    assert_refused("given twice", match, out="pairs.txt", pairs="pairs.txt", overwrite=True)
    describe(out="other.h5", max_side=150)
    assert_refused("other features", match, "other.h5")
    assert match(shutil.copy("features.h5", "copy.h5")) == match()
    Path("other.h5").replace("features.h5")
    assert match().pairs_matched == 3
    with h5py.File("matches.h5", "r+") as file:
        file["a.png/b.png/matches0"] = np.int16(file.pop("a.png/b.png/matches0"))
    assert_refused("another matcher", match)


def test_a_database_is_replaced_only_as_it_was_written():
    assert match(**COLMAP) == match(**COLMAP)
    assert_refused("other settings", match, cameras="single", **COLMAP)
    describe(max_keypoints=50, overwrite=True)
    assert_refused("other features", match, **COLMAP)
    with pycolmap.Database.open("database.db") as database:
        database.delete_matches(1, 2)
    assert_refused("your own work", match, **COLMAP)
    assert_refused("given twice", match, out="database.db", overwrite=True, **COLMAP)


def leave_work_in_the_journal():
    program = """
import os, sqlite3
database = sqlite3.connect("database.db", isolation_level=None)
database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE mine (x); INSERT INTO mine VALUES (7)")
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_old_databases_journal_is_neither_lost_nor_applied_to_the_new_one(monkeypatch):
    def no_rename(*_):
        raise PermissionError

    match(**COLMAP)
    leave_work_in_the_journal()
    assert_refused("your own work", match, **COLMAP)
    with monkeypatch.context() as patch, pytest.raises(PermissionError):
        patch.setattr(Path, "replace", no_rename)
        match(overwrite=True, **COLMAP)
    assert rows("SELECT x FROM mine") == [(7,)]
    rows("DROP TABLE mine")
    leave_work_in_the_journal()
    Path("database.db").unlink()
    assert_refused("journal", match, **COLMAP)
    match(overwrite=True, **COLMAP)
    assert sorted(files()) == ["database.db", "features.h5", "matches.h5"]
    assert rows("PRAGMA integrity_check") == [("ok",)] and not rows("PRAGMA table_info(mine)")


@pytest.mark.parametrize(("taken", "other"), [("database.db", "matches.h5"), ("matches.h5", "database.db")])
def test_a_name_that_is_taken_meanwhile_does_not_cost_the_other_file(monkeypatch, taken, other):
    def verify_and_take(*arguments, verify=matcher.verify_matches):
        Path(taken).write_text("theirs")
        return verify(*arguments)

    monkeypatch.setattr(matcher, "verify_matches", verify_and_take)
    with pytest.raises(PatchmillError, match=f"{taken}.*--overwrite"):
        match(**COLMAP)
    assert Path(taken).read_text() == "theirs" and set(files()) == {"features.h5", taken, other}


FILLING = """
import os, pathlib, resource, sys
from patchmill.tools.cli import main
for limit in 1, 40, 200, *range(320, 500, 30), 9000:
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024 * limit, resource.RLIM_INFINITY))
    for words in f"describe {sys.argv[1]} ../photos --out f.h5", "match ../features.h5 --out m.h5", (
        "match ../features.h5 --out m.h5 --colmap d.db --photos ../photos"
    ):
        if 200 < limit < 9000 and "--colmap" not in words:
            continue
        print("status", main(words.split()), *sorted(os.listdir()))
        for path in pathlib.Path().iterdir():
            path.unlink()
"""


def test_a_full_disk_leaves_a_message_and_no_litter():
    Path("out").mkdir()
    done = subprocess.run([sys.executable, "-c", FILLING, MODEL.name], cwd="out", capture_output=True, text=True)
    endings = [line.removeprefix("status ") for line in done.stdout.splitlines() if line.startswith("status")]
    assert done.returncode == 0 and endings[:3] == ["2"] * 3 and endings[-3:] == ["0 f.h5", "0 m.h5", "0 d.db m.h5"]
    assert set(endings) == {"2", "2 m.h5", *endings[-3:]}
    assert all(line.startswith(("error: ", "[")) and len(line) < 200 for line in done.stderr.splitlines())


def test_the_journals_of_a_killed_writer_are_cleared():
    program = """
import os
from patchmill.features import match_photos
from patchmill.features.files import colmap
colmap._keypoints = lambda *_: os._exit(0)
match_photos("features.h5", "out/matches.h5", colmap="out/database.db", photos="photos")
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert list(Path("out").glob("*-wal"))
    match(out=Path("out/matches.h5").absolute())
    assert [path.name for path in Path("out").iterdir()] == ["matches.h5"]


# Other programs


def test_the_files_say_what_made_them_but_not_where(tmp_path):
    describe(tmp_path / "photos", out="new.h5", keypoints=tmp_path / "features.h5")
    match(tmp_path / "new.h5", colmap=tmp_path / "database.db", photos=tmp_path / "photos")
    assert not [name for name, data in files().items() if os.fsencode(tmp_path.name) in data or b"shipped" in data]
    with h5py.File("features.h5") as file:
        record = json.loads(file.attrs["patchmill"])
    assert (record["version"], record["model"]["name"], record["settings"]["max_keypoints"]) == (2, "model.onnx", 200)


@pytest.mark.parametrize("cameras", ["auto", "single", "per-folder", "per-image"])
def test_the_database_has_what_colmaps_own_import_gives(cameras):
    exif = Image.Exif()
    exif.update({0x10F: "Maker", 0x110: "Model"})
    exif.get_ifd(0x8769)[0xA405] = 28
    exif.get_ifd(0x8825).update({1: "S", 2: (1.0, 2.0, 3.0), 3: "W", 4: (4.0, 5.0, 6.0), 5: b"\0", 6: 70.0})
    for name in "1", "2":
        save(Path(f"photos/x/{name}.jpg"), painting(0)[:150, :200], exif=exif)
    describe()
    match(cameras=cameras, **COLMAP)
    columns = [row[1] for row in rows("PRAGMA table_info(pose_priors)")]
    assert columns == ["image_id", "position", "coordinate_system", "position_covariance"]  # as COLMAP 3.10 reads it
    assert rows("SELECT * FROM images")[-1][3:] == pytest.approx([None] * 4 + [-1.034, -4.085, 70], abs=1e-3)  # and 3.8
    pycolmap.Database.open("theirs.db").close()
    pycolmap.import_images("theirs.db", "photos", pycolmap.CameraMode(cameras.upper().replace("-", "_")))
    pycolmap.Database.open("database.db").close()
    for table in "cameras", "(SELECT image_id, name, camera_id FROM images)", "rigs", "frames", "frame_data":
        assert rows(f"SELECT * FROM {table}") == rows(f"SELECT * FROM {table}", "theirs.db"), table
    priors = "SELECT corr_data_id, corr_sensor_id, position, position_covariance, coordinate_system FROM pose_priors"
    assert rows(priors) == rows(priors, "theirs.db") != []


@pytest.mark.skipif("OLD_PYCOLMAP" not in os.environ, reason="OLD_PYCOLMAP does not name a folder with pycolmap 3")
def test_colmap_3_opens_the_database():
    match(**COLMAP)
    program = """
import pycolmap
opening = pycolmap.Database.open if pycolmap.__version__.startswith("3.13") else pycolmap.Database
assert pycolmap.__version__.startswith("3.") and opening("database.db").num_verified_image_pairs == 3
"""
    subprocess.run(
        [sys.executable, "-c", program], check=True, env=os.environ | {"PYTHONPATH": os.environ["OLD_PYCOLMAP"]}
    )


def test_a_line_that_begins_with_a_photos_name_is_no_comment():
    Path("photos/a.png").rename("photos/#1.png")
    describe(overwrite=True)
    Path("pairs.txt").write_text("# b.png c.png\n#b.png c.png\n#1.png b.png\n")
    assert match(pairs="pairs.txt").pairs_tried == 1
    for line in "#1.png d.png", "#1.png", "b.png " * 100_000:
        Path("pairs.txt").write_text(f"b.png c.png\n{line}")
        assert_refused(r"^pairs.txt, line 2: .{,220}$", match, pairs="pairs.txt")


# Damage


def test_stored_files_of_version_2_open_and_newer_ones_are_refused():
    for name in "features.h5", "matches.h5":
        shutil.copy(DATA / "features-v2" / name, name)
    with h5py.File("matches.h5") as file:
        stored = (file["a.png/b.png/matches0"][:] >= 0).sum()
    assert match(verify=False).matches == stored > 0
    with h5py.File("features.h5", "r+") as file:
        file.attrs["patchmill"] = '{"version": 3}'
    assert_refused("newer Patchmill", match)


def damaged(whole):
    for at in range(0, len(whole), 97):
        yield whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :]
    for size in 256, 4096:
        for at in range(0, len(whole), size):
            yield whole[:at] + bytes(len(whole[at : at + size])) + whole[at + size :]
    yield from (whole[:at] for at in range(0, len(whole), 1000))


def matches_of(data):
    Path("features.h5").write_bytes(data)
    match(verify=False, overwrite=True)
    with h5py.File("matches.h5") as file:
        return {key: values[:].tolist() for key, values in file["a.png/b.png"].items()}


def test_damage_to_our_features_never_changes_the_matches():
    wanted, refused = matches_of(whole := (DATA / "features-v2/features.h5").read_bytes()), []
    for data in damaged(whole):
        try:
            assert matches_of(data) == wanted
        except PatchmillError as error:
            refused.append(str(error))
    assert len(refused) > 80 and all("damaged" in message for message in refused)


def test_damage_to_features_without_checksums_is_at_worst_a_message():
    opened = 0
    for data in list(damaged((DATA / "shipped-v1/features.h5").read_bytes()))[::3]:
        Path("features.h5").write_bytes(data)
        with suppress(PatchmillError):
            opened += match(verify=False, overwrite=True).pairs_tried
    assert opened > 20


def test_an_index_that_leads_in_a_ring_does_not_eat_the_memory():
    data = bytearray((DATA / "shipped-v1/features.h5").read_bytes())
    free, heap = struct.unpack_from("<QQ", data, data.index(b"HEAP") + 16)
    data[heap + free] = free
    Path("features.h5").write_bytes(data)
    program = """
import resource, sys
from patchmill.tools.cli import main
resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))
before = resource.getrlimit(resource.RLIMIT_AS)
assert main(["match", "features.h5", "--out", "matches.h5"]) == 2 and resource.getrlimit(resource.RLIMIT_AS) == before
assert int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) < 2**20
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0 and "is damaged" in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("key", "array", "told"),
    [
        ("keypoints", None, "b.png has no keypoints"),
        ("descriptors", {"shape": (2**30, 200), "dtype": "f4", "chunks": True}, "would take 859.0 GB"),
        ("descriptors", {"shape": (16, 200), "dtype": "f4"}, "never written"),
        ("descriptors", {"data": np.full((16, 200), 1e30)}, "far too large"),
        ("image_size", {"data": (0, -5)}, "no photo has the image_size"),
    ],
)
def test_an_array_that_cannot_be_right_is_refused(key, array, told):
    with h5py.File("features.h5", "r+") as file:
        del file["b.png"][key]
        if array:
            file["b.png"].create_dataset(key, **array)
    assert_refused(told, match)


def test_hloc_may_add_to_our_features():
    with h5py.File("features.h5", "a", libver="latest") as file:
        file.create_group("query.png").update({key: np.float16(values) for key, values in file["a.png"].items()})
    assert match().pairs_matched == 6
    assert_refused("other photos: query.png", describe)
