"""`describe` does only what is missing, and ends with what one unbroken run would hold."""

import os
import shutil
import signal
import subprocess
import sys
import time
import weakref
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from photo_scenes import painting, save
from PIL.PngImagePlugin import PngInfo
from training import patchmill

from patchmill.features import describe_photos, open_model
from patchmill.features.describing import Describer
from patchmill.features.files.hloc import FeatureFile
from patchmill.ingest import PatchmillError
from patchmill.ingest.base.model_names import PRETRAINED_CHECKPOINT
from patchmill.ingest.photos.reading import Photo
from patchmill.train.run.checkpoint import Checkpoint

DATA = Path(__file__).parents[1] / "data"
MODEL = open_model(DATA / "shipped-v1/model.onnx")
OTHER = replace(MODEL, function=lambda patches: -MODEL(patches))
NAMES = ["a.png", "b.png", "c.png", "in/d.png"]
PHOTOS = [painting(seed, (120, 90)) for seed in range(6)]
WORK = Path(".features.h5.work")


@pytest.fixture(autouse=True)
def described(tmp_path, monkeypatch):
    """The photos that have been described since it was last cleared."""

    def counting(self, photo, keypoints, name=None, describe=Describer.describe):
        names.append(name)
        return describe(self, photo, keypoints, name)

    names = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Describer, "describe", counting)
    for name, pixels in zip(NAMES, PHOTOS, strict=False):
        save(Path("photos", name), pixels)
    return names


def describe(model=MODEL, photos="photos", out="features.h5", max_keypoints=30, **options):
    return describe_photos(model, photos, out, max_keypoints=max_keypoints, **options)


def contents(path):
    def note(name, node):
        found[name] = dict(node.attrs), node[()] if isinstance(node, h5py.Dataset) else None

    with h5py.File(path) as file:
        found = dict(file.attrs)
        file.visititems(note)
    return found


def assert_describes(described, names, **options):
    described.clear()
    counts = describe(**options)
    assert described == names and not list(Path().glob(".*"))
    assert list(describe(**options, out="unbroken.h5").items()) == list(counts.items())
    np.testing.assert_equal(contents("features.h5"), contents("unbroken.h5"))
    Path("unbroken.h5").unlink()


def interrupt_at(name, **options):
    def interrupted(self, photo, keypoints, own, describe=Describer.describe):
        if own == name:
            raise KeyboardInterrupt
        return describe(self, photo, keypoints, own)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Describer, "describe", interrupted)
        describe(**options)


KILLED = """
import os, sys
from patchmill.features.files import keeping
from patchmill.tools.cli import main
number, owner, name, calls = int(sys.argv[1]), eval(sys.argv[2]), sys.argv[3], []
def dying(*arguments, function=getattr(owner, name)):
    calls.append(function(*arguments))
    if len(calls) == 2:
        os.kill(os.getpid(), number)
setattr(owner, name, dying)
main(sys.argv[4:])
"""


@pytest.mark.parametrize(
    ("how", "when", "left"),
    [
        (signal.SIGKILL, ["keeping.Work", "add"], 2),
        (signal.SIGTERM, ["keeping.Work", "add"], 2),
        (signal.SIGKILL, ["keeping", "write_item"], 0),
    ],
)
def test_a_killed_command_carries_on(described, capsys, how, when, left):
    words = "describe", MODEL.name, "photos", "--max-keypoints", "30", "--out", "features.h5"
    killed = subprocess.run([sys.executable, "-c", KILLED, str(int(how)), *when, *words])
    assert killed.returncode == -how and not Path("features.h5").exists()
    assert patchmill(*words) == 0 and described == NAMES[4 - left :]
    assert f"kept the features of {4 - left} photos; {left} left" in capsys.readouterr().err
    assert_describes(described, [])


def test_ctrl_c_is_not_lost_in_a_callback(monkeypatch, request):
    """Python ignores what the callback of a weak reference raises, and h5py has one for each object."""

    def pressing(*_):
        weakref.finalize(set(), signal.raise_signal, signal.SIGINT)
        for _ in range(6000):
            time.sleep(0.01)
        pytest.fail("it was lost")

    request.addfinalizer(partial(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT)))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    monkeypatch.setattr(Describer, "describe", pressing)
    with pytest.raises(KeyboardInterrupt):
        describe()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    ("damage", "again"),
    [
        (lambda data: data[:-1], "c"),
        (lambda data: data + data[:20], ""),
        (lambda data: data + bytes(4096), ""),
        (lambda data: data[:1000] + bytes(8) + data[1008:], "a"),
        (lambda data: data[:16] + b"\x01" + data[17:], "abc"),
    ],
)
def test_a_torn_or_damaged_journal_costs_only_work(described, damage, again):
    interrupt_at("in/d.png")
    (journal,) = WORK.iterdir()
    journal.write_bytes(damage(journal.read_bytes()))
    assert_describes(described, [f"{letter}.png" for letter in again] + ["in/d.png"])


def test_a_full_disk_keeps_what_fitted(described):
    program = f"""
import resource, sys
from patchmill.tools.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
sys.exit(main(["describe", {MODEL.name!r}, "photos", "--max-keypoints", "30", "--out", "features.h5"]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 2 and "is kept in" in done.stderr and "error: features.h5: " in done.stderr
    assert_describes(described, NAMES[2:])


def test_only_new_and_changed_photos_are_described(described):
    save(Path("photos/e.bmp"), PHOTOS[4])
    describe()
    before, photo = Path("features.h5").stat(), Path("photos/e.bmp").stat()
    os.utime("photos/a.png", (0, 0))
    assert_describes(described, [])
    assert Path("features.h5").stat().st_mtime_ns == before.st_mtime_ns

    os.utime(save(Path("photos/e.bmp"), PHOTOS[5]), ns=(photo.st_atime_ns, photo.st_mtime_ns))
    save(Path("photos/0.png"), PHOTOS[4])
    assert Path("photos/e.bmp").stat().st_size == photo.st_size
    assert_describes(described, ["0.png", "e.bmp"])

    Path("photos").rename("moved")
    save(Path("moved/b.png"), PHOTOS[0].T)
    assert_describes(described, ["b.png"], photos="moved")
    save(Path("more/f.png"), PHOTOS[1].T)
    assert_describes(described, ["more/f.png"], photos=["moved", "more"])


def test_every_photo_of_a_folder_may_change(described):
    describe()
    for name, pixels in zip(NAMES, PHOTOS, strict=False):
        save(Path("photos", name), 255 - pixels)
    assert_describes(described, NAMES)


def test_a_photo_whose_mask_changed_is_described_again(described):
    describe()
    for name, edge in ("a.png", 60), ("b.png", 60), ("a.png", 50):
        save(Path(f"masks/{name}.png"), np.tile(np.arange(120) < edge, (90, 1)))
        assert_describes(described, [name], masks="masks")
    with pytest.raises(PatchmillError, match="was made with --masks"):
        describe()
    assert_describes(described, ["a.png", "b.png"], overwrite=True)


def test_given_keypoints_that_changed_are_described_again(described):
    describe(out="given.h5")
    describe(keypoints="given.h5")
    with h5py.File("given.h5", "r+") as file:
        file["b.png/scales"][3] *= 2
    assert_describes(described, ["b.png"], keypoints="given.h5")


@pytest.mark.parametrize("other", [{"model": OTHER}, {"max_keypoints": 31}, {"max_side": 99}, {"detector": "corners"}])
def test_other_work_is_never_mixed_in(described, other):
    interrupt_at("c.png")
    assert_describes(described, NAMES, **other)
    before = Path("features.h5").read_bytes()
    interrupt_at("c.png", overwrite=True)
    with pytest.raises(PatchmillError, match="--overwrite"):
        describe()
    assert Path("features.h5").read_bytes() == before
    assert_describes(described, NAMES[2:], overwrite=True)


def test_edited_features_are_protected_and_damaged_ones_are_made_again(described):
    describe()
    with h5py.File("features.h5", "r+") as file:
        file["b.png/descriptors"][0, 7] += 0.001
        place = file["c.png/descriptors"].id.get_chunk_info(0).byte_offset
    with pytest.raises(PatchmillError, match=r"wrote or changed: b\.png;"):
        describe()
    assert_describes(described, ["b.png"], overwrite=True)
    with h5py.File("features.h5", "r+") as file:
        file["theirs"] = 7
    assert_describes(described, [], overwrite=True)
    with Path("features.h5").open("r+b") as file:
        os.pwrite(file.fileno(), bytes(50), place + 100)
    assert_describes(described, ["c.png"])


def test_a_second_writer_is_refused_and_harms_nothing(described, monkeypatch):
    def with_a_rival(*arguments, own=Describer.describe):
        with pytest.raises(PatchmillError, match="another `describe` is writing"):
            describe(OTHER, overwrite=True)
        return own(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Describer, "describe", with_a_rival)
        describe()
    assert_describes(described, [])


def test_a_model_is_known_whatever_its_name_and_form():
    near = Checkpoint.load(PRETRAINED_CHECKPOINT)
    next(values for values in near.model.values() if values.is_floating_point()).mul_(1 + 1e-4)
    rounded = open_model(PRETRAINED_CHECKPOINT, device="cpu", precision="bf16")
    same, others = [shutil.copy(PRETRAINED_CHECKPOINT, "a.pt"), rounded], [near, "rootsift", MODEL]
    describe("pretrained", "photos/a.png")
    for n, model in enumerate(same + others):
        describe(model, "photos/a.png", f"{n}.h5")
        with closing(FeatureFile(Path("features.h5"))) as ours, closing(FeatureFile(Path(f"{n}.h5"))) as theirs:
            if n < len(same):
                ours.check_same_model(theirs)
            else:
                with pytest.raises(PatchmillError, match="different models or checkpoints"):
                    ours.check_same_model(theirs)


def test_a_module_that_has_learnt_a_little_more_describes_everything_again(described):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 8))
    options = {"model": module, "size": 4, "radii": (0, 6)}
    describe(**options)
    assert_describes(described, [], **options)
    module[1].bias.data += 1e-4
    assert_describes(described, NAMES, **options)


def test_a_feature_file_tells_changed_photos_and_features():
    def digests():
        with closing(FeatureFile(Path("features.h5"))) as file:
            return np.array([file.digest(name) for name in NAMES])

    describe()
    before, tags = digests(), PngInfo()
    tags.add_text("Author", "me")
    tagged, changed = save(Path("photos/a.png"), PHOTOS[0], pnginfo=tags), save(Path("photos/b.png"), PHOTOS[5])
    with closing(FeatureFile(Path("features.h5"))) as file:
        file.check_photo("a.png", tagged, Photo.read(tagged))
        with pytest.raises(PatchmillError, match="is not the photo"):
            file.check_photo("b.png", changed, Photo.read(changed))
    describe()
    with h5py.File("features.h5", "r+") as file:
        file["c.png/keypoints"][0, 0] += 1
    assert (digests() == before).tolist() == [True, False, False, True]


@pytest.mark.parametrize("stored", ["shipped-v1/features.h5", "features-v2/with-digests.h5"])
def test_a_stored_file_takes_more_photos_of_its_own_model_only(stored):
    shutil.copy(DATA / stored, "features.h5")
    save(shutil.copytree(DATA / "shipped-v1/photos", Path("theirs")) / "new.png", PHOTOS[0])
    with pytest.raises(PatchmillError, match="another model"):
        describe(OTHER, "theirs", max_keypoints=40)
    assert list(describe(MODEL, "theirs", max_keypoints=40)) == ["a.png", "b.png", "new.png"]


@pytest.mark.parametrize("words", ["describe photos", "describe photos/in photos", "draw photos/a.png photos/b.png"])
def test_a_forgotten_model_is_named(capsys, words):
    with pytest.raises(SystemExit):
        patchmill(*words.split(), "--out", "new")
    assert "MODEL: it is missing before photos" in capsys.readouterr().err
